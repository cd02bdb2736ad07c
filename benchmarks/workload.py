"""What a workload of the rule benchmark consists of."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from transformers import Trainer, TrainingArguments

from . import scoring

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
BY_LENGTH = {"train_sampling_strategy": "group_by_length"}


@dataclass(frozen=True)
class Data:
    train: Any
    validation: Any
    test: Any
    model: Callable[[], torch.nn.Module]
    mixins: tuple[type, ...] = ()
    keywords: dict[str, Any] = field(default_factory=dict)
    score: Callable[[np.ndarray, np.ndarray], dict[str, float]] = scoring.single_label
    judge: Callable[[torch.nn.Module, Any], torch.Tensor] | None = None
    """In place of `score`: takes the model and a batch, and gives the values whose mean is the score."""
    trainer: type[Trainer] = Trainer
    arguments: type[TrainingArguments] = TrainingArguments


@dataclass(frozen=True)
class Workload:
    title: str
    load: Callable[[Path], Data]
    epochs: int
    learning_rate: float
    batch_size: int
    measure: str = "accuracy"
    sgd: bool = False
    arguments: dict[str, Any] = field(default_factory=dict)
    seeds: tuple[int, ...] = (0, 1, 2)
    streamed: bool = False


def hold_out(count: int) -> tuple[np.ndarray, np.ndarray]:
    """Row numbers for training, and the fixed tenth for validation."""
    order = np.random.default_rng(0).permutation(count)
    return np.sort(order[count // 10 :]), np.sort(order[: count // 10])


def held_out(rows: list) -> list[list]:
    return [[rows[row] for row in part] for part in hold_out(len(rows))]


def two_layers(head: Any, **config: Any) -> torch.nn.Module:
    """MiniLM's first two layers under `head`, with frozen embeddings."""
    network = head.from_pretrained(MINILM, num_hidden_layers=2, **config)
    network.base_model.embeddings.requires_grad_(False)
    return network


def first_token_only(network: torch.nn.Module) -> torch.nn.Module:
    """The head reads only the first token, so the last feed-forward block can skip the others: a third less work."""
    last = network.base_model.encoder.layer[-1]
    last.attention.register_forward_hook(lambda module, args, output: (output[0][:, :1], *output[1:]))
    return network


def read_sst2(root: Path) -> list[pd.DataFrame]:
    """The training phrases, and the whole sentences of the dev and test splits together."""
    train, *tests = (
        pd.read_csv(root / "sst2" / f"{split}.tsv", sep="\t", quoting=3, header=0, names=["label", "text"])
        for split in ("train", "dev", "test")
    )
    return [table[["text", "label"]] for table in (train, pd.concat(tests))]
