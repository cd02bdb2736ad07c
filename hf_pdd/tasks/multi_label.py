"""Any number of classes a row."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from .base import Task, binary


class MultiLabel(Task):
    name = "multi_label"

    @classmethod
    def infer(cls, logits: Tensor, labels: Tensor, config: Any) -> Task | None:
        fits = logits.ndim == 2 and logits.shape[1] > 1 and labels.shape == logits.shape and binary(labels)
        return cls(logits.shape[1]) if fits else None

    def measure(self, logits: Tensor, target: Tensor, own: Tensor) -> dict[str, Tensor]:
        # Float arithmetic throughout: on a CPU it is several times faster than masks, and labels can be thousands.
        logits, target = logits.float(), target.float()
        known = target.clamp(-1, 0).add_(1)
        probability = logits.sigmoid().mul_(known)
        errors = torch.addcmul(probability, target, known, value=-1).abs_()
        held, found = target.clamp(min=0).round_().bool(), probability.round().bool()
        labelled = known.sum(1)
        # -log(sigmoid(-x)) - x * target is the cross-entropy.
        capped = logits.clamp(max=80)
        losses = capped.neg().sigmoid_().log_().addcmul_(capped, target).mul_(known)
        return {
            "true_positives": held & found,
            "false_positives": found & ~held,
            "false_negatives": held & ~found,
            "loss": -losses.sum(1) / labelled.clamp(min=1),
            "confidence": capped.abs_().amin(1).sigmoid_(),
            # The worst label, not the mean: the many absent ones would hide it.
            "doubt": errors.amax(1),
            "blank": labelled == 0,
        }

    def gradient_scale(self, logits: Tensor, target: Tensor) -> float:
        return logits.numel()

    def usual_loss(self, logits: Tensor, target: Tensor) -> Tensor:
        return functional.binary_cross_entropy_with_logits(logits, target.float())
