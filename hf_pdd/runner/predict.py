"""`hf-pdd predict`: labelling new rows or files with the model that a recipe saved."""

import logging
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch
import transformers
import yaml
from datasets import Dataset
from tqdm.auto import tqdm

from ..data.columns import ANSWER_NAMES, LABEL_NAMES, SOURCE, TAG_NAMES, file_column, named
from ..data.folders import AUDIO, IMAGES, Media
from ..data.unlabelled import read_unlabelled
from ..publish.folder import SETTINGS_NAME
from ..report.sheets import write_rows, write_sheet
from .options import AudioOptions, CompletionOptions, ImageOptions, MultiLabelOptions, TextOptions, TokenOptions
from .scoring import SCORINGS, to_numpy
lazy from ..vision.augment import BatchTransform
lazy from ..vision.depth import check_depth
lazy from ..vision.encoded import EncodedImages
lazy from ..vision.models import find_model
lazy from .audio import Padding, Recordings
lazy from .completions import SEPARATOR, generate
lazy from .text import Texts, model_class, shown

logger = logging.getLogger(__name__)

_HEADER = ["source", "text", "prediction", "probability"]
# Rows are sorted by length within this many batches, which spares padding and keeps the output coming.
_SORTED_BATCHES = 64


@dataclass
class _Input:
    rows: Dataset
    model: Any
    batch: Callable[[np.ndarray], dict[str, torch.Tensor]]
    """The model's arguments for some rows. `labels` is negative for what cannot be labelled."""
    lengths: np.ndarray | None = None
    text: Callable[[np.ndarray], list[str]] = lambda rows: [""] * len(rows)
    kind: str = "single_label"
    blank: frozenset[int] = frozenset()
    """Rows without a text."""
    answer: Callable[..., tuple[list[str], list[Any]]] | None = None
    """In place of `_classify`."""


def predict(run_dir: Path, source: Path, output: Path | None = None, batch_size: int = 64, **given: Any) -> None:
    """Write a CSV row for each row or file of `source`, in its order. `given` replaces the run's reading options."""
    if not (run_dir / SETTINGS_NAME).is_file() or not (run_dir / "config.json").is_file():
        raise FileNotFoundError(f"{run_dir} holds no finished run. Give the output_dir of `hf-pdd train`.")
    if output and output.exists():
        raise FileExistsError(f"{output} exists. Remove it, or choose another --output.")
    saved = yaml.safe_load((run_dir / SETTINGS_NAME).read_bytes())
    # How the training files were saved says nothing about these.
    settings = saved | dict.fromkeys(("columns", "sheet", "encoding", "quotes")) | given | {"dataset": str(source)}
    config = transformers.AutoConfig.from_pretrained(run_dir)
    reader, options = _reader(config, saved)
    values = {field.name: settings[field.name] for field in fields(options) if settings.get(field.name) is not None}
    rows = _labelled(reader(run_dir, options(**values)), batch_size)
    if output:
        write_sheet(output, _HEADER, rows)
    else:
        write_rows(sys.stdout, [_HEADER])
        write_rows(sys.stdout, rows)


def _reader(config: Any, saved: dict[str, Any]) -> tuple[Callable[[Path, Any], _Input], Any]:
    """By the options that only that kind of recipe has, and by the model's head."""
    if "max_length" not in saved:
        return (_audio, AudioOptions) if "max_seconds" in saved else (_images, ImageOptions)
    if config.architectures[0].endswith("ForTokenClassification"):
        return _text, TokenOptions
    if not config.architectures[0].endswith("ForSequenceClassification"):
        return _completions, CompletionOptions
    return _text, MultiLabelOptions if config.problem_type == "multi_label_classification" else TextOptions


def _classify(data: _Input, inputs: dict[str, torch.Tensor], known: np.ndarray) -> tuple[list[str], list[Any]]:
    config = data.model.config
    scoring = SCORINGS[data.kind]([config.id2label[index] for index in range(config.num_labels)])
    return scoring.describe(to_numpy(scoring.reduce(data.model(**inputs).logits)), known)


def _labelled(data: _Input, batch_size: int) -> Iterator[tuple[Any, ...]]:
    device = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else "cpu"
    data.model.eval().to(device)
    count, chunk = len(data.rows), batch_size * _SORTED_BATCHES
    with tqdm(total=count, unit=" rows", disable=None) as bar:
        for start in range(0, count, chunk):
            rows, found = np.arange(start, min(start + chunk, count)), {}
            order = rows if data.lengths is None else rows[np.argsort(data.lengths[rows], kind="stable")]
            for part in np.split(order, range(batch_size, len(order), batch_size)):
                inputs = dict(data.batch(part))
                known = inputs.pop("labels", torch.zeros(len(part))).numpy()
                with torch.inference_mode():
                    inputs = {name: value.to(device) for name, value in inputs.items()}
                    answers = zip(*(data.answer or _classify)(data, inputs, known), strict=True)
                for row, answer, marks in zip(part, answers, known, strict=True):
                    found[row] = answer if marks.max() >= 0 and row not in data.blank else ("", "")
                bar.update(len(part))
            numbered = SOURCE not in data.rows.column_names
            sources = (
                [f"row {row + 1}" for row in rows] if numbered else data.rows.select_columns(SOURCE)[rows][SOURCE]
            )
            yield from ((at, text, *found[row]) for row, at, text in zip(rows, sources, data.text(rows), strict=True))


def _text(run_dir: Path, options: Any) -> _Input:
    rows, texts = read_unlabelled(options), Texts(options, transformers.AutoTokenizer.from_pretrained(run_dir))
    cells = texts.read(rows, named(rows.column_names, [options.label_column or "", *LABEL_NAMES, *TAG_NAMES]))
    encoded, collate = texts.encode(cells), texts.collator()
    lengths = pa.compute.list_value_length(encoded["input_ids"]).to_numpy()
    blank = frozenset(row for row, text in enumerate(cells[0].to_pylist()) if not text)
    model, encoded = model_class(options).from_pretrained(run_dir), encoded.combine_chunks()
    return _Input(
        rows,
        model,
        lambda at: collate(encoded.take(at).to_pylist()),
        lengths,
        lambda at: shown(cells, at),
        options.kind,
        blank,
    )


def _completions(run_dir: Path, options: Any) -> _Input:
    rows, tokenizer = (
        read_unlabelled(options),
        transformers.AutoTokenizer.from_pretrained(run_dir, padding_side="left"),
    )
    answers = named(rows.column_names, [options.label_column or "", *ANSWER_NAMES])
    prompts = Texts(options, tokenizer).read(rows, answers)[0].to_pylist()
    return _Input(
        rows,
        transformers.AutoModelForCausalLM.from_pretrained(run_dir),
        lambda at: tokenizer([prompts[row] + SEPARATOR for row in at], padding=True, return_tensors="pt"),
        np.array([len(prompt) for prompt in prompts]),
        lambda at: [prompts[row] for row in at],
        answer=lambda data, inputs, _: generate(data.model, tokenizer, inputs, options.max_length),
    )


def _files(options: Any, media: Media) -> tuple[Dataset, Dataset]:
    rows = read_unlabelled(options, media)
    given = getattr(options, f"{media.column}_column")
    return rows, file_column(rows, given if given in rows.column_names else None, media.column)


def _images(run_dir: Path, options: Any) -> _Input:
    (rows, files), found = _files(options, IMAGES), find_model(str(run_dir), True, None, {})
    check_depth(files)
    images = EncodedImages(files, torch.zeros(len(rows), dtype=torch.long), found.view)
    images.max_unreadable, transform = len(rows) - 1, BatchTransform(found.mean, found.std, channels_last=True)

    def batch(at: np.ndarray) -> dict[str, torch.Tensor]:
        fetched = images.fetch(at.tolist())
        return fetched | {"pixel_values": transform(fetched["pixel_values"])}

    model = transformers.AutoModelForImageClassification.from_pretrained(run_dir)
    return _Input(rows, model.to(memory_format=torch.channels_last), batch)


def _audio(run_dir: Path, options: Any) -> _Input:
    (rows, files), extractor = _files(options, AUDIO), transformers.AutoFeatureExtractor.from_pretrained(run_dir)
    recordings, pad = Recordings(files, None, extractor, options.max_seconds), Padding(extractor)
    if (unreadable := recordings.unreadable()).all():
        raise ValueError(f"None of the recordings in {options.dataset} can be read.")
    if unreadable.any():
        logger.warning(f"{unreadable.sum():,} recordings cannot be read, and get no label.")

    def batch(at: np.ndarray) -> dict[str, torch.Tensor]:
        served = np.where(unreadable[at], unreadable.argmin(), at).tolist()
        return pad([recordings[row] for row in served]) | {"labels": -torch.tensor(unreadable[at]).long()}

    return _Input(rows, transformers.AutoModelForAudioClassification.from_pretrained(run_dir), batch)
