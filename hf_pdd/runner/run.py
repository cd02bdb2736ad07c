"""One run, from its settings to its saved model."""

import gc
import logging
import os
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from functools import cache
from pathlib import Path
from typing import Any

import torch
from transformers import EarlyStoppingCallback, Trainer, TrainerCallback, TrainingArguments, set_seed

from ..data.sources import hub_id
from ..engine.batches import BatchLayout
from ..suggest import did_you_mean
from ..trainer import PDDTrainer
from . import answers, output, ownership
from .audio import prepare_audio
from .completions import SEPARATOR, prepare_completions
from .console import tidy_console
from .images import prepare_images
from .lora import with_lora
from .mixins import ClassWeightsMixin, RecipeMixin
from .options import AudioOptions, CompletionOptions, ImageOptions, TextOptions
from .settings import Settings
from .text import prepare_text
from .workload import Workload

logger = logging.getLogger(__name__)


def prepare(settings: Settings) -> Workload:
    """Load the data and find the model that the settings name."""
    options = settings.options
    if isinstance(options, TextOptions):
        with ExitStack() as stack:
            if gc.isenabled():  # It would walk a large table's million lists again and again, and free none.
                gc.disable()
                stack.callback(gc.enable)
            workload = (
                prepare_completions(options) if isinstance(options, CompletionOptions) else prepare_text(options)
            )
    elif settings.output_dir.resolve().is_relative_to(Path(str(options.dataset)).expanduser().resolve()):
        raise ValueError(
            f"{settings.output_dir} is inside the data set, where its figures would pass for a class. "
            "Choose an --output_dir outside it."
        )
    else:
        assert isinstance(options, ImageOptions | AudioOptions)
        workload = prepare_images(options) if isinstance(options, ImageOptions) else prepare_audio(options)
    if workload.splits and os.environ.get("RANK", "0") == "0":
        logger.info(workload.splits.describe(list(workload.inputs)))
    return workload


class Run:
    """Building one checks the settings and makes the trainer; `train` does the rest.

    With `plain`, the trainer is transformers' own, on the same data path.
    """

    def __init__(self, settings: Settings, workload: Workload | None = None, plain: bool = False) -> None:
        settings = settings if workload else output.as_begun(settings)
        self.settings, self.plain = settings, plain
        if os.environ.get("RANK", "0") == "0":
            output.check_unused(settings.output_dir)
        self.checkpoint = output.checkpoint_to_resume(settings)
        self.workload = workload = workload or prepare(settings)
        args = settings.training_arguments(workload.fallbacks)
        self._check(args)
        set_seed(args.seed)
        options, scoring, model = settings.options, workload.scoring, workload.build_model(workload.class_names)
        bases = (
            RecipeMixin,
            *workload.mixins,
            *[ClassWeightsMixin] * options.class_weights,
            Trainer if plain else PDDTrainer,
        )
        self._evaluated: Any = None
        self.trainer = trainer = type(bases[-1].__name__, bases, {"options": options, "scoring": scoring})(
            model=with_lora(model, options.lora_r, options.lora_alpha) if options.lora_r else model,
            args=args,
            train_dataset=workload.train,
            eval_dataset=workload.eval,
            compute_metrics=self._metrics,
            preprocess_logits_for_metrics=lambda out, labels: scoring.reduce(
                out[0] if isinstance(out, tuple) else out
            ),
            **workload.trainer_keywords,
            **({} if plain else {"pdd_config": self._pdd_config()}),
        )
        if options.class_weights:
            weights = scoring.balanced_weights(workload.class_sizes(), len(workload.train))
            trainer.class_weights, trainer.model_accepts_loss_kwargs = torch.tensor(weights).float(), False
        if options.early_stopping_patience:
            trainer.add_callback(EarlyStoppingCallback(options.early_stopping_patience))
        tidy_console(trainer)

    def _pdd_config(self) -> Any:
        config, kind = self.settings.pdd_config, getattr(self.settings.options, "kind", "single_label")
        if config.task not in (None, kind):
            raise ValueError(f"This recipe's task is {kind}, not {config.task}. Remove --task.")
        return config

    def _check(self, args: TrainingArguments) -> None:
        known = ["loss", *self.workload.scoring.metric_names]
        if args.metric_for_best_model == "macro_f1" and "macro_f1" not in known:  # early stopping's default
            args.metric_for_best_model = "accuracy"
        if (metric := (args.metric_for_best_model or "loss").removeprefix("eval_")) not in known:
            raise ValueError(
                f"metric_for_best_model must be one of {known}, not {metric}.{did_you_mean(metric, known)}"
            )

    def _metrics(self, prediction: Any) -> dict[str, float]:
        self._evaluated = prediction.predictions, prediction.label_ids
        return self.workload.scoring.metrics(*self._evaluated)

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
            resuming = f" Resuming from {self.checkpoint}." if self.checkpoint else ""
            logger.info(f"Training on {args.world_size} × {args.device.type}.{resuming}")
        results = trainer.train(resume_from_checkpoint=self.checkpoint).metrics
        start()
        if (
            args.enable_jit_checkpoint
            and trainer.state.global_step < trainer.state.max_steps
            and not self._stopped_early()
        ):
            raise SystemExit("Stopped by a signal, after a checkpoint. The same command resumes the run.")
        results |= self._evaluation() | {"steps": trainer.state.global_step, "resumed": bool(self.checkpoint)}
        results["data_digest"], results["input_digest"] = workload.digest(), workload.input_digest()
        results["datapoints"] = self._plain_datapoints() if self.plain else results["pdd_datapoints"]
        if workload.unreadable:
            seen = trainer.accelerator.reduce(torch.cat(workload.unreadable).int().to(args.device))
            results["skipped_images"] = int(seen.count_nonzero())
        self._save(results)
        return results

    def _stopped_early(self) -> bool:
        stopping = self.trainer.pop_callback(EarlyStoppingCallback)
        return bool(stopping) and stopping.early_stopping_patience_counter >= stopping.early_stopping_patience

    def _evaluation(self) -> dict[str, Any]:
        state = self.trainer.state
        latest = [log for log in state.log_history if log["step"] == state.global_step and "eval_accuracy" in log]
        if latest and self._evaluated and not self.trainer.args.load_best_model_at_end:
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
        card: dict[str, Any] = {
            "dataset": dataset,
            "dataset_tags": hub_id(dataset),
            "finetuned_from": self.workload.finetuned_from,
            "tasks": self.workload.task,
            "prompt_end": SEPARATOR if isinstance(self.settings.options, CompletionOptions) else None,
            "command": self.settings.command(),
        }
        if args.should_save:
            ownership.claim(self.settings.output_dir, final_save=True)
            card["class_scores"] = answers.write_evaluation(self.settings.output_dir, self.workload, *self._evaluated)
            if not self.plain:
                answers.write_doubtful(self.settings.output_dir, self.workload, trainer)
        if self.settings.options.lora_r:
            trainer.model = trainer.model.merge_and_unload()
        # Otherwise this would push too, before there is a card. The upload comes last: it may fail.
        trainer.save_model(_internal_call=True)
        if not self.plain:
            trainer.create_model_card(**card)
        if args.should_save:
            output.finish(self.settings.output_dir, results, args.push_to_hub)
        if args.push_to_hub:
            trainer.push_to_hub(**({} if self.plain else card))
            if args.should_save:
                (self.settings.output_dir / ownership.UPLOAD_DUE_NAME).unlink()


class _AfterEachStep(TrainerCallback):
    """Whatever PDD refuses, it refuses before the first step ends. Until then an older run is left whole."""

    def __init__(self, action: Callable[[], None]) -> None:
        self.action = action

    def on_optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        self.action()
