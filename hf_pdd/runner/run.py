"""One run, from its settings to its saved model."""

import logging
import os
from collections.abc import Callable
from contextlib import nullcontext
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from transformers import Trainer, TrainerCallback, set_seed

from ..engine.batches import BatchLayout
from ..trainer import PDDTrainer
from ..vision.batches import IGNORED
from ..vision.views import ProgressiveResize
from . import output, ownership
from .images import prepare_images
from .options import ImageOptions, Options, TextOptions
from .settings import Settings
from .sources import hub_id
from .text import prepare_text
from .workload import Workload

if TYPE_CHECKING:
    from transformers import Trainer as _Base
else:
    _Base = object

logger = logging.getLogger(__name__)


def prepare(settings: Settings) -> Workload:
    """Load the data and find the model that the settings name."""
    options = settings.options
    if isinstance(options, ImageOptions):
        if settings.output_dir.resolve().is_relative_to(Path(str(options.dataset)).expanduser().resolve()):
            raise ValueError(
                f"{settings.output_dir} is inside the data set, where its figures would pass for a class. "
                "Choose an --output_dir outside it."
            )
        return prepare_images(options)
    assert isinstance(options, TextOptions)
    return prepare_text(options)


class Run:
    """Building one checks the settings and makes the trainer; `train` does the rest.

    With `plain`, the trainer is transformers' own, on the same data path.
    """

    def __init__(self, settings: Settings, workload: Workload | None = None, plain: bool = False) -> None:
        self.settings, self.plain = settings, plain
        if os.environ.get("RANK", "0") == "0":
            output.check_unused(settings.output_dir)
        self.checkpoint = output.checkpoint_to_resume(settings)
        self.workload = workload = workload or prepare(settings)
        args = settings.training_arguments(workload.fallbacks)
        set_seed(args.seed)
        base = Trainer if plain else PDDTrainer
        self.trainer = type(
            base.__name__, (_OptimizerMixin, _LedgerMixin, *workload.mixins, base), {"options": settings.options}
        )(
            model=workload.build_model(workload.class_names),
            args=args,
            train_dataset=workload.train,
            eval_dataset=workload.eval,
            compute_metrics=_accuracy,
            preprocess_logits_for_metrics=_top_five,
            **workload.trainer_keywords,
            **({} if plain else {"pdd_config": settings.pdd_config}),
        )

    def train(self) -> dict[str, Any]:
        """Train, evaluate and save. Return what `all_results.json` holds."""
        self.trainer.accelerator.wait_for_everyone()  # each process has read the folder as it was
        with output.held(self.settings, self.checkpoint) if self.trainer.is_world_process_zero() else nullcontext():
            return self._train()

    def _train(self) -> dict[str, Any]:
        trainer, workload, args = self.trainer, self.workload, self.trainer.args

        @cache
        def start() -> None:
            if args.should_save:
                output.start(self.settings, self.checkpoint)
            trainer.accelerator.wait_for_everyone()

        trainer.take_folder = start
        trainer.add_callback(_AfterEachStep(start))
        if args.should_log:
            logger.info(
                f"{len(workload.train):,} training rows, {len(workload.eval):,} evaluation rows and "
                f"{len(workload.class_names):,} classes, on {args.world_size} × {args.device.type}."
                + (f" Resuming from {self.checkpoint}." if self.checkpoint else "")
            )
        results = trainer.train(resume_from_checkpoint=self.checkpoint).metrics
        start()
        if args.enable_jit_checkpoint and trainer.state.global_step < trainer.state.max_steps:
            raise SystemExit("Stopped by a signal, after a checkpoint. The same command resumes the run.")
        results |= self._evaluation() | {"steps": trainer.state.global_step, "resumed": bool(self.checkpoint)}
        results["data_digest"] = workload.digest()
        results["datapoints"] = self._plain_datapoints() if self.plain else results["pdd_datapoints"]
        if not self.plain and (resize := trainer.pop_callback(ProgressiveResize)):
            datapoints = [record.datapoints for record in trainer.pdd_history]
            results["resize_pixel_share"] = resize.pixel_share(datapoints, trainer.state.num_train_epochs)
        if workload.unreadable:
            seen = trainer.accelerator.reduce(torch.cat(workload.unreadable).int().to(args.device))
            results["skipped_images"] = int(seen.count_nonzero())
        self._save(results)
        return results

    def _evaluation(self) -> dict[str, Any]:
        state = self.trainer.state
        latest = [log for log in state.log_history if log["step"] == state.global_step and "eval_accuracy" in log]
        if latest and not self.trainer.args.load_best_model_at_end:
            return {name: value for name, value in latest[-1].items() if name.startswith("eval_")}
        return self.trainer.evaluate()

    def _plain_datapoints(self) -> int:
        """Counted as PDD counts them: with the rows that pad the last batch of several processes."""
        args, rows = self.trainer.args, len(self.workload.train)
        layout = BatchLayout(
            args.train_batch_size, args.world_size, args.gradient_accumulation_steps, args.dataloader_drop_last
        )
        padding = -rows % (args.train_batch_size * args.world_size) if args.world_size > 1 else 0
        size = layout.epoch_rows(rows if layout.drop_last else rows + padding)
        return layout.plain_cost(self.trainer.state.global_step, size, -(-size // layout.step_rows))

    def _save(self, results: dict[str, Any]) -> None:
        trainer, args = self.trainer, self.trainer.args
        dataset = str(self.settings.options.dataset)
        card = {
            "dataset": dataset,
            "dataset_tags": hub_id(dataset),
            "finetuned_from": self.workload.finetuned_from,
            "tasks": self.workload.task,
            "command": self.settings.command(),
        }
        # Otherwise this would push too, before there is a card. The upload comes last: it may fail.
        if args.should_save:
            ownership.claim(self.settings.output_dir, final_save=True)
        trainer.save_model(_internal_call=True)
        if not self.plain:
            trainer.create_model_card(**card)
        if args.should_save:
            output.finish(self.settings.output_dir, results, args.push_to_hub)
        if args.push_to_hub:
            trainer.push_to_hub(**card)
            if args.should_save:
                (self.settings.output_dir / ownership.UPLOAD_DUE_NAME).unlink()


class _AfterEachStep(TrainerCallback):
    """Whatever PDD refuses, it refuses before the first step ends. Until then an older run is left whole."""

    def __init__(self, action: Callable[[], None]) -> None:
        self.action = action

    def on_optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        self.action()


class _LedgerMixin(_Base):
    take_folder: Callable[[], None] = staticmethod(lambda: None)

    def _save_checkpoint(self, model: torch.nn.Module, trial: Any) -> None:
        self.take_folder()
        if self.args.should_save:
            ownership.claim(Path(self.args.output_dir), [f"checkpoint-{self.state.global_step}"])
        self.accelerator.wait_for_everyone()
        super()._save_checkpoint(model, trial)


class _OptimizerMixin(_Base):
    options: Options

    def get_decay_parameter_names(self, model: torch.nn.Module) -> list[str]:
        # By shape: Trainer goes by name, and so decays BatchNorm's scales.
        network = getattr(model, "timm_model", None)
        spared = {f"timm_model.{name}" for name in getattr(network, "no_weight_decay", set)()}
        return [
            name
            for name, parameter in model.named_parameters()
            if self.options.decay_norms or (parameter.ndim > 1 and name not in spared)
        ]

    def create_scheduler(self, num_training_steps: int, optimizer: Any = None) -> Any:
        if not (stages := self.options.lr_stages):
            return super().create_scheduler(num_training_steps, optimizer)
        warmup = self.args.get_warmup_steps(num_training_steps)

        def factor(step: float) -> float:
            return step / warmup if step < warmup else 0.1 ** min(step * stages // num_training_steps, stages - 1)

        self.lr_scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer or self.optimizer, factor)
        return self.lr_scheduler


def _top_five(logits: Any, labels: torch.Tensor) -> torch.Tensor:
    logits = logits[0] if isinstance(logits, tuple) else logits
    return logits.topk(5 if logits.shape[-1] > 5 else 1).indices  # among five classes, every guess is a top five


def _accuracy(prediction: Any) -> dict[str, float]:
    hits = (prediction.predictions == prediction.label_ids[:, None])[prediction.label_ids != IGNORED]
    top_five = {"top5_accuracy": float(hits.any(axis=1).mean())} if hits.shape[1] > 1 else {}
    return {"accuracy": float(hits[:, 0].mean()), **top_five}
