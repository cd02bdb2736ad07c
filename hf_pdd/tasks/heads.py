"""Several heads, none of them the main one. A row is as hard as all of them together find it."""

from .base import Example, Task
from .no_classes import Classless


class Heads(Classless):
    name = "several_heads"

    @classmethod
    def infer(cls, seen: Example) -> Task | None:
        columns = [name for name in seen.label_names if name in seen.batch]
        return cls(0) if (len(columns) > 1 if seen.labels is None else seen.unranked) else None
