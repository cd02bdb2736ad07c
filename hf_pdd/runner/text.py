"""Preparing a text classification run."""

from typing import Any

import torch
from datasets import Dataset, Value
from transformers import AutoConfig, AutoModelForSequenceClassification, AutoTokenizer

from ..vision.models import label_settings
from .options import TextOptions
from .splits import Split, find_column, load_splits
from .workload import Workload

_TEXT_COLUMNS = ("text", "sentence", "content", "review", "message", "utterance")


def prepare_text(options: TextOptions) -> Workload:
    splits = load_splits(options)
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    if tokenizer.pad_token is None:  # decoder models have none
        tokenizer.pad_token = tokenizer.eos_token
    # Saved with the tokenizer, so that `truncation=True` later cuts where training did.
    positions = getattr(AutoConfig.from_pretrained(options.model), "max_position_embeddings", options.max_length)
    tokenizer.model_max_length = min(tokenizer.model_max_length, options.max_length, positions)

    def tokenize(*texts: list[str | None]) -> Any:
        return tokenizer(*([text or "" for text in column] for column in texts), truncation=True)

    def encode(split: Split) -> Dataset:
        rows, columns = split.rows, _text_columns(split.rows, options, splits.label_column)
        rows = rows.map(tokenize, input_columns=columns, batched=True, remove_columns=rows.column_names)
        return rows.add_column("labels", split.labels)

    def build(class_names: list[str]) -> torch.nn.Module:
        settings = label_settings(class_names)
        config = AutoConfig.from_pretrained(options.model, pad_token_id=tokenizer.pad_token_id, **settings)
        return AutoModelForSequenceClassification.from_pretrained(
            options.model, config=config, dtype=torch.float32, ignore_mismatched_sizes=True
        )

    return Workload(
        "text-classification",
        encode(splits.train),
        encode(splits.eval),
        splits.class_names,
        build,
        options.model,
        trainer_keywords={"processing_class": tokenizer},
    )


def _text_columns(rows: Dataset, options: TextOptions, label_column: str) -> list[str]:
    texts = [name for name, kind in rows.features.items() if isinstance(kind, Value) and "string" in kind.dtype]
    fitting = [name for name in texts if name not in (label_column, options.text_pair_column)]
    columns = [find_column(rows, options.text_column, "text_column", _TEXT_COLUMNS, fitting)]
    if options.text_pair_column:
        columns.append(find_column(rows, options.text_pair_column, "text_pair_column", (), ()))
    if wrong := [column for column in columns if column not in texts]:
        raise ValueError(f"The column {wrong[0]!r} holds no text. Choose from {fitting}.")
    if rows.data.column(columns[0]).null_count == rows.data.num_rows:
        raise ValueError(f"The column {columns[0]!r} is empty. Name the one with the text in --text_column.")
    return columns
