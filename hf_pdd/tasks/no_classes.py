"""What the tasks without classes share, and the task of a model about whose rows nothing can be told."""

import numpy as np
from torch import Tensor

from .base import Example, Stats, Task, void


class Classless(Task):
    """All rows form one group, whose score is the share that the model gets right. A missed row is never dropped."""

    many_classes = False

    def measure(self, logits: Tensor, target: Tensor, difficulty: Tensor) -> dict[str, Tensor]:
        """Under a cross-entropy, a gradient's norm is about √2 times the probability that the label lacks."""
        return {"doubt": (difficulty / 2**0.5).clamp(max=1)}

    def finish(self, values: Stats, failed: np.ndarray, positions: np.ndarray) -> Stats:
        doubt = values["doubt"]
        failed = failed | np.isnan(doubt)
        stats = {
            "label": np.zeros(len(doubt), np.int32),
            "prediction": np.where(~failed & (doubt < 0.5), 0, -1).astype(np.int32),
            "judged": np.ones(len(doubt), bool),
            "loss": -np.log1p(-np.minimum(doubt, 1 - 1e-6)),
            "confidence": np.ones_like(doubt),
            "doubt": doubt,
        }
        return void(stats, failed)


class NoClasses(Classless):
    """Such as embeddings under a contrastive loss. Every row is trained on."""

    name = "no_classes"

    @classmethod
    def infer(cls, seen: Example) -> None:
        """It is what remains when no other task fits."""

    def measure(self, logits: Tensor, target: Tensor, difficulty: Tensor) -> dict[str, Tensor]:
        return {"doubt": difficulty * np.nan}
