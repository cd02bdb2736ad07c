"""Which classes each row holds, and how the model last did on them. An update costs in step with its own rows."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

Arrays = Mapping[str, np.ndarray]
ALL = slice(None)
Rows = np.ndarray | slice
"""Indices, a mask, or `ALL`."""


@dataclass
class LabelTally:
    """One class a row: the label and the prediction say it all."""

    labels: np.ndarray
    predictions: np.ndarray
    rivals: np.ndarray
    """The latest prediction that was not the label, if it was sure or the first. It outlasts
    the model's memorising a wrong label."""

    @classmethod
    def empty(cls, num_rows: int, num_classes: int) -> LabelTally:
        narrow = np.int16 if num_classes < 2**15 else np.int32
        return cls(*(np.full(num_rows, -1, kind) for kind in (np.int32, narrow, narrow)))

    def update(self, stats: Arrays, latest: np.ndarray) -> None:
        rows, judged = stats["row"][latest], stats["judged"][latest]
        self.labels[rows] = stats["label"][latest]
        self.predictions[rows[judged]] = stats["prediction"][latest[judged]]
        wrong = latest[(judged & (self.predictions[rows] != self.labels[rows]))]
        wrong = wrong[(stats["confidence"][wrong] > 0.5) | (self.rivals[stats["row"][wrong]] < 0)]
        self.rivals[stats["row"][wrong]] = stats["prediction"][wrong]

    def members(self, rows: Rows = ALL) -> tuple[np.ndarray, np.ndarray]:
        """Positions in `rows` and the classes that they hold, in pairs."""
        labels = self.labels[rows]
        positions = np.flatnonzero(labels >= 0)
        return positions, labels[positions]

    def predicted(self, rows: Rows) -> tuple[np.ndarray, np.ndarray]:
        """As `members`, for the classes that the model would give."""
        found = np.where(self.rivals[rows] < 0, self.predictions[rows], self.rivals[rows])
        return np.flatnonzero(found >= 0), found[found >= 0]

    def pairs(self, rows: Rows) -> tuple[np.ndarray, np.ndarray]:
        """Labels and predictions of the labelled ones among `rows`."""
        labels = self.labels[rows]
        return labels[labels >= 0], self.predictions[rows][labels >= 0].astype(np.int32)

    def counts(self, rows: Rows, num_classes: int) -> np.ndarray:
        """True positives, false positives and false negatives of each class."""
        labels, predictions = self.pairs(rows)
        right = labels == predictions
        parts = labels[right], predictions[~right & (predictions >= 0)], labels[~right]
        return np.stack([np.bincount(part, minlength=num_classes) for part in parts], axis=1)

    def state_dict(self) -> dict[str, np.ndarray]:
        return dict(vars(self))

    def load_state_dict(self, state: Arrays) -> None:
        vars(self).update(state)


class CellTally:
    """Several classes a row, as a sparse matrix: a cell for each class that a row holds or was taken to hold.

    Outside this class a cell has the columns row, class, true positives, false positives and false negatives.
    """

    labels = None
    predictions = None

    def __init__(self, num_rows: int) -> None:
        self.starts, self.sizes = np.zeros(num_rows, np.uint32), np.zeros(num_rows, np.uint16)
        # New cells are appended, and those that they replace are left behind until the space runs out.
        self.cells, self.used = np.empty((0, 4), np.int32), 0

    @classmethod
    def empty(cls, num_rows: int, num_classes: int) -> CellTally:
        return cls(num_rows)

    def update(self, stats: Arrays, latest: np.ndarray) -> None:
        # New cells name their row by its position; `latest` is in order of position.
        positions, rows = stats["position"][latest], stats["row"][latest]
        cells = stats["cells"].compress(np.isin(stats["cells"][:, 0], positions), axis=0)
        cells[:, 0] = rows[np.searchsorted(positions, cells[:, 0])]
        self.sizes[rows] = 0
        self._append(cells.take(np.argsort(cells[:, 0], kind="stable"), axis=0))

    def members(self, rows: Rows = ALL) -> tuple[np.ndarray, np.ndarray]:
        positions, cells = self._of(rows)
        held = cells[:, 1] + cells[:, 3] > 0
        return positions[held], cells[:, 0][held]

    def predicted(self, rows: Rows) -> tuple[np.ndarray, np.ndarray]:
        positions, cells = self._of(rows)
        found = cells[:, 1] + cells[:, 2] > 0
        return positions[found], cells[:, 0][found]

    def counts(self, rows: Rows, num_classes: int) -> np.ndarray:
        cells = self._of(rows)[1]
        columns = [np.bincount(cells[:, 0], cells[:, column], num_classes) for column in (1, 2, 3)]
        return np.stack(columns, axis=1).astype(np.int64)

    def state_dict(self) -> dict[str, np.ndarray]:
        return {"cells": np.column_stack(self._of(ALL))}

    def load_state_dict(self, state: Arrays) -> None:
        self.sizes[:] = 0
        self._append(state["cells"])

    def _of(self, rows: Rows) -> tuple[np.ndarray, np.ndarray]:
        """The cells of `rows`, and for each the position in `rows` of its row."""
        sizes = self.sizes[rows].astype(np.int64)
        positions = np.repeat(np.arange(len(sizes), dtype=np.int32), sizes)
        offsets = (self.starts[rows] - (np.cumsum(sizes) - sizes))[positions]
        return positions, self.cells.take(offsets + np.arange(len(positions)), axis=0)

    def _append(self, cells: np.ndarray) -> None:
        """`cells` are sorted by row."""
        if self.used + len(cells) > len(self.cells):
            live = self._of(ALL)[1]
            spare = len(cells) + max(len(live), len(self.sizes)) // 2
            self.cells, self.used = np.concatenate([live, np.empty((spare, 4), np.int32)]), len(live)
            self.starts[:] = np.cumsum(self.sizes) - self.sizes
        rows, first, sizes = np.unique(cells[:, 0], return_index=True, return_counts=True)
        self.starts[rows], self.sizes[rows] = self.used + first, sizes
        self.cells[self.used : self.used + len(cells)] = cells[:, 1:]
        self.used += len(cells)


Tally = LabelTally | CellTally
