"""Keeps every row's latest statistics, scores the classes, and puts both before the rule."""

from collections.abc import Callable
from typing import Any

import numpy as np

from .groups import intraclass_correlations
from .history import RoundRecord
from .rule import Candidates, Observations, Rule, Selection, WindowRule
from .scores import METRICS, class_scores
from .table import JUDGED, SCREENED, SUSPICION_STEP, TRAINED, RowTable
from .tally import Arrays, CellTally, LabelTally, Tally

Scorer = Callable[[Tally, np.ndarray, np.ndarray], np.ndarray]
"""Takes the tally, a mask of the rows to score and those rows' per-class counts."""

# Within a round, a class is scored on about this many of its latest rows.
_RECENT_ROWS = 128
# Once this many fingerprints in a row have matched, the data set has no random transform that could explain a change.
_STEADY = 16
# Of length and class. Past them, batches of like length are too near to batches of one class, which cost accuracy.
_MOST_MEAN_CORRELATION, _MOST_CORRELATION = 0.08, 0.3
_SAMPLE_ROWS = 2048


class Selector:
    """The state of a selection across rounds. It knows nothing of torch or Trainer.

    Its methods take `stats`: equally long arrays with one entry for each pass of a row through the model. They are
    `row`, `position` (its order among the entries), `loss` (NaN if the step failed), `confidence`, `doubt`, `judged`
    (false to note only the label), `label` and `prediction`. A `WindowRule` also needs `difficulty`.

    Args:
        rule: Chooses the rows.
        num_rows: The length of the data set.
        num_classes: How many classes there are. With none, `label` is 0, and `prediction` 0 for a right row or -1.
        rounds: The most rounds that will run.
        seed: Seeds the rule's generator.
        scorer: Scores the classes at the end of a round, in place of `metric`.
        many_classes: A row can hold several classes. `cells` then replaces `label` and `prediction`: see `CellTally`,
            with a position in place of the row. Position -1 marks false positives that are kept by class only.
        metric: The name of the per-class score. For one not in `METRICS`, F1 and the last round's score both count.
        fixed_rows: A row is known to be the same each time that it is fetched.
        batch_norm: The model has BatchNorm.
    """

    def __init__(
        self,
        rule: Rule,
        num_rows: int,
        num_classes: int,
        rounds: int,
        seed: int = 0,
        scorer: Scorer | None = None,
        many_classes: bool = False,
        metric: str = "f1",
        fixed_rows: bool = False,
        batch_norm: bool = False,
    ) -> None:
        self.classless, num_classes = not num_classes, max(num_classes, 1)
        self.rule, self.num_rows, self.num_classes, self.rounds, self.seed = rule, num_rows, num_classes, rounds, seed
        self.scorer, self.metric, self.batch_norm = scorer, metric, batch_norm
        self.table = RowTable.empty(num_rows)
        self.tally: Tally = (CellTally if many_classes else LabelTally).empty(num_rows, num_classes)
        self.memory: dict[str, np.ndarray] = {}
        self.running: dict[str, np.ndarray] = {
            "counts": np.zeros((num_classes, 3), np.float32),
            "class_rows": np.zeros(num_classes),
            "rows": np.zeros(()),
            "pooled": np.zeros(num_classes, np.int64),
            "last_scores": np.ones(num_classes),
            "matches": np.array(_STEADY * fixed_rows),
        }

    def observe(self, stats: Arrays, screened: bool = False) -> bool:
        """Take in each row's last entry. Return whether the data set has changed, and all earlier was forgotten."""
        backwards = np.argsort(stats["position"], kind="stable")[::-1]
        latest = backwards[np.sort(np.unique(stats["row"][backwards], return_index=True)[1])[::-1]]
        rows, judged = stats["row"][latest], stats["judged"][latest]
        fresh = self.table.flagged(SCREENED, rows)
        if changed := self._differs(stats, latest[~fresh]):
            self._forget()
        self.tally.update(stats, latest)
        self.table.update(stats, latest[judged])
        self.table.flags[rows] |= np.uint8(SCREENED) if screened else (TRAINED + JUDGED * judged).astype(np.uint8)
        if "cells" in stats:
            _, classes, _, false_positives, _ = stats["cells"][stats["cells"][:, 0] < 0].T
            pooled = np.bincount(classes, false_positives, self.num_classes).astype(np.int64)
            self.running["pooled"] += pooled
            self.running["counts"][:, 1] += pooled
        if isinstance(self.rule, WindowRule):
            self.rule.update(
                self.memory, self.num_rows, rows[judged], stats["difficulty"][latest[judged]], fresh[judged]
            )
        if screened:
            self._count_recent(rows)
        return changed

    def candidates(self, number: int, step: int, rows: np.ndarray, processes: np.ndarray) -> Candidates:
        """What a `WindowRule` gets for the window that starts at `step` of round `number`."""
        running, built_in = self.running, self.metric in METRICS
        # One error of each kind is assumed, so that a class needs a few rows to count as learned.
        scores = class_scores(running["counts"] + [0, 1, 1], self.metric if built_in else "f1")
        return Candidates(
            round=number,
            rounds=self.rounds,
            rows=rows,
            processes=processes,
            seen=self.table.visits[rows] > 0,
            fresh=self.table.flagged(SCREENED, rows),
            members=self.tally.members(rows),
            scores=scores if built_in else np.minimum(scores, running["last_scores"]),
            class_sizes=running["class_rows"] * (self.num_rows / max(float(running["rows"]), 1)),
            rng=np.random.default_rng([self.seed, number, step, 2]),
            memory=self.memory,
            needed=self.tally.predictions[rows] < 0 if self.classless else None,  # type: ignore[index]
            batch_norm=self.batch_norm,
        )

    def length_tells_class(self, rows: np.ndarray) -> bool:
        """Judged on `rows` and a sample of all others, since one window alone is too noisy."""
        rows = np.union1d(rows, np.arange(0, self.num_rows, self.num_rows // _SAMPLE_ROWS + 1))
        rows = rows[self.table.lengths[rows] > 0]
        members = self.tally.members(rows)
        found = intraclass_correlations(self.table.lengths[rows], members)[members[1]]
        return bool(found.size) and (found.mean() > _MOST_MEAN_CORRELATION or found.max() > _MOST_CORRELATION)

    def close_window(self, rows: np.ndarray) -> None:
        """Score on all the window's candidates: those that were trained on are harder than the rest."""
        self._count_recent(rows[~self.table.flagged(SCREENED, rows) & (self.table.visits[rows] > 0)])
        self.table.flags[rows] &= TRAINED | JUDGED

    def close_round(self, number: int, readings: Arrays, datapoints: int) -> tuple[RoundRecord, Selection]:
        """Observe a whole round, score the classes and ask the rule.

        Args:
            number: The round, from 1.
            readings: The round's `stats`.
            datapoints: The rows trained on, for the record.
        """
        self.observe(readings)
        decision = self.decide(number, datapoints)
        self.start_round()
        return decision

    def decide(
        self, number: int, datapoints: int, screened: int = 0, allowance: float | None = None
    ) -> tuple[RoundRecord, Selection]:
        """Score the classes and ask the rule, once all of round `number` has been observed."""
        table = self.table
        scored = table.flagged(JUDGED) if self.rule.scores_from_round else table.visits > 0
        counts = self.tally.counts(scored, self.num_classes)
        counts[:, 1] += self.running["pooled"]
        scores = self.scorer(self.tally, scored, counts) if self.scorer else class_scores(counts, self.metric)
        self.running["last_scores"] = scores
        member_rows, classes = self.tally.members()
        seen = Observations(
            round=number,
            rounds=self.rounds,
            labels=None if self.tally.labels is None else _frozen(self.tally.labels),
            predictions=None if self.tally.predictions is None else _frozen(self.tally.predictions.astype(np.int32)),
            losses=_frozen(table.losses),
            confidences=_frozen(table.confidences),
            doubts=_frozen(table.doubts.astype(np.float32)),
            members=(_frozen(member_rows), _frozen(classes)),
            scores=_frozen(scores),
            class_sizes=np.bincount(classes, minlength=self.num_classes),
            rng=np.random.default_rng([self.seed, number]),
            memory=self.memory,
            allowance=allowance,
            batch_norm=self.batch_norm,
        )
        selection = self._checked(self.rule.select(seen))
        finite = table.losses[np.isfinite(table.losses)]
        record = RoundRecord(
            round=number,
            datapoints=datapoints,
            scores=scores.tolist(),
            learned_classes=sorted(map(int, selection.learned_classes)),
            class_rows=np.bincount(classes[table.flagged(TRAINED)[member_rows]], minlength=self.num_classes).tolist(),
            loss=float(finite.mean(dtype=np.float64)) if len(finite) else None,
            screened=screened,
        )
        # The one group of a task without classes is not reported, nor is the loss that stands in for its own.
        return RoundRecord(number, datapoints, [], [], [], None, screened) if self.classless else record, selection

    def start_round(self) -> None:
        self.table.flags[:] = self.running["pooled"][:] = 0

    def class_sizes(self) -> np.ndarray:
        return np.bincount(self.tally.members()[1], minlength=self.num_classes)[: 0 if self.classless else None]

    def doubtful_table(self, count: int, names: list[str]) -> list[tuple[int, str, str, float]]:
        """The rows most likely to be mislabelled, worst first, with their labels, predictions and scores."""
        table, known = self.table, np.flatnonzero(np.isfinite(self.table.losses))
        rows = known[np.lexsort((-table.losses[known], 255 - table.suspicions[known]))[: max(count, 0)]]
        texts = []
        for positions, classes in (self.tally.members(rows), self.tally.predicted(rows)):
            parts = np.split(classes, np.searchsorted(positions, np.arange(1, len(rows))))[: len(rows)]
            texts.append(["; ".join(names[c] for c in part) if names else "" for part in parts])
        return list(zip(rows.tolist(), *texts, (table.suspicions[rows] * SUSPICION_STEP).tolist(), strict=True))

    def state_dict(self) -> dict[str, dict[str, np.ndarray]]:
        return {
            "table": vars(self.table),
            "tally": self.tally.state_dict(),
            "memory": self.memory,
            "running": self.running,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self.table).update(state["table"])
        self.tally.load_state_dict(state["tally"])
        self.memory.update(state.get("memory", {}))
        self.running.update(state.get("running", {}))

    def _count_recent(self, rows: np.ndarray) -> None:
        running, class_rows = self.running, np.bincount(self.tally.members(rows)[1], minlength=self.num_classes)
        running["counts"] *= np.exp(-class_rows / _RECENT_ROWS)[:, None]
        running["counts"] += self.tally.counts(rows, self.num_classes)
        running["class_rows"] += class_rows
        running["rows"] += len(rows)

    def _differs(self, stats: Arrays, entries: np.ndarray) -> bool:
        """Whether a fetched row is not the one that is remembered under its index."""
        rows, differs = stats["row"][entries], False
        if self.tally.labels is not None:
            old, new = self.tally.labels[rows], stats["label"][entries]
            differs = bool(((old != new) & (old >= 0) & (new >= 0)).any())
        if "fingerprint" in stats:
            old, new, matches = self.table.fingerprints[rows], stats["fingerprint"][entries], self.running["matches"]
            same = (old == new)[(old > 0) & (new > 0)]
            differs |= bool(matches >= _STEADY and not same.all())
            matches[...] = matches + len(same) if same.all() else 0
        return differs

    def _forget(self) -> None:
        flags, self.table = self.table.flags, RowTable.empty(self.num_rows)
        self.table.flags[:] = flags & TRAINED
        self.tally = self.tally.empty(self.num_rows, self.num_classes)
        self.running["counts"][:] = 0
        if isinstance(self.rule, WindowRule):
            self.memory.clear()

    def _checked(self, selection: Selection) -> Selection:
        """Refuse a selection that would train on something other than what its rule meant."""
        name, num_rows = type(self.rule).__name__, self.num_rows
        if not isinstance(selection, Selection):
            raise TypeError(f"{name}.select returned {type(selection).__name__}. Return an hf_pdd.Selection.")
        for key, array in self.memory.items():
            if not isinstance(array, np.ndarray) or array.dtype.hasobject:
                raise TypeError(f"{name} put {key!r} in its memory, which holds only NumPy arrays of numbers.")
        rows, weights = np.asarray(selection.rows), selection.weights
        if rows.size == 0:
            return Selection.stop(selection.learned_classes)
        if rows.ndim != 1 or rows.dtype.kind not in "iu" or rows.min() < 0 or rows.max() >= num_rows:
            raise ValueError(f"{name} must select row numbers below {num_rows}. For a mask, use np.flatnonzero.")
        if np.bincount(rows).max() > 1:
            raise ValueError(f"{name} selected a row twice. Select it once, with a larger weight.")
        if weights is not None:
            weights = np.asarray(weights, np.float32)
            if weights.shape != rows.shape or not (np.isfinite(weights) & (weights >= 0)).all():
                raise ValueError(f"{name} must give one finite weight of at least 0 for each selected row.")
        return Selection(rows.astype(np.int32), weights, selection.learned_classes)


def _frozen(array: np.ndarray) -> np.ndarray:
    view = array.view()
    view.flags.writeable = False
    return view
