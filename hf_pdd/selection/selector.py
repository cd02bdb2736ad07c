"""Keeps every row's latest observation, and asks the rule for each next round."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from .history import RoundRecord
from .rule import Observations, Rule, Selection
from .scores import class_scores
from .tally import Arrays, CellTally, LabelTally, Tally

Scorer = Callable[[Tally, np.ndarray, int], np.ndarray]
"""Takes the tally, a mask of the rows to score and the number of classes."""


def f1_scorer(tally: Tally, mask: np.ndarray, num_classes: int) -> np.ndarray:
    return class_scores(tally.counts(mask, num_classes))


@dataclass
class RowTable:
    """Each row's latest values: 11 bytes a row, and 8 more in a `LabelTally`."""

    losses: np.ndarray
    confidences: np.ndarray
    doubts: np.ndarray
    visits: np.ndarray
    """Readings taken, counted up to 2."""

    @classmethod
    def empty(cls, num_rows: int) -> "RowTable":
        losses, confidences = np.full(num_rows, np.nan, np.float32), np.zeros(num_rows, np.float32)
        return cls(losses, confidences, np.ones(num_rows, np.float16), np.zeros(num_rows, np.uint8))

    def update(self, readings: Arrays, chosen: np.ndarray) -> None:
        rows, loss, doubt = (readings[name][chosen] for name in ("row", "loss", "doubt"))
        # A row's first reading may come from an untrained model, and a failed one says nothing: neither is averaged.
        alone = (self.visits[rows] < 2) | np.isnan(self.losses[rows]) | np.isnan(loss)
        self.doubts[rows] = np.where(alone, doubt, (self.doubts[rows] + doubt) / 2)
        self.losses[rows], self.confidences[rows] = loss, readings["confidence"][chosen]
        self.visits[rows] = np.minimum(self.visits[rows] + 1, 2)

    @property
    def judged(self) -> np.ndarray:
        return self.visits > 0


class Selector:
    """The state of a selection across rounds. It knows nothing of torch or Trainer.

    A round's `readings` are equally long arrays, one entry for each time a row was trained on: `row`, `position`
    (its place in the round), `loss` (NaN if the step failed), `confidence`, `doubt`, `judged` (false to note only
    the label), and `label` and `prediction`. With `many_classes`, `cells` replaces the last two: see `CellTally`,
    with a position in place of the row.
    """

    def __init__(
        self,
        rule: Rule,
        num_rows: int,
        num_classes: int,
        rounds: int,
        seed: int = 0,
        scorer: Scorer = f1_scorer,
        many_classes: bool = False,
    ) -> None:
        self.rule, self.num_classes, self.rounds, self.seed, self.scorer = rule, num_classes, rounds, seed, scorer
        self.table = RowTable.empty(num_rows)
        self.tally: Tally = (CellTally if many_classes else LabelTally).empty(num_rows)
        self.memory: dict[str, np.ndarray] = {}

    def observe(self, readings: Arrays) -> np.ndarray:
        """Take in a round's readings, each row's last one only. Return the indices of those readings."""
        in_order = np.argsort(readings["position"], kind="stable")
        last = np.full(len(self.table.doubts), -1)
        np.maximum.at(last, readings["row"][in_order], np.arange(len(in_order)))
        latest = in_order[np.sort(last[last >= 0])]
        self.tally.update(readings, latest)
        self.table.update(readings, latest[readings["judged"][latest]])
        return latest

    def close_round(self, number: int, readings: Arrays, datapoints: int) -> tuple[RoundRecord, Selection]:
        """Observe round `number` (from 1), score the classes and ask the rule."""
        latest = self.observe(readings)
        return self.decide(number, readings["row"][latest], readings["judged"][latest], datapoints)

    def decide(
        self, number: int, rows: np.ndarray, judged: np.ndarray, datapoints: int, allowance: float | None = None
    ) -> tuple[RoundRecord, Selection]:
        """Score the classes and ask the rule, once the round's `rows` have been observed."""
        table = self.table
        trained, scored = np.zeros((2, len(table.doubts)), bool)
        trained[rows], scored[rows] = True, judged
        scores = self.scorer(self.tally, scored if self.rule.scores_from_round else table.judged, self.num_classes)
        member_rows, classes = self.tally.members()
        seen = Observations(
            round=number,
            rounds=self.rounds,
            labels=None if self.tally.labels is None else _frozen(self.tally.labels),
            predictions=None if self.tally.predictions is None else _frozen(self.tally.predictions),
            losses=_frozen(table.losses),
            confidences=_frozen(table.confidences),
            doubts=_frozen(table.doubts.astype(np.float32)),
            members=(_frozen(member_rows), _frozen(classes)),
            scores=_frozen(scores),
            class_sizes=self.class_sizes(),
            rng=np.random.default_rng([self.seed, number]),
            memory=self.memory,
            allowance=allowance,
        )
        selection = self._checked(self.rule.select(seen))
        finite = table.losses[np.isfinite(table.losses)]
        record = RoundRecord(
            round=number,
            datapoints=datapoints,
            scores=scores.tolist(),
            learned_classes=sorted(map(int, selection.learned_classes)),
            class_rows=np.bincount(classes[trained[member_rows]], minlength=self.num_classes).tolist(),
            loss=float(finite.mean(dtype=np.float64)) if len(finite) else None,
        )
        return record, selection

    def class_sizes(self) -> np.ndarray:
        return np.bincount(self.tally.members()[1], minlength=self.num_classes)

    def doubtful_rows(self, count: int) -> np.ndarray:
        """The rows with the highest latest loss, worst first. `doubts` would play down a wrong label, by design."""
        known = np.flatnonzero(np.isfinite(self.table.losses))
        return known[np.argsort(-self.table.losses[known], kind="stable")[:count]]

    def state_dict(self) -> dict[str, np.ndarray]:
        return {f"{part}.{name}": array for part, arrays in self._parts().items() for name, array in arrays.items()}

    def load_state_dict(self, state: Arrays) -> None:
        parts = self._parts()
        for key, array in state.items():
            part, _, name = key.partition(".")
            parts[part][name] = array

    def _parts(self) -> dict[str, dict[str, np.ndarray]]:
        return {"table": vars(self.table), "tally": vars(self.tally), "memory": self.memory}

    def _checked(self, selection: Selection) -> Selection:
        """Refuse a selection that would train on something other than what its rule meant."""
        name, num_rows = type(self.rule).__name__, len(self.table.doubts)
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
