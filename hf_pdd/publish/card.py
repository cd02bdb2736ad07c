"""Rendering a run's facts as a model card."""

import re
import shlex
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from huggingface_hub import EvalResult, ModelCard, ModelCardData

from ..selection.history import History
from . import summary
from .card_file import read_card
from .manifest import CARD_NAME, FIGURES_DIR

_TEMPLATE = Path(__file__).with_name("card.md.jinja")
_HARDEST_SHOWN = 10
_METRICS_SHOWN = 20


@dataclass(frozen=True)
class CardOptions:
    """The arguments of `create_model_card`, in `Trainer`'s order."""

    language: str | list[str] | None = None
    license: str | None = None
    tags: str | list[str] | None = None
    model_name: str | None = None
    finetuned_from: str | None = None
    tasks: str | list[str] | None = None
    dataset_tags: str | list[str] | None = None
    dataset: str | list[str] | None = None
    dataset_args: str | list[str] | None = None
    command: list[str] | None = None


@dataclass
class CardFacts:
    """What a card says beside the history, already free of tokens and local paths."""

    name: str
    repo_id: str
    metadata: dict[str, Any]
    """Arguments of `ModelCardData`."""
    loaders: list[str]
    """Which of "pipeline", "auto", "timm", "peft" and "state_dict" load the model."""
    auto_class: str = "AutoModel"
    num_labels: int | None = None
    dataset: str | None = None
    dataset_config: str | None = None
    results: dict[str, float] = field(default_factory=dict)
    """The evaluation of the saved weights, by Trainer's keys."""
    best_step: int | None = None
    settings: dict[str, Any] = field(default_factory=dict)
    command: list[str] = field(default_factory=list)
    versions: dict[str, str] = field(default_factory=dict)


def text(value: object) -> str:
    """Markdown that shows `value` as it is: a code span, in which no markup, link or formula is read."""
    line = summary.one_line(value, 200).strip()
    if re.fullmatch(r"[^\W_]+([ /-][^\W_]+|(?<=\d)\.\d+)*", line):
        return line
    if "|" in line or "<" in line or not line:
        # A table splits on a bar even inside a code span. As character references, signs have no meaning.
        return re.sub(r"[!-/:-@\[-`{-~]", lambda sign: f"&#{ord(sign[0])};", line)
    fence = "`" * (max(map(len, re.findall("`+", line)), default=0) + 1)
    return f"{fence} {line} {fence}" if "`" in line else f"`{line}`"


def _metric_name(key: str) -> str:
    return key.removeprefix("eval_").replace("_", " ").capitalize()


def _card_data(facts: CardFacts) -> ModelCardData:
    task = facts.metadata.get("pipeline_tag") or "other"
    dataset = facts.dataset or "unknown"
    results = [
        EvalResult(
            task_type=task,
            dataset_type=(facts.metadata.get("datasets") or [re.sub(r"[^\w.-]+", "-", dataset, flags=re.ASCII)])[
                0
            ],  # the Hub takes only an id here
            dataset_name=dataset,
            dataset_config=facts.dataset_config,
            dataset_split="test" if key.startswith("test_") else None,
            metric_type=key.partition("_")[2],
            metric_name=_metric_name(key),
            metric_value=value,
        )
        for key, value in facts.results.items()
    ]
    named: dict[str, Any] = {"model_name": facts.name, "eval_results": results} if results else {}
    return ModelCardData(**facts.metadata, **named)


def _shell(command: list[str]) -> str:
    """The command, with each flag on its own line once it is long."""
    words = [shlex.quote(summary.one_line(word, 10_000)) for word in command]
    flag_break = " \\\n    " if len(" ".join(words)) > 100 else " "
    return "".join((flag_break if word.startswith("--") else " ") + word for word in words).lstrip()


def write_card(folder: Path, facts: CardFacts, history: History, figures: bool = True) -> None:
    """Write the card and its figures. A card that is already there, from another trainer class, is extended."""
    figures = figures and bool(history)
    if figures:
        from .figures import draw_run

        draw_run(history, folder / FIGURES_DIR)
    theirs = read_card(folder / CARD_NAME)
    card = ModelCard.from_template(
        _card_data(facts),
        template_path=str(_TEMPLATE),
        facts=facts,
        history=history,
        whole=not theirs,
        figures=FIGURES_DIR if figures else None,
        text=text,
        summary=summary,
        metrics=[(_metric_name(key), value) for key, value in facts.results.items()][:_METRICS_SHOWN],
        hardest=summary.hardest_classes(history, _HARDEST_SHOWN) if history else [],
        command=_shell(facts.command),
    )
    if theirs:
        section, card = card.text, ModelCard(theirs, ignore_metadata_errors=True)
        card.text = f"{card.text.rstrip()}\n{section}"
        card.data["tags"] = list(dict.fromkeys([*(card.data.get("tags") or []), "pdd"]))
    card.save(folder / CARD_NAME)
