"""The rule of the Progressive Data Dropout paper."""

from dataclasses import dataclass

import numpy as np

from .groups import ranks_within
from .rule import Observations, Rule, Selection


def residue_size(class_sizes: np.ndarray, residue: float) -> np.ndarray:
    """Rows that each learned class keeps: the share rounded down, but at least one if the share is above 0."""
    sizes = np.asarray(class_sizes)
    # The epsilon keeps 0.29 × 100 from rounding down to 28.
    kept = np.floor(residue * sizes + 1e-9).astype(np.int64)
    return np.maximum(kept, (sizes > 0) & (residue > 0))


@dataclass(frozen=True)
class PaperRule(Rule):
    """Shrink a class to a random residue once its score passes the threshold; stop when all have passed."""

    threshold: float = 0.85
    residue: float = 0.1
    swapout_rounds: int = 1
    warmup_rounds: int = 5

    scores_from_round = True

    @property
    def full_rounds(self) -> int:
        return self.warmup_rounds + 1

    def select(self, seen: Observations) -> Selection:
        if seen.round < self.full_rounds:
            return Selection(np.arange(seen.num_rows))

        passed_in = seen.memory.setdefault("passed_in", np.zeros(len(seen.scores), np.int32))
        passed_in[(passed_in == 0) & (seen.scores > self.threshold) & (seen.class_sizes > 0)] = seen.round
        learned = passed_in > 0
        # One row may never be predicted right, and must not hold up the stop.
        if learned.any() and (learned | (seen.class_sizes <= 1)).all():
            return Selection.stop(np.flatnonzero(learned))

        rows, classes = seen.members
        keep = np.ones(seen.num_rows, bool)
        keep[rows] = False
        keep[rows[~learned[classes]]] = True
        keep[self._residue(seen, passed_in)] = True
        return Selection(np.flatnonzero(keep), learned_classes=np.flatnonzero(learned))

    def _residue(self, seen: Observations, passed_in: np.ndarray) -> np.ndarray:
        """The rows that learned classes keep: a fresh draw for the classes that are due one."""
        age = seen.round - passed_in
        due = (passed_in > 0) & (age % self.swapout_rounds == 0 if self.swapout_rounds else age == 0)

        rows, classes = seen.members
        pairs = seen.rng.permutation(np.flatnonzero(due[classes]))
        pairs = pairs[ranks_within(classes[pairs]) < residue_size(seen.class_sizes, self.residue)[classes[pairs]]]

        held = seen.memory.get("residue", np.empty((2, 0), np.int32))
        drawn = np.stack([rows[pairs], classes[pairs]]).astype(np.int32)
        seen.memory["residue"] = np.concatenate([held[:, ~due[held[1]]], drawn], axis=1)
        return seen.memory["residue"][0]
