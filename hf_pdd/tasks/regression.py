"""One number a row, or several."""

from dataclasses import dataclass

import torch
from torch import Tensor

from .base import Example, Stats, Task
from .no_classes import Classless


@dataclass(frozen=True)
class Regression(Classless):
    spread: float = 0.0
    """The least standard deviation among the first batch's labels. A row is right within half of it."""

    name = "regression"

    @classmethod
    def infer(cls, seen: Example) -> Task | None:
        labels, problem = seen.labels, seen.named or getattr(seen.config, "problem_type", None)
        if labels is None or labels.numel() != seen.logits.numel() or problem not in (None, "regression"):
            return None
        rows = labels.reshape(len(labels), -1).float()
        outside = ((rows > 1) | (rows < 0)) & (rows != -100) & (rows != -1) & (rows != 255)
        # Fractions are soft labels if they add up to 1, or meet a cross-entropy.
        soft = torch.allclose(rows.sum(1), rows.new_ones(()), atol=1e-2) or "CrossEntropy" in seen.loss
        numbers = problem or seen.loss.startswith("Mse") or outside.any() or (rows.frac().any() and not soft)
        return cls(0, spread=rows.std(0, correction=0).min().item()) if numbers else None

    def misfit(self, values: Stats) -> str | None:
        return None if self.spread > 0 else "the first batch's labels are all the same, so errors have no scale"

    def measure(self, logits: Tensor, target: Tensor, difficulty: Tensor) -> dict[str, Tensor]:
        errors = (logits.reshape(len(logits), -1).float() - target.reshape(len(logits), -1)).square().mean(1).sqrt()
        return {"doubt": errors / (errors + self.spread / 2)}

    def gradient_scale(self, logits: Tensor, target: Tensor) -> float:
        return len(logits) / (self.spread or 1)
