"""The trainer's own loss, for the screen."""

import copy
from collections import deque
from types import MethodType
from typing import Any

from torch import Tensor, nn
from transformers import Trainer

# Anything larger is data, not a record of what the loss has seen.
_LARGEST_RECORD = 1024


def screening_loss(trainer: Trainer, compute_loss: Any, model: nn.Module, inputs: Any) -> Tensor:
    """`compute_loss` on a stand-in for the trainer, on the scale that a training step would give it."""
    stand_in, accumulation = copy.copy(trainer), trainer.args.gradient_accumulation_steps
    vars(stand_in).update({name: _copied(value) for name, value in vars(trainer).items() if "dataset" not in name})
    stand_in.log = lambda *args, **kwargs: None
    if getattr(compute_loss, "__self__", None) is trainer:
        compute_loss = MethodType(compute_loss.__func__, stand_in)
    inputs, items = trainer._prepare_inputs(inputs), None
    if "labels" in (inputs if hasattr(inputs, "keys") else ()) and (
        trainer.model_accepts_loss_kwargs or trainer.compute_loss_func
    ):
        processes = trainer.args.world_size if trainer.args.average_tokens_across_devices else 1
        items = inputs["labels"].ne(-100).sum() * accumulation * processes
    with trainer.compute_loss_context_manager():
        loss = compute_loss(model, inputs, num_items_in_batch=items)
    # Trainer takes such a loss to be one batch's share of the step already.
    shared = getattr(trainer, "loss_is_scaled_for_ga", None)
    shared = items is not None or trainer.compute_loss_func is not None if shared is None else shared
    return loss * accumulation if shared else loss


def _copied(value: Any) -> Any:
    """A copy of whatever a `compute_loss` may write its records to: containers, small tensors and meters."""
    if isinstance(value, Tensor):
        return value.clone() if value.numel() <= _LARGEST_RECORD and not value.requires_grad else value
    if isinstance(value, list | set | deque):
        return copy.copy(value)
    meter = hasattr(value, "update") and hasattr(value, "reset") and not hasattr(value, "close")
    if meter or (isinstance(value, dict) and len(value) <= _LARGEST_RECORD):
        value = copy.copy(value)
        entries = value if isinstance(value, dict) else getattr(value, "__dict__", {})
        for name, entry in list(entries.items()):
            entries[name] = _copied(entry)
    return value
