"""The trainer's own loss, for the screen."""

import copy
from collections.abc import Mapping
from types import MethodType
from typing import Any

from torch import Tensor, nn
from transformers import Trainer

from ..introspect.rows import copied

# Modules whose `training_step` is known to change neither the inputs nor the loss.
_PLAIN_STEPS = {Trainer.__module__, "trl.trainer.sft_trainer", "trl.trainer.reward_trainer"}


class ScreeningLoss:
    """`compute_loss` on a stand-in for the trainer, on the scale that a training step would give it."""

    def __init__(self, trainer: Trainer) -> None:
        self.trainer, self.theirs = trainer, trainer.compute_loss
        self._compute_loss, self._step = self.theirs, -1
        self._bound = getattr(self.theirs, "__self__", None) is trainer

    def __call__(self, model: nn.Module, inputs: Any) -> Tensor:
        trainer, accumulation = self.trainer, self.trainer.args.gradient_accumulation_steps
        if self._step != trainer.state.global_step and self._bound:
            stand_in, self._step = copy.copy(trainer), trainer.state.global_step
            vars(stand_in).update(
                {name: copied(value) for name, value in vars(trainer).items() if "dataset" not in name}
            )
            # Processes screen different numbers of batches, so gathering a metric would wait for ever.
            local = stand_in.accelerator = copy.copy(trainer.accelerator)
            local.gather = local.gather_for_metrics = local.reduce = lambda value, *args, **kwargs: value
            stand_in.log = lambda *args, **kwargs: None
            self._compute_loss = MethodType(self.theirs.__func__, stand_in)
        inputs, items = trainer._prepare_inputs(inputs), None
        takes_items = trainer.model_accepts_loss_kwargs or trainer.compute_loss_func is not None
        if takes_items and isinstance(inputs, Mapping) and "labels" in inputs:
            processes = trainer.args.world_size if trainer.args.average_tokens_across_devices else 1
            items = inputs["labels"].ne(-100).sum() * accumulation * processes
        with trainer.compute_loss_context_manager():
            loss = self._compute_loss(model, inputs, num_items_in_batch=items)
        # Trainer takes such a loss to be one batch's share of the step already.
        if (shared := getattr(trainer, "loss_is_scaled_for_ga", None)) is None:
            shared = items is not None or trainer.compute_loss_func is not None
        return loss * accumulation if shared else loss


def obstacle_to_screening(trainer: Trainer, insisted: bool) -> str | None:
    if trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled or trainer.args.n_gpu > 1:
        return "the model runs under FSDP, DeepSpeed or DataParallel"
    if not insisted and _owners(trainer, "training_step") - _PLAIN_STEPS:
        return "the screen would skip your training_step (screen=True tries it, if that changes no input and no loss)"
    return None


def may_trim(trainer: Trainer) -> bool:
    """What a user's step does in training alone cannot be tried beforehand. NEFTune's noise depends on the width."""
    owners = _owners(trainer, "training_step", "compute_loss", "_prepare_inputs")
    return owners == {Trainer.__module__} and trainer.neftune_noise_alpha is None


def _owners(trainer: Trainer, *methods: str) -> set[str]:
    """The modules of the classes that define any of `methods`, and "" for the instance itself."""
    owners = [("", trainer), *((owner.__module__, owner) for owner in type(trainer).__mro__)]
    return {module for module, owner in owners if vars(owner).keys() & methods}
