"""One number a row, or several."""

from dataclasses import dataclass

import torch
from torch import Tensor

from .base import Example, Task
from .no_classes import Classless


@dataclass(frozen=True)
class Regression(Classless):
    spread: float = 0.0
    """The standard deviation of the first batch's labels. A row is right within half of it."""

    name = "regression"

    @classmethod
    def infer(cls, seen: Example) -> Task | None:
        labels, problem = seen.labels, getattr(seen.config, "problem_type", None)
        if labels is None or labels.numel() != seen.logits.numel() or problem not in (None, "regression"):
            return None
        rows = labels.reshape(len(labels), -1).float()
        outside = ((rows > 1) | (rows < 0)) & (rows != -100) & (rows != -1) & (rows != 255)
        # Fractions that add up to 1 are soft labels.
        fractions = (rows != rows.round()).any() and not torch.allclose(rows.sum(1), rows.new_ones(()), atol=1e-2)
        return (
            cls(0, spread=rows.std(0, correction=0).mean().item()) if problem or outside.any() or fractions else None
        )

    def measure(self, logits: Tensor, target: Tensor, difficulty: Tensor) -> dict[str, Tensor]:
        errors = logits.reshape(len(logits), -1).float() - target.reshape(len(logits), -1)
        return {"doubt": (errors.square().mean(1).sqrt() / self.spread).clamp(max=1)}

    def gradient_scale(self, logits: Tensor, target: Tensor) -> float:
        return len(logits) / (self.spread or 1)
