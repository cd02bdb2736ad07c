"""What every task provides, and what they share."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

Stats = dict[str, np.ndarray]

# A row with more false positives than this has them counted by class only, so that state follows the true labels.
_MOST_FALSE_POSITIVES = 8


@dataclass(frozen=True)
class Task(ABC):
    """`measure` runs on the device and never waits for it. `finish` runs on the host, on many batches at once."""

    num_classes: int
    ignore_index: int = -100

    name: ClassVar[str]
    many_classes: ClassVar[bool] = True
    per_row_loss: ClassVar[bool] = True
    """The loss is a mean over rows, so a row counts the same whichever others share its batch."""

    @classmethod
    @abstractmethod
    def infer(cls, logits: Tensor, labels: Tensor, config: Any) -> "Task | None":
        """This task, if `logits` and `labels` fit it. `config` is the model's, or `None`."""

    @abstractmethod
    def measure(self, logits: Tensor, target: Tensor, own: Tensor) -> dict[str, Tensor]:
        """Values for each row. `target` is what the step trained on; `own` is the labels before any mixing.

        Unless `finish` is overridden: `loss`, `confidence`, `doubt` and `blank` (no label) for each row, and
        `true_positives`, `false_positives` and `false_negatives` for each row and class.
        """

    @abstractmethod
    def usual_loss(self, logits: Tensor, target: Tensor) -> Tensor:
        """The mean loss that transformers' heads use for this task."""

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
        crowded = np.array([np.count_nonzero(row) for row in alarms]) > _MOST_FALSE_POSITIVES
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
