"""The only place that overrides Trainer's private methods for the loop: three of them."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path
from typing import Any

from torch import nn
from torch.utils.data import IterableDataset
from tqdm.auto import tqdm
from transformers import Trainer, TrainerControl
from transformers.trainer import TRAINER_STATE_NAME
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR

from ..config import PDDConfig
from ..engine.engine import Engine
from ..engine.state import RunState
from ..errors import Unsupported
from ..overrides import overridden
from ..selection.history import History
from . import resume
from .loss import ScreeningLoss, may_trim, obstacle_to_screening
from .reporting import Reporting
from .steps import Steps


class Adapter:
    """What one call of `train` needs. `attempt` is undone when `auto_find_batch_size` starts over."""

    engine: Engine
    steps: Steps
    reporting: Reporting

    def __init__(self) -> None:
        self.attempt = ExitStack()
        self.loader: Any = None
        self.replay: Callable[[int], None] | None = None
        self.rescaled = False


class LoopHooks(Trainer):
    """Puts an `Engine` under Trainer's loop."""

    pdd_config: PDDConfig
    pdd_history: History
    control: TrainerControl
    _pdd: Adapter | None = None
    _pdd_run: RunState | None = None
    """The latest run's state. It outlasts `train`."""

    @contextmanager
    def _pdd_training(self) -> Iterator[Adapter]:
        """Around `train`. The loader and scheduler are caught on the instance, as a subclass may make its own."""
        adapter, count_steps, create_scheduler = Adapter(), self.set_initial_training_values, self.create_scheduler

        def note_loader(args: Any, dataloader: Any) -> Any:
            adapter.loader = dataloader
            return count_steps(args, dataloader)

        def note_scheduler(*args: Any, **kwargs: Any) -> Any:
            created = create_scheduler(*args, **kwargs)
            if adapter.rescaled:
                adapter.replay = resume.schedule_replay(self.lr_scheduler, self.optimizer)
            return created

        caught = {"set_initial_training_values": note_loader, "create_scheduler": note_scheduler}
        with overridden(self, _pdd=adapter, **caught), adapter.attempt:
            yield adapter

    def _init_training_state(
        self,
        max_steps: int,
        num_update_steps_per_epoch: int,
        num_train_epochs: int,
        resume_from_checkpoint: str | None,
        trial: Any,
    ) -> tuple[int, int]:
        theirs = super()._init_training_state(
            max_steps, num_update_steps_per_epoch, num_train_epochs, resume_from_checkpoint, trial
        )
        adapter, args = self._pdd, self.args
        if adapter is None:  # a second attempt at a run that is left to Trainer
            return theirs
        adapter.attempt.close()
        # Printed as Trainer prints its own entries: its logger hides all but warnings by default.
        log = (lambda line: None) if args.log_level in ("error", "critical") else tqdm.write
        try:
            engine = adapter.engine = self._pdd_engine(adapter.loader, max_steps, log)
        except Unsupported as error:
            if not self.pdd_config.may_train_all:
                raise
            if args.should_log:
                log(f"PDD: every row is trained on, by Trainer's own loop. {error}")
            self._pdd, self._pdd_run, self.pdd_history = None, None, History(settings={"rule": "none"}, finished=True)
            if args.should_save:  # or an earlier run's history would pass for this one's
                self.pdd_history.save(self._get_output_dir(trial))
            return theirs
        adapter.attempt.callback(engine.feeder.loader.close)
        if resume_from_checkpoint is not None:
            adapter.rescaled = resume.take_up(engine, Path(resume_from_checkpoint), self.state)
            if adapter.rescaled:
                self.state.compute_steps(args, max_steps)
        self._pdd_run, self.pdd_history, adapter.steps = engine.state, engine.history, Steps(self, engine)
        adapter.reporting = Reporting(engine, self._get_output_dir(trial))
        self.callback_handler.callbacks.insert(0, adapter.reporting)
        adapter.attempt.callback(self.remove_callback, adapter.reporting)

        progress = engine.state.progress
        if self.state.global_step >= max_steps:
            return num_train_epochs, 0
        # A checkpoint from an epoch's last step comes before that epoch's closing evaluation.
        unfinished = progress.client.get("in_epoch") and progress.position % num_update_steps_per_epoch == 0
        return engine.epoch - bool(unfinished and progress.position and not engine.state.in_round), 0

    def _pdd_engine(self, loader: Any, max_steps: int, log: Callable[[str], None]) -> Engine:
        args = self.args
        if self.get_tp_size() * self.get_cp_size() * self.get_sp_size() > 1:
            raise Unsupported("PDD needs each process to hold whole rows of its own, as under data parallelism alone.")
        if isinstance(getattr(loader, "dataset", None), IterableDataset) and "epoch" in (
            args.eval_strategy,
            args.save_strategy,
            args.logging_strategy,
        ):
            raise Unsupported("PDD does not see where a stream's epochs end. Evaluate, save and log by steps.")
        return Engine(
            self.model,
            loader,
            ScreeningLoss(self),
            config=self.pdd_config,
            accumulation=args.gradient_accumulation_steps,
            max_steps=max_steps,
            seed=args.seed if args.data_seed is None else args.data_seed,
            accelerator=self.accelerator,
            label_names=self.label_names,
            batch_size=args.train_batch_size,
            no_screen=obstacle_to_screening(self, bool(self.pdd_config.screen)),
            trim=may_trim(self),
            log=log,
        )

    def _run_epoch(self, **kwargs: Any) -> None:
        if self._pdd is None:
            return super()._run_epoch(**kwargs)
        adapter, engine, epoch = self._pdd, self._pdd.engine, kwargs["epoch"]
        progress = engine.state.progress
        if adapter.replay is not None:
            adapter.replay(self.state.global_step)
            adapter.replay = None
        resumed = kwargs["resume_from_checkpoint"] if epoch == kwargs["epochs_trained"] else None
        self._load_rng_state(resumed)
        progress.client["in_epoch"] = True
        with self._pdd_epoch_end():
            if engine.epoch > epoch:
                self.control = self.callback_handler.on_epoch_end(self.args, self.state, self.control)
                where = [kwargs[name] for name in ("model", "trial", "epoch", "ignore_keys_for_eval", "start_time")]
                return self._maybe_log_save_evaluate(self._tr_loss, adapter.steps.grad_norm, *where)
            engine.open_round()
            adapter.reporting.mark_start()
            if done := progress.position % engine.state.round_steps:
                self._load_rng_state(resumed)  # The saved state dates from after the sampler's draw.
            # Trainer sees only the steps that remain, as an epoch of their own, and fetches nothing itself.
            remaining = {
                "train_dataloader": (),
                "steps_in_epoch": kwargs["steps_in_epoch"] - done * self.args.gradient_accumulation_steps,
                "num_update_steps_per_epoch": kwargs["num_update_steps_per_epoch"] - done,
                "resume_from_checkpoint": None,
            }
            with adapter.steps.installed(kwargs["model"]):
                super()._run_epoch(**kwargs | remaining)

    def _pdd_epoch_end(self) -> Any:
        assert self._pdd is not None
        adapter, theirs = self._pdd, self.callback_handler.on_epoch_end

        def on_epoch_end(args: Any, state: Any, control: Any) -> Any:
            adapter.steps.drop_gradients()
            if not control.should_training_stop:
                adapter.engine.skip_round()
            adapter.engine.state.progress.client["in_epoch"] = False
            return theirs(args, state, control)

        return overridden(self.callback_handler, on_epoch_end=on_epoch_end)

    def _save_checkpoint(self, model: nn.Module, trial: Any) -> None:
        if self._pdd is None:
            return super()._save_checkpoint(model, trial)
        engine, steps = self._pdd.engine, self._pdd.steps
        folder = Path(self._get_output_dir(trial), f"{PREFIX_CHECKPOINT_DIR}-{self.state.global_step}")
        resume.spare_best(folder, self.state, self.args.should_save)
        if self.args.should_save:
            # Trainer's state file marks a checkpoint whole, so an old one must go first.
            (folder / TRAINER_STATE_NAME).unlink(missing_ok=True)
        logged = {"loss": float(steps.loss), "grad_norm": float(steps.grad_norm or 0)}
        engine.state.progress.client |= {"round_steps": engine.state.round_steps, **logged}
        # First, since Trainer goes on to push this checkpoint and to delete older ones.
        engine.write(folder, self.args.should_save)
        wait, save_state = cache(self.accelerator.wait_for_everyone), self.state.save_to_json

        def save_last(path: str) -> None:
            wait()  # for every process's files
            save_state(path)

        with overridden(self.state, save_to_json=save_last):
            super()._save_checkpoint(model, trial)
        wait()
