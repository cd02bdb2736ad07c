"""The numbers and phrases that the card and the report share."""

import re
from typing import Any

import numpy as np

from ..selection.history import History


def rule_name(history: History) -> str:
    return str(history.settings.get("rule", "custom"))


def shown_settings(history: History) -> dict[str, Any]:
    """Those that are set and that apply. Without classes, no metric does."""
    idle = "metric" if history and not any(history.class_sizes) else None
    return {name: value for name, value in history.settings.items() if value is not None and name != idle}


def score_name(history: History) -> str:
    metric = str(history.settings.get("metric") or "f1")
    return {"f1": "F1", "iou": "IoU"}.get(metric, metric)


def datapoints_to_date(history: History) -> int:
    """What a full run would have spent in as many rounds."""
    return min(history.full_datapoints, history.earlier_datapoints + len(history) * history.round_datapoints)


def baseline_datapoints(history: History) -> int:
    """What to set the run against. An unfinished run has not saved the rounds that it has yet to run."""
    return history.full_datapoints if history.finished else datapoints_to_date(history)


def share_spent(history: History) -> float:
    return history.cost / max(baseline_datapoints(history), 1)


def cost_sentence(history: History) -> str:
    rounds = f"{len(history)} round{'s' * (len(history) != 1)}"
    share = share_spent(history)
    saving = f", {1 / share:.2f}× fewer" if 0 < share < 0.995 else ""
    against = "in a full run" if history.finished else "in a full run up to the same round"
    screened = f" and {history.screened:,} screened rows, which count a third each," if history.screened else ""
    return (
        f"{history.datapoints:,} datapoints{screened} in {rounds}, against {baseline_datapoints(history):,} {against} "
        f"({share:.1%}{saving})"
    )


def shares_kept(history: History) -> np.ndarray:
    """Round × class: the share of each class's rows that was trained on. NaN for a class without rows."""
    sizes = np.array(history.class_sizes, dtype=float)
    return np.array([record.class_rows for record in history]) / np.where(sizes > 0, sizes, np.nan)


def one_line(text: object, width: int = 80) -> str:
    """Text without line breaks or control characters, cut to `width`."""
    line = "".join(char if char.isprintable() else " " for char in str(text))
    return line if len(line) <= width else line[: width - 1] + "…"


def as_text(value: object) -> str:
    """Markdown that shows `value` as it is: a code span, in which no markup, link or formula is read."""
    line = one_line(value, 200).strip()
    if re.fullmatch(r"[^\W_]+([ /-][^\W_]+|(?<=\d)\.\d+)*", line):
        return line
    if "|" in line or "<" in line or not line:
        # A table splits on a bar even inside a code span. As character references, signs have no meaning.
        return re.sub(r"[!-/:-@\[-`{-~]", lambda sign: f"&#{ord(sign[0])};", line)
    fence = "`" * (max(map(len, re.findall("`+", line)), default=0) + 1)
    return f"{fence} {line} {fence}" if "`" in line else f"`{line}`"
