"""Any number of classes a row."""

import torch
from torch import Tensor
from torch.nn import functional

from .base import Example, Task, binary


class MultiLabel(Task):
    name = "multi_label"

    @classmethod
    def infer(cls, seen: Example) -> Task | None:
        logits, labels = seen.logits, seen.labels
        if labels is None:
            return None
        fits = logits.ndim == 2 and logits.shape[1] > 1 and labels.shape == logits.shape and binary(labels)
        return cls(logits.shape[1]) if fits else None

    def measure(self, logits: Tensor, target: Tensor, own: Tensor) -> dict[str, Tensor]:
        # Float arithmetic throughout: on a CPU it is several times faster than masks, and labels can be thousands.
        # In place, too: a fresh array of this size costs more than an operation on it.
        logits, target = logits.float(), target.float()
        known = target.clamp(-1, 0).add_(1)
        labelled, work = known.sum(1), logits.sigmoid().mul_(known)
        held, found = target > 0.5, work > 0.5
        # The worst label, not the mean: the many absent ones would hide it.
        doubt = work.addcmul_(target, known, value=-1).abs_().amax(1)
        confidence = torch.abs(logits, out=work).amin(1).sigmoid_()
        # -log(sigmoid(-x)) - x * target is the cross-entropy.
        losses = torch.neg(logits, out=work).clamp_(min=-80).sigmoid_().log_().addcmul_(logits.clamp(max=80), target)
        return {
            "true_positives": held & found,
            "false_positives": found & ~held,
            "false_negatives": held & ~found,
            "loss": -losses.mul_(known).sum(1) / labelled.clamp(min=1),
            "confidence": confidence,
            "doubt": doubt,
            "blank": labelled == 0,
        }

    def gradient_scale(self, logits: Tensor, target: Tensor) -> float:
        return logits.numel()

    def usual_loss(self, logits: Tensor, target: Tensor) -> Tensor:
        return functional.binary_cross_entropy_with_logits(logits, target.float())
