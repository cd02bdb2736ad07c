"""What a run trains: data that is ready, and a way to build the model."""

import hashlib
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from ..data.splits import Splits, class_sizes, memberships
from ..introspect.labels import label_digest
from .scoring import Scoring


@dataclass(frozen=True)
class Workload:
    """Prepared once, and shared by all the runs of a comparison."""

    task: str
    """The Hub's name for it."""
    train: Any
    eval: Any
    scoring: Scoring
    build_model: Callable[[list[str]], torch.nn.Module]
    finetuned_from: str | None = None
    mixins: tuple[type, ...] = ()
    """Base classes to put before the trainer's."""
    trainer_keywords: Mapping[str, Any] = field(default_factory=dict)
    fallbacks: Mapping[str, Any] = field(default_factory=dict)
    """`TrainingArguments` that suit this data, for when neither the recipe nor the user has set them."""
    unreadable: tuple[torch.Tensor, ...] = ()
    """For each split, which rows this process has had to skip."""
    splits: Splits | None = None
    """The rows as they were read, if they came from files."""
    inputs: Sequence[str] = ()
    """The columns that the model is given."""
    text: Callable[[str, np.ndarray], list[str]] = lambda split, rows: [""] * len(rows)

    @property
    def class_names(self) -> list[str]:
        return self.scoring.names

    def class_sizes(self) -> np.ndarray:
        labels = self.splits.train.labels if self.splits else np.asarray(self.train.labels)
        return class_sizes(labels, len(self.class_names))

    def identify(self, split: str, rows: np.ndarray) -> tuple[list[str], list[str]]:
        """The source and the text of some rows of "train" or "eval"."""
        sources = getattr(self.splits, split).sources(rows) if self.splits else [f"row {row + 1}" for row in rows]
        return sources, self.text(split, rows)

    def input_digest(self) -> str:
        """Changes when either split's texts, or the names of its files, change."""
        digest = hashlib.sha256()
        for name in ("train", "eval"):
            sources, texts = self.identify(name, np.arange(len(getattr(self, name))))
            digest.update("\0".join(texts if any(texts) else map(os.path.basename, sources)).encode())
        return digest.hexdigest()[:16]

    def digest(self) -> str:
        """Changes when the classes, or either split's labels or their order, change."""
        splits = [(len(split), label_digest(split, ["labels"])) for split in (self.train, self.eval)]
        if self.splits and self.splits.train.labels.dtype == object:
            splits += [
                (0, memberships(split.labels)[1].tobytes().hex()) for split in (self.splits.train, self.splits.eval)
            ]
        return hashlib.sha256(repr((self.class_names, splits)).encode()).hexdigest()[:16]
