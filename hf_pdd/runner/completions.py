"""Preparing a run that teaches a causal language model to answer prompts."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from datasets import Dataset
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer, DataCollatorForSeq2Seq

from ..data.splits import Split, load_splits
from ..vision.batches import IGNORED
from .options import CompletionOptions
from .scoring import Scoring
from .text import Texts, shown
from .workload import Workload

SEPARATOR = "\n"
"""Between a prompt and its answer."""


@dataclass(frozen=True)
class CompletionScoring(Scoring):
    """Each token is predicted from the right ones before it. So accuracy is greedy decoding's exact match."""

    tokenizer: Any = None

    @property
    def metric_names(self) -> list[str]:
        return ["accuracy"]

    def reduce(self, logits: Tensor) -> Any:
        top, tokens = logits.max(-1)
        return tokens.roll(1, 1), (top - logits.logsumexp(-1)).float().roll(1, 1)

    def describe(self, answers: Any, labels: np.ndarray | None = None) -> tuple[list[str], list[float]]:
        scored = labels != IGNORED
        return self.text(np.where(scored, answers[0], IGNORED)), np.exp((answers[1] * scored).sum(1)).tolist()

    def text(self, labels: np.ndarray) -> list[str]:
        return [self.tokenizer.decode(row[row != IGNORED], skip_special_tokens=True) for row in labels]

    def metrics(self, answers: Any, labels: np.ndarray) -> dict[str, float]:
        return {"accuracy": float(((answers[0] == labels) | (labels == IGNORED)).all(1).mean())}


def prepare_completions(options: CompletionOptions) -> Workload:
    tokenizer = AutoTokenizer.from_pretrained(options.model, padding_side="right")
    if tokenizer.eos_token is None:
        raise ValueError(f"{options.model} has no token to end an answer with. Choose a causal language model.")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    texts = Texts(options, tokenizer)

    def pairs(split: Split, column: str) -> list[pa.Array]:
        answers = split.rows.select_columns(column).with_format("arrow")[:][0].combine_chunks()
        return [texts.read(split.rows, column)[0], answers.cast(pa.large_string())]

    def encode(split: Split, column: str) -> Dataset:
        prompts, answers = (cells.to_pylist() for cells in pairs(split, column))
        starts = tokenizer([prompt + SEPARATOR for prompt in prompts])["input_ids"]
        ends = [[*ids, tokenizer.eos_token_id] for ids in tokenizer(answers, add_special_tokens=False)["input_ids"]]
        rows = list(zip(starts, ends, strict=True))
        return Dataset.from_dict(
            {"input_ids": [a + b for a, b in rows], "labels": [[IGNORED] * len(a) + b for a, b in rows]}
        )

    def short_enough(split: Split, column: str) -> Split:
        long = np.array([len(ids) > options.max_length for ids in encode(split, column)["input_ids"]])
        if long.mean() > 0.5:
            raise ValueError(f"Most rows have more than {options.max_length} tokens. Raise --max_length.")
        return split.without(long, "that are longer than --max_length")

    splits = load_splits(options, kind="completion", usable=short_enough)
    column = splits.label_column
    return Workload(
        "text-generation",
        encode(splits.train, column),
        encode(splits.eval, column),
        CompletionScoring([], tokenizer),
        lambda _: AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32),
        options.model,
        trainer_keywords={"processing_class": tokenizer, "data_collator": DataCollatorForSeq2Seq(tokenizer)},
        splits=splits,
        inputs=texts.columns(splits.train.rows, column),
        # A doubtful row has no class to show, so its answer goes with its prompt.
        text=lambda name, rows: shown(pairs(getattr(splits, name), column)[: 1 + (name == "train")], rows),
    )


def generate(model: Any, tokenizer: Any, inputs: dict[str, Tensor], max_length: int) -> tuple[list[str], list[str]]:
    """Greedy answers to prompts that are padded on the left. They have no probability."""
    ends = {"eos_token_id": tokenizer.eos_token_id, "pad_token_id": tokenizer.pad_token_id}
    tokens = model.generate(**inputs, **ends, max_new_tokens=max_length, do_sample=False)
    return tokenizer.batch_decode(tokens[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True), [""] * len(
        tokens
    )
