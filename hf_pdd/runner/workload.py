"""What a run trains: data that is ready, and a way to build the model."""

import hashlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from ..introspect.labels import label_digest


@dataclass(frozen=True)
class Workload:
    """Prepared once, and shared by all the runs of a comparison."""

    task: str
    """The Hub's name for it."""
    train: Any
    eval: Any
    class_names: list[str]
    build_model: Callable[[list[str]], torch.nn.Module]
    finetuned_from: str | None = None
    mixins: tuple[type, ...] = ()
    """Base classes to put before the trainer's."""
    trainer_keywords: Mapping[str, Any] = field(default_factory=dict)
    fallbacks: Mapping[str, Any] = field(default_factory=dict)
    """`TrainingArguments` that suit this data, for when neither the recipe nor the user has set them."""
    unreadable: tuple[torch.Tensor, ...] = ()
    """For each split, which rows this process has had to skip."""

    def digest(self) -> str:
        """Changes when the classes, or either split's labels or their order, change."""
        splits = [(len(split), label_digest(split, ["labels"])) for split in (self.train, self.eval)]
        return hashlib.sha256(repr((self.class_names, splits)).encode()).hexdigest()[:16]
