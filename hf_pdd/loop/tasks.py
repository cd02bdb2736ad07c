"""Tasks: each turns a batch's logits and labels into per-class counts and one doubt a row.

`read` runs on the device at every step and never waits for it. `finish` runs on the host, on many batches at once.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

# With less of a mixed input than this, a row's own label is not what the step was about.
_LEAST_OWN_SHARE = 0.25
# A class's errors in a row are averaged over at least this share of its tokens or pixels, so a stray one is no alarm.
_LEAST_AREA = 0.01


@dataclass(frozen=True)
class Task(ABC):
    num_classes: int
    ignore_index: int = -100

    name: ClassVar[str]
    many_classes: ClassVar[bool] = True

    @abstractmethod
    def read(self, logits: Tensor, target: Tensor, own: Tensor) -> dict[str, Tensor]:
        """Values for each row. `target` is what the step trained on; `own` is the labels before any mixing."""

    @abstractmethod
    def usual_loss(self, logits: Tensor, target: Tensor) -> Tensor:
        """The mean loss that transformers' heads use for this task."""

    def misses(self, values: dict[str, Tensor]) -> Tensor:
        """How far each row of a reading is from right, from 0 to 1."""
        return values["doubt"]

    def finish(
        self, values: dict[str, np.ndarray], failed: np.ndarray, positions: np.ndarray
    ) -> dict[str, np.ndarray]:
        """Make a `Selector`'s readings. Rows that `failed` count as missed."""
        counts = values.pop("counts")
        failed = failed | ~np.isfinite(values["loss"])
        counts[failed, :, 2] += counts[failed, :, 0]
        counts[failed, :, :2] = 0
        rows, classes = np.nonzero(counts.any(axis=2))
        cells = np.column_stack([positions[rows], classes, counts[rows, classes]]).astype(np.int32)
        return {**_void(values, failed | values.pop("blank")), "judged": np.ones(len(failed), bool), "cells": cells}


def _two_or_more(logits: Tensor) -> Tensor:
    """A lone logit is the second of two classes, against a first that is fixed at 0."""
    return torch.cat([torch.zeros_like(logits), logits], 1) if logits.shape[1] == 1 else logits


def _top(logits: Tensor) -> tuple[Tensor, Tensor]:
    """`logits.max(1)`, for a shape of (rows, classes, elements)."""
    if not (logits.is_cpu and logits.is_contiguous()):
        return logits.max(1)
    # On a CPU, pooling is ten times faster: it alone is vectorised along the elements.
    planes = logits[:, :, None].permute(0, 3, 1, 2)
    top, index = functional.max_pool2d(planes, (logits.shape[1], 1), return_indices=True)
    return top.flatten(1), index.flatten(1)


def _void(values: dict[str, np.ndarray], unknown: np.ndarray) -> dict[str, np.ndarray]:
    for name, value in {"loss": np.nan, "confidence": 0, "doubt": 1}.items():
        values[name][unknown] = value
    return values


class SingleLabel(Task):
    name = "single_label"
    many_classes = False

    def read(self, logits: Tensor, target: Tensor, own: Tensor) -> dict[str, Tensor]:
        logits = _two_or_more(logits.reshape(len(logits), -1))
        log_p = logits.log_softmax(1, dtype=torch.float32)
        label = own.argmax(1) if own.shape == logits.shape else own.reshape(-1).long()
        index = label.clamp(0, self.num_classes - 1)[:, None]
        if target.shape == logits.shape:
            # Mixup: take the partner's share out of the prediction, and judge what is left.
            log_p = (log_p.exp() - target.scatter(1, index, 0)).clamp(min=1e-12).log().log_softmax(1)
            share = target.gather(1, index)[:, 0].float()
        else:
            share = log_p.new_ones(len(log_p))
        top, prediction = log_p.max(1)
        return {"label": label, "prediction": prediction, "top": top, "own": log_p.gather(1, index), "share": share}

    def misses(self, values: dict[str, Tensor]) -> Tensor:
        return 1 - values["own"][:, 0].exp()

    def finish(
        self, values: dict[str, np.ndarray], failed: np.ndarray, positions: np.ndarray
    ) -> dict[str, np.ndarray]:
        label, loss, confidence = values["label"], -values["own"][:, 0], np.exp(values["top"])
        if label.max() >= self.num_classes:
            raise ValueError(
                f"The batch has the label {label.max()}, but the model returns {self.num_classes} logits. Number the "
                "classes from 0 in the data set or the collator, use -100 for no label, and return the class scores "
                "under the key 'logits'."
            )
        unlabelled = label < 0
        failed = failed | ~np.isfinite(loss)
        readings = {
            "label": np.where(unlabelled, -1, label).astype(np.int32),
            "prediction": np.where(failed, -1, values["prediction"]).astype(np.int32),
            "judged": unlabelled | (values["share"] >= _LEAST_OWN_SHARE),
            "loss": loss,
            "confidence": confidence,
            # The half that ignores the label keeps wrong labels from taking over a round.
            "doubt": 1 - (np.exp(-loss) + confidence) / 2,
        }
        return _void(readings, failed | unlabelled)

    def usual_loss(self, logits: Tensor, target: Tensor) -> Tensor:
        if logits.numel() == len(logits):
            return functional.binary_cross_entropy_with_logits(logits.reshape(-1), target.reshape(-1).float())
        return functional.cross_entropy(logits, target if target.shape == logits.shape else target.reshape(-1))


class MultiLabel(Task):
    name = "multi_label"

    def read(self, logits: Tensor, target: Tensor, own: Tensor) -> dict[str, Tensor]:
        logits, target, known = logits.float(), target.float(), target >= 0
        held, found = target > 0.5, (logits > 0) & known
        probability = logits.sigmoid()
        losses = functional.binary_cross_entropy_with_logits(logits, target, reduction="none") * known
        return {
            "counts": torch.stack([held & found, found & ~held, held & ~found], 2).to(torch.uint8),
            "loss": losses.sum(1) / known.sum(1).clamp(min=1),
            "confidence": torch.maximum(probability, 1 - probability).amin(1),
            # The worst label, not the mean: the many absent ones would hide it.
            "doubt": ((target - probability).abs() * known).amax(1),
            "blank": ~known.any(1),
        }

    def usual_loss(self, logits: Tensor, target: Tensor) -> Tensor:
        return functional.binary_cross_entropy_with_logits(logits, target.float())


class Token(Task):
    name = "token"

    def read(self, logits: Tensor, target: Tensor, own: Tensor) -> dict[str, Tensor]:
        return self._read_elements(_two_or_more(logits.mT), target)

    def usual_loss(self, logits: Tensor, target: Tensor) -> Tensor:
        return functional.cross_entropy(_two_or_more(logits.mT), target.long(), ignore_index=self.ignore_index)

    def _read_elements(self, logits: Tensor, labels: Tensor) -> dict[str, Tensor]:
        """Read logits of shape (rows, classes, elements)."""
        classes, given, logits = self.num_classes, labels.long(), logits.float()
        labels = given.clamp(0, classes - 1)
        ignored = labels != given
        if 0 <= self.ignore_index < classes:
            ignored |= given == self.ignore_index
        top, prediction = _top(logits)
        confidence = (logits - top[:, None]).exp_().sum(1).reciprocal_()
        below_top = logits.gather(1, labels[:, None])[:, 0] - top
        doubt = below_top.exp().add_(1).mul_(confidence).mul_(-0.5).add_(1)

        # Each class has three bins: hits, false alarms and misses. A wrong element goes into two; a last bin is waste.
        wrong = prediction != labels
        by_label = labels.add_(wrong, alpha=2 * classes).masked_fill_(ignored, 3 * classes)
        by_guess = prediction.add_(classes).masked_fill_(ignored | ~wrong, 3 * classes)

        def binned(values: Tensor) -> Tensor:
            bins = values.new_zeros(len(values), 3 * classes + 1).scatter_add_(1, by_label, values)
            return bins.scatter_add_(1, by_guess, values)[:, :-1].view(-1, 3, classes)

        counts = binned(torch.ones_like(labels, dtype=torch.int32))
        elements = counts[:, ::2].sum((1, 2))
        divisor = elements.clamp(min=1)
        # A mean for each class, then the worst class: a large, easy background cannot hide a small, hard one.
        area = torch.maximum(counts.sum(1), divisor[:, None] * _LEAST_AREA)
        return {
            "counts": counts.mT,
            "loss": -below_top.add_(confidence.log()).masked_fill_(ignored, 0).sum(1) / divisor,
            "confidence": confidence.masked_fill_(ignored, 0).sum(1) / divisor,
            "doubt": (binned(doubt).sum(1) / area).amax(1),
            "blank": elements == 0,
        }


class Segmentation(Token):
    name = "segmentation"

    def read(self, logits: Tensor, target: Tensor, own: Tensor) -> dict[str, Tensor]:
        # Sample the mask at the centre of each logit: enlarging the logits would cost as much as the loss does.
        masks = target.reshape(len(target), 1, *target.shape[-2:]).float()
        target = functional.interpolate(masks, logits.shape[2:], mode="nearest-exact")
        return self._read_elements(_two_or_more(logits).flatten(2), target.flatten(1))

    def usual_loss(self, logits: Tensor, target: Tensor) -> Tensor:
        enlarged = functional.interpolate(_two_or_more(logits), size=target.shape[-2:], mode="bilinear")
        masks = target.reshape(len(target), *target.shape[-2:]).long()
        return functional.cross_entropy(enlarged, masks, ignore_index=self.ignore_index)


TASK_TYPES: dict[str, type[Task]] = {task.name: task for task in (SingleLabel, MultiLabel, Token, Segmentation)}
