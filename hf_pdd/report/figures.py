"""The figures of a run, drawn from its history."""

import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator, PercentFormatter

from ..files import atomic_write
from ..selection.history import History
from . import FIGURE_NAMES, summary

_STYLE: dict[Any, Any] = {"text.parse_math": False, "text.usetex": False, "font.size": 10, "legend.frameon": False}
_BLUE, _GREY = "#1f6fb2", "#6b6b6b"
_MOST_NAMES, _MOST_CONFUSED = 40, 20
THINNED_BELOW = 0.9
"""A class counts as thinned once a round trains on less than this share of it."""


def draw_run(history: History, folder: Path) -> list[Path]:
    """Write the figures of one run: its cost and, if it has classes, two of those."""
    with rc_context(_STYLE):
        figures = [datapoints_figure({"PDD": history})]
        if any(history.class_sizes):
            figures += [scores_figure(history), share_figure(history)]
        return [_save(figure, folder / name) for figure, name in zip(figures, FIGURE_NAMES, strict=False)]


def draw_comparison(histories: Mapping[str, History], path: Path) -> Path:
    with rc_context(_STYLE):
        return _save(datapoints_figure(histories), path)


def draw_confusions(counts: Mapping[tuple[int, int], int], names: list[str], sizes: np.ndarray, path: Path) -> Path:
    """`counts` is by true and predicted class. Of many classes, those in the most frequent confusions are shown."""
    shown = list(range(len(names)))
    if len(names) > _MOST_CONFUSED:
        pairs = sorted(counts, key=lambda pair: (pair[0] == pair[1], -counts[pair]))
        shown = list(dict.fromkeys(c for pair in pairs for c in pair))[:_MOST_CONFUSED] or shown[:_MOST_CONFUSED]
    matrix = np.array([[counts.get((true, predicted), 0) for predicted in shown] for true in shown])
    shares = matrix / np.maximum(sizes[shown], 1)[:, None]
    with rc_context(_STYLE):
        part = f": the {len(shown)} most confused of {len(names):,} classes" if len(shown) < len(names) else ""
        figure, axes = _axes("", float(np.clip(3 + 0.3 * len(shown), 4, 8)))
        figure.suptitle(f"Evaluation rows by class and prediction{part}")
        axes.imshow(shares, vmin=0, vmax=1, cmap="Blues")
        for row, column in np.argwhere(matrix).tolist():
            colour = "white" if shares[row, column] > 0.6 else "black"
            axes.text(column, row, f"{matrix[row, column]}", ha="center", va="center", color=colour, size=8)
        labels = [summary.one_line(names[c], 24) for c in shown]
        axes.set_xticks(range(len(shown)), labels, rotation=45, ha="right", rotation_mode="anchor")
        axes.set_yticks(range(len(shown)), labels)
        axes.set(xlabel="Predicted", ylabel="True class")
        return _save(figure, path)


def _save(figure: Figure, path: Path) -> Path:
    with atomic_write(path) as file, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")  # the card's table has the name in full
        figure.savefig(file, format="png", dpi=110)
    return path


def _axes(title: str, height: float) -> tuple[Figure, Axes]:
    # Not pyplot, which would choose a backend and keep the figure alive in the user's process.
    figure = Figure(figsize=(8, height), layout="constrained")
    axes = figure.subplots()
    axes.set_title(title, loc="left")
    axes.spines[["top", "right"]].set_visible(False)
    return figure, axes


def _number_rounds(axes: Axes) -> None:
    axes.set_xlabel("Round")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))


def datapoints_figure(histories: Mapping[str, History]) -> Figure:
    """The cost of each round, under the level line of a full run."""
    screened = ", a screened row counting a third" if any(h.screened for h in histories.values()) else ""
    figure, axes = _axes(f"Datapoints by round{screened}", 3.8)
    lines, labels = [], []
    for per_round, total in dict.fromkeys((h.round_datapoints, h.full_datapoints) for h in histories.values()):
        full = np.diff(np.r_[np.arange(0, total, max(per_round, 1)), total])
        edges = np.arange(len(full) + 1) + 0.5
        lines.append(axes.stairs(full, edges, baseline=None, color=_GREY, linestyle="--", linewidth=1.5, zorder=3))
        labels.append(f"Full run: {total:,}")
    for index, (name, history) in enumerate(histories.items()):
        spent = [record.cost for record in history]
        edges = np.arange(len(spent) + 1) + history[0].round - 0.5
        color = f"C{index}" if index else _BLUE
        lines.append(axes.stairs(spent, edges, color=color, linewidth=2))
        labels.append(f"{summary.one_line(name, 30)}: {history.cost:,.0f}{'' if history.finished else ' so far'}")
        if len(histories) == 1:
            axes.stairs(spent, edges, color=color, fill=True, alpha=0.2)
    _number_rounds(axes)
    axes.set_ylabel("Datapoints")
    axes.set_ylim(bottom=0)
    axes.margins(x=0.01)
    axes.yaxis.set_major_formatter(EngFormatter(sep=""))
    figure.legend(lines, labels, loc="outside lower center", ncols=min(len(lines), 3))
    return figure


def _class_axes(history: History, title: str) -> tuple[Figure, Axes, np.ndarray]:
    """Axes with one line a class, and the ids of the classes from the top down: the hardest first."""
    order = history.hardest_first()
    figure, axes = _axes(title, float(np.clip(1.8 + 0.2 * len(order), 3, 7 if len(order) > _MOST_NAMES else 10)))
    if len(order) <= _MOST_NAMES:
        axes.set_yticks(np.arange(len(order)) + 1, [summary.one_line(history.class_names[c], 28) for c in order])
    else:
        axes.set_ylabel(f"{len(order):,} classes, ranked from the hardest")
    axes.set_ylim(len(order) + 0.5, 0.5)
    return figure, axes, order


def scores_figure(history: History) -> Figure:
    """A class × round map of the scores, with a mark on the first round in which each class was thinned."""
    score = summary.score_name(history)
    figure, axes, order = _class_axes(history, f"{score} on the training rows")
    scores = np.array([record.scores for record in history])[:, order]
    first = history[0].round
    extent = (first - 0.5, first + len(history) - 0.5, len(order) + 0.5, 0.5)
    image = axes.imshow(scores.T, extent=extent, aspect="auto", vmin=0, vmax=1, interpolation="nearest")
    figure.colorbar(image, label=score, aspect=30)
    thinned = summary.shares_kept(history)[:, order] < THINNED_BELOW
    marked = np.flatnonzero(thinned.any(axis=0))
    if len(marked):
        size, edge = (36, 0.8) if len(order) <= _MOST_NAMES else (9, 0.3)
        label = f"First round on less than {THINNED_BELOW:.0%} of the class"
        rounds = thinned.argmax(axis=0)[marked] + first
        axes.scatter(rounds, marked + 1, s=size, c="white", edgecolors="black", linewidths=edge, label=label)
        figure.legend(loc="outside lower center", markerscale=(36 / size) ** 0.5)
    _number_rounds(axes)
    return figure


def share_figure(history: History) -> Figure:
    """The share of each class's rows that was trained on."""
    figure, axes, order = _class_axes(history, "Share of each class kept")
    kept, places = summary.shares_kept(history)[:, order], np.arange(len(order)) + 1
    named = len(order) <= _MOST_NAMES
    style: dict[str, Any] = {"color": _BLUE, "alpha": 0.6, "label": "Mean over the rounds"}
    if named:
        axes.barh(places, kept.mean(axis=0), **style)
    else:
        edges = np.arange(len(order) + 1) + 0.5
        axes.stairs(kept.mean(axis=0), edges, orientation="horizontal", fill=True, **style)
    axes.scatter(kept[-1], places, s=24 if named else 3, c="black", label="Last round", zorder=3, clip_on=False)
    axes.set_xlim(0, 1)
    axes.set_xlabel("Rows trained on")
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    figure.legend(loc="outside lower center", ncols=2)
    return figure
