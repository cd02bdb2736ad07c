"""What a run leaves beside its model: its predictions, its scores by class, and the labels to check."""

from pathlib import Path
from typing import Any

import numpy as np

from ..report import CONFUSION_NAME, FIGURES_DIR, figures
from ..report.sheets import CLASSES_NAME, DOUBTFUL_NAME, PREDICTIONS_NAME, write_sheet
from ..selection.scores import class_scores
from .workload import Workload

# A spreadsheet opens a million rows at most, and nobody checks more than the first few thousand.
_MOST_DOUBTFUL = 100_000


def write_evaluation(folder: Path, workload: Workload, answers: Any, labels: np.ndarray) -> list[tuple[Any, ...]]:
    """Return each class's name, precision, recall, F1 and rows, the hardest first."""
    scoring, rows = workload.scoring, np.arange(len(labels))
    columns = [*workload.identify("eval", rows), scoring.text(labels), *scoring.describe(answers, labels)]
    header = ["source", "text", "label", "prediction", "probability"]
    write_sheet(folder / PREDICTIONS_NAME, header, zip(*columns, strict=True))

    if not scoring.names:
        return []
    counts = scoring.counts(answers, labels)
    scores, sizes = (
        [class_scores(counts, name).tolist() for name in ("precision", "recall", "f1")],
        counts[:, ::2].sum(1),
    )
    by_class = [row for row in zip(scoring.names, *scores, sizes.tolist(), strict=True) if row[-1]]
    by_class.sort(key=lambda row: row[3])
    write_sheet(folder / CLASSES_NAME, ["class", "precision", "recall", "f1", "rows"], by_class)
    confusions = scoring.confusions(answers, labels)
    figures.draw_confusions(confusions, scoring.names, sizes, folder / FIGURES_DIR / CONFUSION_NAME)
    return by_class


def write_doubtful(folder: Path, workload: Workload, trainer: Any) -> None:
    table = trainer.pdd_doubtful_table(_MOST_DOUBTFUL)
    columns = [
        *workload.identify("train", table["row"].to_numpy()),
        table["label"],
        table["prediction"],
        table["score"],
    ]
    write_sheet(folder / DOUBTFUL_NAME, ["source", "text", "label", "prediction", "score"], zip(*columns, strict=True))
