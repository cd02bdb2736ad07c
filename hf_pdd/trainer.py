"""`PDDTrainer`: the wiring between Trainer's loop and PDD's rounds."""

from contextlib import nullcontext
from pathlib import Path
from typing import Any

from torch import nn
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR, TrainOutput, get_last_checkpoint

from .config import PDDConfig
from .loop import checkpoint
from .loop.feed import Feed, refuse_streams
from .loop.flow import RoundsCallback
from .loop.labels import label_digest, label_keys
from .loop.recognise import check_model
from .loop.run import Run
from .loop.schedule import replayed_to
from .loop.step import Findings
from .loop.upstream import allow_numbered_cpu, check_hooks
from .loop.watch import watching
from .publish.hub import PublishingTrainer
from .selection.history import History
from .selection.selector import Selector


class PDDTrainer(PublishingTrainer):
    """A `Trainer` that stops feeding the model what it has learned. One round is one epoch.

    Takes Trainer's own arguments, and:

    Args:
        pdd_config: How rows are chosen. The default is the adaptive rule.

    Attributes:
        pdd_history: One `RoundRecord` for each round of the latest run.
    """

    def __init__(self, *args: Any, pdd_config: PDDConfig | None = None, **kwargs: Any) -> None:
        check_hooks(type(self))
        if not isinstance(pdd_config, PDDConfig | None):
            raise TypeError(f"pdd_config must be a PDDConfig, not a {type(pdd_config).__name__}.")
        self.pdd_config = pdd_config or PDDConfig()
        self.pdd_history = History(settings=self.pdd_config.resolved())
        self._pdd_selector: Selector | None = None
        self._pdd_flow: RoundsCallback | None = None
        super().__init__(*args, **kwargs)

    def pdd_hardest_classes(self, count: int = 5) -> list[tuple[str, float]]:
        """Names and scores of the classes that ended weakest, weakest first."""
        return self.pdd_history.hardest_classes(count)

    def pdd_doubtful_rows(self, count: int = 100) -> list[int]:
        """The training rows whose labels the model believed least, worst first. Wrong labels gather here."""
        selector = self._pdd_flow.run.selector if self._pdd_flow else self._pdd_selector
        return [] if selector is None else selector.doubtful_rows(count).tolist()

    def train(
        self,
        resume_from_checkpoint: str | Path | bool | None = None,
        trial: Any = None,
        ignore_keys_for_eval: list[str] | None = None,
        **kwargs: Any,
    ) -> TrainOutput:
        """As `Trainer.train`. A checkpoint that a kill cut short gives way to the last whole one."""
        refuse_streams(self.train_dataset)
        if resume_from_checkpoint is True:
            resume_from_checkpoint = get_last_checkpoint(self.args.output_dir) or True
        if isinstance(resume_from_checkpoint, str | Path):
            resume_from_checkpoint = checkpoint.last_whole(Path(resume_from_checkpoint))
        given = {
            "resume_from_checkpoint": resume_from_checkpoint,
            "trial": trial,
            "ignore_keys_for_eval": ignore_keys_for_eval,
        }
        try:
            # Only what was given, since another base class's `train` may not take the rest.
            return super().train(**{name: value for name, value in given.items() if value is not None}, **kwargs)
        finally:
            self._pdd_release()

    def _pdd_release(self) -> None:
        """Let go of all that only a run in progress needs."""
        if self._pdd_flow is not None:
            self._pdd_flow.uninstall()
            self._pdd_flow.run.feed.close()
            self._pdd_selector = self._pdd_flow.run.selector
        self._pdd_flow = None

    def _init_training_state(
        self,
        max_steps: int,
        num_update_steps_per_epoch: int,
        num_train_epochs: int,
        resume_from_checkpoint: str | None,
        trial: Any,
    ) -> tuple[int, int]:
        round_steps = num_update_steps_per_epoch
        super()._init_training_state(max_steps, round_steps, num_train_epochs, resume_from_checkpoint, trial)
        self._pdd_round_steps, self._pdd_run_dir = round_steps, self._get_output_dir(trial)
        self._pdd_saved = None
        if resume_from_checkpoint is None:
            return 0, 0
        saved = self._pdd_saved = checkpoint.Saved.load(Path(resume_from_checkpoint), self.state, round_steps)
        # The saved state's intervals are in the saved run's steps.
        if saved.rescaled:
            self.state.compute_steps(self.args, max_steps)
        over = saved.facts.get("stopped") or saved.position >= max_steps
        return num_train_epochs if over else saved.position // round_steps, 0

    def _prepare_for_training(
        self, max_steps: int, train_dataloader: Any, resume_from_checkpoint: str | None
    ) -> tuple[nn.Module, Any]:
        # Hooked here rather than in get_train_dataloader, which a subclass may replace.
        self._pdd_release()  # auto_find_batch_size starts over without leaving train()
        if self.get_tp_size() * self.get_cp_size() * self.get_sp_size() > 1:
            raise ValueError("PDD needs each process to hold whole rows of its own. Use data parallelism alone.")
        model = self.accelerator.unwrap_model(self.model, keep_torch_compile=False)
        check_model(model)
        keys = label_keys(self.label_names)
        run = Run(
            self.pdd_config,
            Feed(train_dataloader, self.accelerator, self.args, keys),
            Findings(model, keys, self.pdd_config.task),
            self._pdd_round_steps,
            max_steps,
            seed=self.args.seed if self.args.data_seed is None else self.args.data_seed,
        )
        if self._pdd_saved is not None:
            self._pdd_saved.restore(run)
        self.pdd_history = run.history
        self._pdd_digest: str | None = None
        self._pdd_flow = RoundsCallback(run, self.args, self._pdd_run_dir, self.callback_handler.callbacks)
        self._pdd_flow.install()
        prepared = super()._prepare_for_training(max_steps, train_dataloader, resume_from_checkpoint)
        self._pdd_saved = None
        return prepared

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if self.args.world_size > 1 and self.args.device.type == "cpu":
            allow_numbered_cpu()
        replay: Any = nullcontext()
        if self._pdd_flow is not None and self._pdd_saved is not None and self._pdd_saved.rescaled:
            replay = replayed_to(self._pdd_flow.run.position, self.lr_scheduler, self.optimizer)
        with replay:
            super()._load_optimizer_and_scheduler(checkpoint)

    def _run_epoch(self, **kwargs: Any) -> None:
        assert self._pdd_flow is not None
        run = self._pdd_flow.run
        resumed = kwargs["resume_from_checkpoint"] if kwargs["epoch"] == kwargs["epochs_trained"] else None
        # The sampler draws from the saved random state; in mid-epoch that state dates from after its draw.
        self._load_rng_state(resumed)
        if run.open_round().done:
            self._load_rng_state(resumed)
        self._pdd_flow.on_round_open(self.state)

        # Trainer sees only the batches that remain, as an epoch of their own.
        remaining = {
            "train_dataloader": run.feed,
            "steps_in_epoch": len(run.feed),
            "num_update_steps_per_epoch": -(-len(run.feed) // self.args.gradient_accumulation_steps),
            "resume_from_checkpoint": None,
        }
        with watching(self, run):
            super()._run_epoch(**kwargs | remaining)

    def _finalize_training(self, *args: Any, **kwargs: Any) -> TrainOutput:
        assert self._pdd_flow is not None
        self._pdd_flow.finish(self.state)
        output = super()._finalize_training(*args, **kwargs)
        output.metrics.update(self._pdd_flow.totals(output.metrics))
        return output

    def _save_checkpoint(self, model: nn.Module, trial: Any) -> None:
        # First, since Trainer goes on to push this checkpoint and to delete older ones.
        if self._pdd_flow is not None:
            run = self._pdd_flow.run
            readings = run.gather_readings()
            if self.args.should_save:
                fetcher = run.feed.fetcher
                self._pdd_digest = self._pdd_digest or label_digest(fetcher.dataset, fetcher.keys)
                folder = Path(self._get_output_dir(trial), f"{PREFIX_CHECKPOINT_DIR}-{self.state.global_step}")
                checkpoint.save(run, readings, self._pdd_digest, folder)
        super()._save_checkpoint(model, trial)

    def _save_rng_state(self, output_dir: str) -> None:
        super()._save_rng_state(output_dir)
        # Trainer's state file, written next, marks the checkpoint whole: every process's files must be there.
        self.accelerator.wait_for_everyone()
