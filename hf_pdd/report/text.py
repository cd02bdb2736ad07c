"""The text of `hf-pdd report`, made from saved histories alone."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ..selection.history import HISTORY_NAME, History
from ..selection.paper import PaperRule
from . import summary
from .sheets import CLASSES_NAME, DOUBTFUL_NAME, read_sheet
from .tables import table
from .thresholds import replay

_MOST_ROUNDS, _DOUBTFUL_SHOWN = 12, 10
_table = partial(table, markdown=False)


def load(run_dir: str) -> History:
    """A run's history, or an error that says which of several folders is at fault."""
    path = Path(run_dir, HISTORY_NAME)
    try:
        return History.load(run_dir)
    except (json.JSONDecodeError, KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"{path} is damaged ({error}). Each checkpoint holds a copy: give one instead.") from error
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from error


def _shown_rounds(history: History) -> list[int]:
    """Indices of evenly spaced rounds, the first and the last among them."""
    return np.linspace(0, len(history) - 1, min(len(history), _MOST_ROUNDS)).round().astype(int).tolist()


def describe(name: str, history: History, classes: int) -> str:
    """One run: its cost, its rounds, and the scores of its `classes` hardest classes."""
    settings = ", ".join(f"{key}={value}" for key, value in summary.shown_settings(history).items())
    title = f"{summary.one_line(name, 200)}{'' if history.finished else ' (unfinished)'}"
    head = f"{title}\n  {summary.one_line(settings, 400)}"
    if not history:
        reason = "Trainer's own loop trained on every row" if history.finished else "No round has ended yet"
        return f"{head}\n  {reason}."
    shown, order, score = _shown_rounds(history), history.hardest_first(), summary.score_name(history)
    records = [history[index] for index in shown]
    rounds = [
        [
            str(record.round),
            f"{record.datapoints:,}",
            *([f"{record.screened:,}"] if history.screened else []),
            f"{record.cost / max(history.round_datapoints, 1):.0%}",
            "-" if record.loss is None else f"{record.loss:.4f}",
            f"{np.take(record.scores, order).mean():.3f}" if len(order) else "-",
            f"{len(record.learned_classes)}/{len(order)}",
        ]
        for record in records
    ]
    kept = summary.shares_kept(history).mean(axis=0)
    by_class = [
        [summary.one_line(history.class_names[c], 28), *(f"{r.scores[c]:.2f}" for r in records), f"{kept[c]:.0%}"]
        for c in order[:classes]
    ]
    screened = ["Screened"] if history.screened else []
    part = f" ({classes} of {len(order):,}; --classes shows more)" if classes < len(order) else ""
    head, costs = f"{head}\n  {summary.cost_sentence(history)}", ["Round", "Datapoints", *screened, "Share"]
    if not len(order):
        return f"{head}\n\n{_table(costs, [cells[: len(costs)] for cells in rounds])}"
    return "\n\n".join(
        [
            head,
            _table([*costs, "Loss", f"Mean {score}", "Above threshold"], rounds),
            f"{score} by round on the training rows, hardest class first{part}",
            _table(["Class", *(str(record.round) for record in records), "Kept"], by_class),
        ]
    )


def answers(run_dir: str, classes: int) -> list[str]:
    """The top of the tables that a recipe leaves."""
    sections = []
    for name, title, count in (
        (CLASSES_NAME, "Hardest classes on the evaluation rows", classes),
        (DOUBTFUL_NAME, "Training rows most likely to be mislabelled", _DOUBTFUL_SHOWN),
    ):
        if len(lines := read_sheet(Path(run_dir, name))[: count + 1]) > 1 and len(set(map(len, lines))) == 1:
            # The end of a path says more than its start.
            cells = [
                [summary.one_line(line[0][::-1], 32)[::-1], *(summary.one_line(c, 40) for c in line[1:])]
                for line in lines
            ]
            sections.append(f"{title} ({name})\n\n{_table(cells[0], cells[1:])}")
    return sections


def paper_rule(history: History, **given: Any) -> PaperRule:
    """The paper's rule with the settings given, else the run's own if it used that rule, else the defaults."""
    own = history.settings if summary.rule_name(history) == "paper" else {}
    values = {name: own.get(name) if value is None else value for name, value in given.items()}
    return PaperRule(**{name: value for name, value in values.items() if value is not None})


def estimates(history: History, rule: PaperRule, thresholds: Sequence[float]) -> str:
    """What `rule` would have spent at each threshold, over the rounds that this run has."""
    full = max(summary.datapoints_to_date(history), 1)
    rows = []
    for threshold in thresholds:
        estimate = replay(history, replace(rule, threshold=threshold))
        rows.append(
            [
                f"{threshold:g}",
                f"{estimate.datapoints:,}",
                f"{1 - estimate.datapoints / full:.0%}",
                f"{estimate.classes_passed}/{np.count_nonzero(history.class_sizes)}",
                f"round {estimate.rounds}" if estimate.stopped else "-",
            ]
        )
    notes = ["This replays the scores above. A real run's scores differ, and the estimate says nothing of accuracy."]
    if summary.rule_name(history) != "none":
        notes.append('A run with rule="none" gives a better estimate, since thinning changes the scores.')
    if history[-1].round <= rule.full_rounds:
        mend = "a lower --warmup_rounds" if rule.warmup_rounds else "a longer run"
        notes.append(f"Nothing is thinned before round {rule.full_rounds + 1}: try {mend}.")
    return "\n\n".join(
        [
            f"Estimate for the paper's rule up to round {history[-1].round} "
            f"(residue={rule.residue:g}, warmup_rounds={rule.warmup_rounds})",
            _table(["Threshold", "Datapoints", "Saved", "Passed", "Stops after"], rows),
            "\n".join(f"  {note}" for note in notes),
        ]
    )


def _evaluation(run_dir: str) -> dict[str, float]:
    path = Path(run_dir, "all_results.json")
    results = json.loads(path.read_text(encoding="utf-8")) if path.is_file() else {}
    return {key: results[key] for key in ("eval_accuracy", "eval_f1", "eval_macro_f1", "eval_loss") if key in results}


def compare(histories: Mapping[str, History]) -> str:
    """One line a run, with its evaluation if it saved one in `all_results.json`."""
    results = {name: _evaluation(name) for name in histories}
    metrics = list(dict.fromkeys(key for found in results.values() for key in found))
    screened = ["Screened"] if any(history.screened for history in histories.values()) else []
    rows = [
        [
            summary.one_line(name, 60) + ("" if history.finished else " (unfinished)"),
            summary.one_line(summary.rule_name(history), 30),
            str(len(history)),
            f"{history.datapoints:,}",
            *(f"{history.screened:,}" for _ in screened),
            f"{summary.share_spent(history):.1%}",
            *(f"{results[name][key]:.4f}" if key in results[name] else "-" for key in metrics),
        ]
        for name, history in histories.items()
    ]
    return _table(["Run", "Rule", "Rounds", "Datapoints", *screened, "Of a full run", *metrics], rows)
