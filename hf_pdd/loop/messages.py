"""What a run tells its user and its trackers."""

import numpy as np

from ..selection.history import History
from ..selection.rule import KeepAll
from .run import Run


def opening_line(run: Run) -> str:
    settings = dict(run.history.settings)
    name = settings.pop("rule")
    details = ", ".join(f"{key}={value}" for key, value in settings.items() if value is not None)
    line = f"PDD: rule {name!r} ({details}), up to {_count(run.rounds, 'round')} over {run.num_rows:,} rows."
    if run.config.budget is not None:
        return line
    if isinstance(run.rule, KeepAll):
        return f"{line} It only observes."
    if run.rule.full_rounds >= run.rounds:
        mend = "Raise num_train_epochs" + (" or lower warmup_rounds" if run.rule.full_rounds > 1 else "")
        return f"{line} It cannot act in this run: it drops nothing before round {run.rule.full_rounds + 1}. {mend}."
    return line


def round_line(history: History, rounds: int) -> str:
    record = history[-1]
    weakest = ", ".join(
        f"{name if name.isprintable() else repr(name)} {score:.2f}" for name, score in history.hardest_classes(3)
    )
    return (
        f"PDD round {record.round}/{rounds}: {record.datapoints:,} rows "
        f"({record.datapoints / history.round_datapoints:.0%}), "
        f"{len(record.learned_classes)}/{np.count_nonzero(history.class_sizes)} classes learned; "
        f"weakest {history.settings['metric']}: {weakest}"
    )


def closing_line(history: History) -> str:
    return (
        f"PDD: {history.datapoints:,} datapoints in {_count(len(history), 'round')}, "
        f"{history.datapoints / max(history.full_datapoints, 1):.1%} of a full run's {history.full_datapoints:,}."
    )


def scalars(run: Run) -> dict[str, float]:
    """For Trainer's log entries. Scores and the loss over all rows date from the last round's end."""
    history = run.history
    # At a round's last step it is already closed, and the entry is about that round.
    number, rows = (run.number, len(run.round.rows) + run.round.offset) if run.round else (0, 0)
    if run.round is None and history:
        number, rows = history[-1].round, history[-1].datapoints
    values: dict[str, float] = {"pdd/round": number, "pdd/rows": rows, "pdd/datapoints": run.datapoints}
    if history and any(history.class_sizes):
        record = history[-1]
        scores = np.array(record.scores)[np.flatnonzero(history.class_sizes)]
        values["pdd/learned_classes"] = len(record.learned_classes)
        values["pdd/mean_score"], values["pdd/min_score"] = float(scores.mean()), float(scores.min())
        if record.loss is not None:
            values["pdd/loss_all_rows"] = record.loss
    return values


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"
