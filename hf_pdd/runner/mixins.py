"""What a recipe's trainer does otherwise than Trainer, with PDD or without."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pyarrow.compute as pc
import torch
from datasets import Dataset
from torch.utils.data import SequentialSampler
from transformers.trainer_pt_utils import LengthGroupedSampler

from ..overrides import overridden
from . import ownership
from .options import Options
from .scoring import Scoring

if TYPE_CHECKING:
    from transformers import Trainer as _Base
else:
    _Base = object


class RecipeMixin(_Base):
    options: Options
    take_folder: Callable[[], None] = staticmethod(lambda: None)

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

    def get_eval_dataloader(self, *args: Any, **kwargs: Any) -> Any:
        with overridden(self.args, dataloader_drop_last=False):
            return super().get_eval_dataloader(*args, **kwargs)

    def _get_eval_sampler(self, eval_dataset: Any) -> Any:
        return SequentialSampler(eval_dataset)  # so that each prediction finds its row

    def _get_train_sampler(self, train_dataset: Any = None) -> Any:
        if self.args.train_sampling_strategy != "group_by_length" or not isinstance(self.train_dataset, Dataset):
            return super()._get_train_sampler(train_dataset)
        # Trainer would fetch every row for its length.
        lengths = pc.list_value_length(self.train_dataset.data.column("input_ids")).to_pylist()
        return LengthGroupedSampler(
            self.args.train_batch_size * self.args.gradient_accumulation_steps, lengths=lengths
        )

    def _save_checkpoint(self, model: torch.nn.Module, trial: Any) -> None:
        self.take_folder()
        if self.args.should_save:
            ownership.claim(Path(self.args.output_dir), [f"checkpoint-{self.state.global_step}"])
        self.accelerator.wait_for_everyone()
        super()._save_checkpoint(model, trial)


class ClassWeightsMixin(_Base):
    scoring: Scoring
    class_weights: torch.Tensor

    def compute_loss(self, model: torch.nn.Module, inputs: Any, return_outputs: bool = False, **kwargs: Any) -> Any:
        outputs = model(**{name: value for name, value in inputs.items() if name != "labels"})
        logits, smoothing = outputs["logits"].float(), self.args.label_smoothing_factor
        self.class_weights = self.class_weights.to(logits.device)
        loss = self.scoring.weighted_loss(logits, inputs["labels"], self.class_weights, smoothing)
        return (loss, outputs) if return_outputs else loss
