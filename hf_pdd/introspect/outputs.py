"""Finding the loss and the logits in whatever a model returns."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from .graph import end_of, flows_through, origin

Key = str | int | None


def locate(output: Any, rows: int) -> tuple[Key, Tensor | None, list[Key], dict[Key, Tensor]]:
    """The loss's key and value; the keys that may be the logits', best first; and all float outputs.

    A bare tensor has the key `None`. A reward model's logits hold each row twice.
    """
    named, tensors = isinstance(output, Mapping), _float_tensors(output)
    first_is_loss = 0 in tensors and (tensors[0].ndim == 0 or (tensors[0].ndim == 1 and len(tensors) > 1))
    loss_key: Key = "loss" if named else 0 if first_is_loss else -1
    loss = tensors.pop(loss_key, None)
    keys = [key for key, value in tensors.items() if value.shape[:1] == (rows,) or value.shape == (2 * rows, 1)]
    if usual := [key for key in ("logits", "log_probs") if key in tensors]:
        keys = [key for key in keys if key == usual[0]]
    elif len(keys) > 1:
        keys = [key for key in keys if not any(_feeds(tensors[key], tensors[other]) for other in keys)]
    # In a tuple the logits come first, by Trainer's convention. Other names say nothing.
    return loss_key, loss, keys if named else keys[:1], tensors


def _float_tensors(output: Any) -> dict[Key, Tensor]:
    entries: Any = output.items() if isinstance(output, Mapping) else [(None, output)]
    entries = enumerate(output) if isinstance(output, tuple | list) else entries
    return {key: value for key, value in entries if isinstance(value, Tensor) and value.is_floating_point()}


def _feeds(features: Tensor, other: Tensor) -> bool:
    """Whether `other` was computed from `features`, which are then not the logits."""
    return (
        features.shape != other.shape
        and features.grad_fn is not None
        and flows_through(end_of(other), origin(features))
    )


def replaced(output: Any, values: dict[Any, Tensor]) -> Any:
    """A copy of `output` with `values` at their keys."""
    if isinstance(output, tuple):
        entries = [values.get(key, value) for key, value in enumerate(output)]
        return output._make(entries) if hasattr(output, "_make") else tuple(entries)
    output = copy.copy(output)
    for key, value in values.items():
        output[key] = value
    return output


def reordered(batch: list[Tensor], given: list[Tensor]) -> bool:
    """Whether the model was `given` one of the batch's tensors only with its rows in another order."""

    def sorted_rows(tensor: Tensor) -> list[bytes]:
        return sorted(row.detach().double().numpy().tobytes() for row in tensor)

    for tensor in (tensor.cpu() for tensor in batch if tensor.ndim):
        alike = [other.cpu() for other in given if (other.shape, other.dtype) == (tensor.shape, tensor.dtype)]
        changed = alike and not any(torch.equal(tensor.nan_to_num(), other.nan_to_num()) for other in alike)
        if changed and sorted_rows(tensor) in map(sorted_rows, alike):
            return True
    return False
