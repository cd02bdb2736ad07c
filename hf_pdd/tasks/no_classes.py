"""A model whose output is not class scores, such as embeddings under a margin loss. Nothing is known of its rows."""

from typing import Any

import numpy as np
from torch import Tensor

from .base import Stats, Task, void


class NoClasses(Task):
    name = "no_classes"
    many_classes = False

    @classmethod
    def infer(cls, logits: Tensor, labels: Tensor, config: Any) -> None:
        """Shapes cannot tell embeddings from logits. The first gradient does."""

    def measure(self, logits: Tensor, target: Tensor, own: Tensor) -> dict[str, Tensor]:
        return {name: logits.new_ones(len(logits)).float() for name in ("loss", "confidence", "doubt")}

    def finish(self, values: Stats, failed: np.ndarray, positions: np.ndarray) -> Stats:
        every, none = np.ones(len(failed), bool), np.full(len(failed), -1, np.int32)
        return {**void(values, every), "label": none, "prediction": none, "judged": every}

    def usual_loss(self, logits: Tensor, target: Tensor) -> Tensor:
        return 0 * logits.sum()
