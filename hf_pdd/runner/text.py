"""Preparing a run on text: one label a row, several, or one for each word."""

import logging
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
import transformers
from datasets import Dataset
from tqdm.auto import tqdm
from transformers import AutoConfig, AutoTokenizer

from ..data.columns import TEXT_NAMES, find_column, names_of, split_cells, text_columns
from ..data.labels import label_settings
from ..data.splits import Split, load_splits
from ..vision.batches import IGNORED
from .options import TextOptions
from .scoring import SCORINGS
from .workload import Workload

logger = logging.getLogger(__name__)

_CHUNK_ROWS = 2_000


class Texts:
    """Finds a split's text, and encodes it, in the same way for training and for `predict`."""

    def __init__(self, options: TextOptions, tokenizer: Any) -> None:
        self.options, self.tokenizer, self.words = options, tokenizer, options.kind == "token"

    def columns(self, rows: Dataset, label_column: str | None) -> list[str]:
        options = self.options
        if self.words:
            others = [name for name in names_of(rows) if name != label_column]
            return [find_column(rows, options.text_column, "text_column", ("tokens", "words", *TEXT_NAMES), others)]
        pair = [options.text_pair_column] if options.text_pair_column else []
        given: list[Any] = options.text_columns or [options.text_column]
        return text_columns(rows, [*given, *pair], label_column)

    def read(self, rows: Dataset, label_column: str | None) -> list[pa.Array]:
        """Each row's text and its pair, if it has one. For token classification, its words."""
        names = self.columns(rows, label_column)
        # A chunk at a time: `datasets` gathers selected rows as a table each, which takes a kilobyte a row.
        chunks = rows.select_columns(names).with_format("arrow").iter(_CHUNK_ROWS)
        table = pa.concat_tables(chunk.combine_chunks() for chunk in chunks)
        cells = [table[name].combine_chunks() for name in names]
        if self.words:
            return cells if pa.types.is_nested(cells[0].type) else [split_cells(cells[0], r"\s+")]
        cells = [each.cast(pa.large_string()).fill_null("") for each in cells]
        pair = [cells.pop()] if self.options.text_pair_column else []
        return [pc.binary_join_element_wise(*cells, pa.scalar("\n", pa.large_string())), *pair]

    def encode(self, texts: list[pa.Array], tags: np.ndarray | None = None) -> pa.Table:
        """Without `tags`, each word's first piece is labelled 0, which shows where it is."""
        chunks = []
        for start in tqdm(range(0, len(texts[0]), _CHUNK_ROWS), "Tokenizing", disable=None, leave=False):
            parts = [each[start : start + _CHUNK_ROWS].to_pylist() for each in texts]
            if self.words:
                parts = [[[word or "" for word in words or []] for words in parts[0]]]
            # The collator makes the mask.
            encoded = self.tokenizer(
                *parts, truncation=True, is_split_into_words=self.words, return_attention_mask=False
            )
            columns = {name: pa.array(values, pa.list_(pa.int32())) for name, values in encoded.items()}
            if self.words:
                own = [None] * len(parts[0]) if tags is None else tags[start : start + _CHUNK_ROWS]
                columns["labels"] = pa.array([_aligned(encoded.word_ids(at), row) for at, row in enumerate(own)])
            chunks.append(pa.table(columns))
        return pa.concat_tables(chunks)

    def collator(self) -> Any:
        kind = transformers.DataCollatorForTokenClassification if self.words else transformers.DataCollatorWithPadding
        return kind(self.tokenizer)


def shown(texts: list[pa.Array], rows: np.ndarray) -> list[str]:
    cells = zip(*(each.take(rows).to_pylist() for each in texts), strict=True)
    return [
        "\n".join(part if isinstance(part, str) else " ".join(filter(None, part or ())) for part in row)
        for row in cells
    ]


def model_class(options: TextOptions) -> Any:
    return getattr(transformers, f"AutoModelFor{'Token' if options.kind == 'token' else 'Sequence'}Classification")


def prepare_text(options: TextOptions) -> Workload:
    # RoBERTa's and GPT-2's tokenizers take single words only with this.
    tokenizer = AutoTokenizer.from_pretrained(
        options.model, **({"add_prefix_space": True} if options.kind == "token" else {})
    )
    if tokenizer.pad_token is None:  # decoder models have none
        tokenizer.pad_token = tokenizer.eos_token
    # Saved with the tokenizer, so that `truncation=True` later cuts where training did.
    positions = getattr(AutoConfig.from_pretrained(options.model), "max_position_embeddings", options.max_length)
    tokenizer.model_max_length = min(tokenizer.model_max_length, options.max_length, positions)
    texts = Texts(options, tokenizer)

    def checked(split: Split, label_column: str) -> Split:
        cells = texts.read(split.rows, label_column)[0]
        sizes = (pc.list_value_length(cells) if texts.words else pc.utf8_length(cells)).fill_null(0).to_numpy()
        if texts.words and len(odd := np.flatnonzero(sizes != [len(tags) for tags in split.labels])):
            raise ValueError(
                f"{split.sources(odd[:1])[0]} has {sizes[odd[0]]} words and {len(split.labels[odd[0]])} tags. "
                "Token classification needs one tag for each word."
            )
        if empty := np.count_nonzero(sizes == 0):
            logger.warning(f"{empty:,} rows of the {split.name} split have no text.")
        return split

    splits = load_splits(options, kind=options.kind, usable=checked)
    scoring = SCORINGS[options.kind](splits.class_names)
    cells = {name: texts.read(getattr(splits, name).rows, splits.label_column) for name in ("train", "eval")}
    multi_label = options.kind == "multi_label"
    held = {name: _multi_hot(getattr(splits, name).labels, len(scoring.names)) for name in cells if multi_label}

    def encode(name: str) -> Dataset:
        labels = getattr(splits, name).labels
        table = texts.encode(cells[name], labels)
        if multi_label:
            labels = pa.FixedSizeListArray.from_arrays(held[name].ravel(), len(scoring.names))
        return Dataset(table if texts.words else table.append_column("labels", pa.array(labels)), fingerprint=name)

    def build(class_names: list[str]) -> torch.nn.Module:
        settings = label_settings(class_names, options.kind)
        config = AutoConfig.from_pretrained(options.model, pad_token_id=tokenizer.pad_token_id, **settings)
        model, loaded = model_class(options).from_pretrained(
            options.model, config=config, dtype=torch.float32, ignore_mismatched_sizes=True, output_loading_info=True
        )
        if multi_label:
            new = {*loaded["missing_keys"], *(name for name, *_ in loaded["mismatched_keys"])}
            _start_at_base_rates(model, new, held["train"])
        return model

    return Workload(
        "token-classification" if texts.words else "text-classification",
        encode("train"),
        encode("eval"),
        scoring,
        build,
        options.model,
        trainer_keywords={"processing_class": tokenizer, "data_collator": texts.collator()},
        splits=splits,
        inputs=texts.columns(splits.train.rows, splits.label_column),
        text=lambda name, rows: shown(cells[name], rows),
    )


def _multi_hot(labels: np.ndarray, classes: int) -> np.ndarray:
    held = np.zeros((len(labels), classes), np.float32)
    for row, ids in zip(held, labels, strict=True):
        row[ids[ids >= 0]] = 1
    return held


def _start_at_base_rates(model: torch.nn.Module, new: set[str], held: np.ndarray) -> None:
    """Set a new head's bias to each label's log-odds. From zero, the body takes epochs to learn that most are rare."""
    rates = torch.from_numpy((held.sum(0) + 0.5) / (len(held) + 1))
    for name, value in reversed(list(model.named_parameters())):
        if name in new and name.endswith(".bias") and value.shape == rates.shape:
            value.data.copy_(rates.logit())
            return


def _aligned(words: list[int | None], tags: np.ndarray | None) -> list[int]:
    """A word's first piece carries its tag."""
    firsts = (None if word == before else word for word, before in zip(words, [None, *words], strict=False))
    labels = (IGNORED if word is None else 0 if tags is None else int(tags[word]) for word in firsts)
    return [IGNORED if label < 0 else label for label in labels]
