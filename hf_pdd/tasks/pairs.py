"""Preference pairs: a reward for the chosen answer, which should exceed the rejected one's."""

from torch import Tensor

from .base import Example, Task
from .no_classes import Classless


class Pairs(Classless):
    name = "pairs"

    @classmethod
    def infer(cls, seen: Example) -> Task | None:
        if seen.labels is not None or seen.logits.numel() != len(seen.logits):
            return None
        # In one pass, all chosen answers and then all rejected ones; or a pass for each.
        if len(seen.logits) == 2 * seen.rows:
            return cls(0, copies=2)
        return cls(0) if any("chosen" in str(name) for name in seen.batch) else None

    def confirmed(self, gradient: Tensor) -> bool:
        """A pair's two rewards are pushed apart equally."""
        return self.copies == 1 or bool(gradient.view(2, -1).sum(0).abs().sum() < 0.25 * gradient.abs().sum())

    def gradient_scale(self, logits: Tensor, target: Tensor) -> float:
        return len(logits) / self.copies
