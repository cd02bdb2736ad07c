"""Rendering a run's facts as a model card."""

import re
import shlex
from pathlib import Path
from typing import Any

from huggingface_hub import EvalResult, ModelCard, ModelCardData

from ..report import FIGURES_DIR, summary
from ..selection.history import HISTORY_NAME, History
from .card_file import generating_card, read_card
from .folder import CARD_NAME, Manifest
lazy from ..report.figures import draw_run

CardFacts = dict[str, Any]
"""What a card says beside the history, as JSON that is free of tokens and local paths: see `card_facts`."""


def _metric_name(key: str) -> str:
    return key.removeprefix("eval_").replace("_", " ").capitalize()


def _card_data(facts: CardFacts) -> ModelCardData:
    task, dataset = facts["metadata"].get("pipeline_tag") or "other", facts["dataset"] or "unknown"
    ids = facts["metadata"].get("datasets") or [re.sub(r"[^\w.-]+", "-", dataset, flags=re.ASCII)]  # the Hub's pattern
    results = [
        EvalResult(
            task_type=task,
            dataset_type=ids[0],
            dataset_name=dataset,
            dataset_config=facts["dataset_config"],
            dataset_split="test" if key.startswith("test_") else None,
            metric_type=key.partition("_")[2],
            metric_name=_metric_name(key),
            metric_value=value,
        )
        for key, value in facts["results"].items()
    ]
    named: dict[str, Any] = {"model_name": facts["name"], "eval_results": results} if results else {}
    return ModelCardData(**facts["metadata"], **named)


def _shell(command: list[str]) -> str:
    """The command, with each flag on its own line once it is long."""
    words = [shlex.quote(summary.one_line(word, 10_000)) for word in command]
    flag_break = " \\\n    " if len(" ".join(words)) > 100 else " "
    return "".join((flag_break if word.startswith("--") else " ") + word for word in words).lstrip()


def write_card(folder: Path, facts: CardFacts, history: History, figures: bool = True) -> None:
    """Write the card and its figures. A card that is already there, from another trainer class, is extended."""
    if figures := figures and bool(history):
        draw_run(history, folder / FIGURES_DIR)
    theirs = read_card(folder / CARD_NAME)
    card = ModelCard.from_template(
        _card_data(facts),
        template_path=str(Path(__file__).with_name("card.md.jinja")),
        facts=facts,
        history=history,
        whole=not theirs,
        figures=FIGURES_DIR if figures else None,
        text=summary.as_text,
        summary=summary,
        metrics=[(_metric_name(key), value) for key, value in facts["results"].items()],
        command=_shell(facts["command"]),
    )
    if theirs:
        section, card = card.text, ModelCard(theirs, ignore_metadata_errors=True)
        card.text = f"{card.text.rstrip()}\n{section}"
        card.data["tags"] = list(dict.fromkeys([*(card.data.get("tags") or []), "pdd"]))
    card.save(folder / CARD_NAME)


def write_pending_card(saved: Path, target: Path) -> None:
    """Write the card of weights that were saved without one, or they would lie under other weights' results."""
    if facts := Manifest.load(saved).card_facts:
        history = History.load(saved) if (saved / HISTORY_NAME).is_file() else History()
        with generating_card(target):  # In mid-run it goes without figures, which would hold up training.
            write_card(target, facts, history, figures=history.finished)
