"""One right answer among a row's own choices. Their number may vary, and their positions are not classes."""

from .base import Example, Task
from .no_classes import Classless


class MultipleChoice(Classless):
    name = "multiple_choice"

    @classmethod
    def infer(cls, seen: Example) -> Task | None:
        tokens = seen.batch.get("input_ids")
        choices = getattr(tokens, "ndim", 0) == 3 and seen.batch["input_ids"].shape[:2] == seen.logits.shape
        return cls(0) if seen.labels is not None and (choices or seen.is_a("ForMultipleChoice")) else None
