"""Extractive question answering: where the answer starts, and where it ends."""

from torch import Tensor

from .base import Example, Task
from .no_classes import Classless


class QuestionAnswering(Classless):
    name = "question_answering"

    @classmethod
    def infer(cls, seen: Example) -> Task | None:
        return cls(0) if {"start_positions", "end_positions"} <= seen.batch.keys() else None

    def gradient_scale(self, logits: Tensor, target: Tensor) -> float:
        return 2 * len(logits)  # the loss is the mean of the two ends'
