"""One class for each token of a row."""

import torch
from torch import Tensor
from torch.nn import functional

from .base import Example, Task, two_or_more

# A class's errors in a row are averaged over at least this share of its tokens or pixels, so a stray one is no alarm.
_LEAST_AREA = 0.01


class Token(Task):
    name = "token"
    per_row_loss = False
    fading = False  # One wrong token would turn down the whole row, which costs recall.

    @classmethod
    def infer(cls, seen: Example) -> Task | None:
        logits, labels = seen.logits, seen.labels
        if labels is None:
            return None
        fits = logits.ndim == 3 and labels.shape == logits.shape[:2] and are_class_ids(labels, logits.shape[-1])
        return cls(max(logits.shape[-1], 2)) if fits else None

    def measure(self, logits: Tensor, target: Tensor, own: Tensor) -> dict[str, Tensor]:
        return self._measure_elements(two_or_more(logits.mT), target)

    def gradient_scale(self, logits: Tensor, target: Tensor) -> Tensor | float:
        return (target >= 0).sum()

    def usual_loss(self, logits: Tensor, target: Tensor) -> Tensor:
        return self._cross_entropy(two_or_more(logits.mT), target)

    def _cross_entropy(self, logits: Tensor, target: Tensor) -> Tensor:
        target = target.long().masked_fill(target < 0, self.ignore_index)
        return functional.cross_entropy(logits, target, ignore_index=self.ignore_index)

    def _measure_elements(self, logits: Tensor, labels: Tensor) -> dict[str, Tensor]:
        """Measure logits of shape (rows, classes, elements)."""
        classes, given, logits = self.num_classes, labels.long(), logits.float()
        labels = given.clamp(0, classes - 1)
        ignored = labels != given
        if 0 <= self.ignore_index < classes:
            ignored |= given == self.ignore_index
        top, prediction = _top(logits)
        confidence = (logits - top[:, None]).exp_().sum(1).reciprocal_()
        below_top = logits.gather(1, labels[:, None])[:, 0] - top
        doubt = below_top.exp().add_(1).mul_(confidence).mul_(-0.5).add_(1)

        # Three bins a class: true and false positives, and misses. A wrong element goes into two; the last is waste.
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
            **dict(zip(("true_positives", "false_positives", "false_negatives"), counts.unbind(1), strict=True)),
            "loss": -below_top.add_(confidence.log()).masked_fill_(ignored, 0).sum(1) / divisor,
            "confidence": confidence.masked_fill_(ignored, 0).sum(1) / divisor,
            "doubt": (binned(doubt).sum(1) / area).amax(1),
            "blank": elements == 0,
        }


def are_class_ids(labels: Tensor, width: int) -> bool:
    if not labels.is_floating_point():
        return True
    # One output against floats is regression, unless they are a yes or no. 255 is the usual mark for no label.
    return torch.equal(labels, labels.round()) and (width > 1 or bool(((labels <= 1) | (labels == 255)).all()))


def _top(logits: Tensor) -> tuple[Tensor, Tensor]:
    """`logits.max(1)`, for a shape of (rows, classes, elements)."""
    if not (logits.is_cpu and logits.is_contiguous()):
        return logits.max(1)
    # On a CPU, pooling is ten times faster: it alone is vectorised along the elements.
    planes = logits[:, :, None].permute(0, 3, 1, 2)
    top, index = functional.max_pool2d(planes, (logits.shape[1], 1), return_indices=True)
    return top.flatten(1), index.flatten(1)
