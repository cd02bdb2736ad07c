"""What every task provides, and what they share."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor

Stats = dict[str, np.ndarray]

# A row with more false positives than this has them counted by class only, so that state follows the true labels.
_MOST_FALSE_POSITIVES = 8


class Example(NamedTuple):
    """The first batch, from which the task is told."""

    model: Any
    batch: Mapping[Any, Any]
    rows: int
    labels: Tensor | None
    """As they were before any mixing."""
    label_names: Sequence[Any]
    logits: Tensor
    key: Any
    """Of `logits` in the model's output."""
    unranked: bool
    """The output has several such tensors, and nothing marks one as the logits."""
    named: str | None = None
    """The task that the user named."""
    loss: str = ""
    """The last operation of the model's own loss, as autograd names it."""

    @property
    def config(self) -> Any:
        return getattr(self.model, "config", None)

    def is_a(self, suffix: str) -> bool:
        return any(type(module).__name__.endswith(suffix) for module in self.model.modules())


@dataclass(frozen=True)
class Task(ABC):
    """`measure` runs on the device and never waits for it. `finish` runs on the host, on many batches at once."""

    num_classes: int
    ignore_index: int = -100
    copies: int = 1
    """How many times over the model's outputs hold the batch's rows."""

    name: ClassVar[str]
    many_classes: ClassVar[bool] = True
    per_row_loss: ClassVar[bool] = True
    """The loss is a mean over rows, so a row counts the same whichever others share its batch."""
    fading: ClassVar[bool] = True
    """A row's weight may fade as far as the model `misses` it."""
    screen_batches: ClassVar[int] = 2
    """A screened batch's padded size, in training batches."""

    @classmethod
    @abstractmethod
    def infer(cls, seen: Example) -> Task | None:
        """This task, if the example fits it."""

    def confirmed(self, gradient: Tensor) -> bool:
        """Whether the first gradient at the logits bears the task out."""
        return True

    def misfit(self, values: Stats) -> str | None:
        """Why these measured rows show that it is not this task after all."""
        return None

    def reduce(self, logits: Tensor, target: Tensor) -> Tensor:
        """What to hold of the logits during the backward pass. The methods below get this for `logits`."""
        return logits

    @abstractmethod
    def measure(self, logits: Tensor, target: Tensor, own: Tensor, /) -> dict[str, Tensor]:
        """Values for each row. `target` is what the step trained on; `own` is the labels before any mixing or, for a
        `Classless` task, each row's difficulty.

        Unless `finish` is overridden: `loss`, `confidence`, `doubt` and `blank` (no label) for each row, and
        `true_positives`, `false_positives` and `false_negatives` for each row and class.
        """

    def usual_loss(self, logits: Tensor, target: Tensor) -> Tensor:
        """For a task with classes, the mean loss that transformers' heads use."""
        raise NotImplementedError

    def difficulty(self, logits: Tensor, target: Tensor, norms: Tensor) -> Tensor:
        """Each row's gradient norm, as if it were alone in its batch."""
        return norms * self.gradient_scale(logits, target)

    def gradient_scale(self, logits: Tensor, target: Tensor) -> Tensor | float:
        """The factor that undoes the mean in the loss, so that gradient norms compare between batches."""
        return len(logits)

    def misses(self, values: dict[str, Tensor]) -> Tensor:
        """How far each measured row is from right, from 0 to 1."""
        return values["doubt"]

    def finish(self, values: Stats, failed: np.ndarray, positions: np.ndarray) -> Stats:
        """Make a `Selector`'s statistics. Rows that `failed` count as missed, and a position of -1 is padding."""
        hits, alarms, misses = (values.pop(name) for name in ("true_positives", "false_positives", "false_negatives"))
        failed = failed | ~np.isfinite(values["loss"])
        misses[failed] += hits[failed]
        hits[failed] = alarms[failed | (positions < 0)] = 0
        crowded = alarms.astype(bool, copy=False).view(np.uint8).sum(1, np.int32) > _MOST_FALSE_POSITIVES
        pooled = alarms[crowded].sum(0, np.int32)
        alarms[crowded] = 0
        at = np.unravel_index(np.flatnonzero(hits | alarms | misses), hits.shape)
        cells = np.column_stack([positions[at[0]], at[1], hits[at], alarms[at], misses[at]])
        classes = np.flatnonzero(pooled)
        by_class = np.column_stack(np.broadcast_arrays(-1, classes, 0, pooled[classes], 0))
        cells = np.concatenate([cells[cells[:, 0] >= 0], by_class]).astype(np.int32)
        return {**void(values, failed | values.pop("blank")), "judged": np.ones(len(failed), bool), "cells": cells}


def void(values: Stats, unknown: np.ndarray) -> Stats:
    """Mark rows about which the step said nothing."""
    for name, value in {"loss": np.nan, "confidence": 0, "doubt": 1}.items():
        values[name][unknown] = value
    return values


def two_or_more(logits: Tensor) -> Tensor:
    """A lone logit is the second of two classes, against a first that is fixed at 0."""
    return torch.cat([torch.zeros_like(logits), logits], 1) if logits.shape[1] == 1 else logits


def binary(labels: Tensor) -> bool:
    """Whether all labels are from 0 to 1, or marked as ignored."""
    return bool(((labels <= 1) & ((labels >= 0) | (labels == -100) | (labels == -1))).all())
