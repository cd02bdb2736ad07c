"""Which classes each row holds, and how the model last did on them."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

Arrays = Mapping[str, np.ndarray]


@dataclass
class LabelTally:
    """One class a row: the label and the prediction say it all."""

    labels: np.ndarray
    predictions: np.ndarray

    @classmethod
    def empty(cls, num_rows: int) -> "LabelTally":
        return cls(np.full(num_rows, -1, np.int32), np.full(num_rows, -1, np.int32))

    def update(self, readings: Arrays, latest: np.ndarray) -> None:
        rows, judged = readings["row"][latest], readings["judged"][latest]
        self.labels[rows] = readings["label"][latest]
        self.predictions[rows[judged]] = readings["prediction"][latest[judged]]

    def members(self) -> tuple[np.ndarray, np.ndarray]:
        rows = np.flatnonzero(self.labels >= 0)
        return rows, self.labels[rows]

    def pairs(self, mask: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Labels and predictions of the labelled rows in `mask`."""
        mask = mask & (self.labels >= 0)
        return self.labels[mask], self.predictions[mask]

    def counts(self, mask: np.ndarray, num_classes: int) -> np.ndarray:
        labels, predictions = self.pairs(mask)
        right = labels == predictions
        parts = labels[right], predictions[~right & (predictions >= 0)], labels[~right]
        return np.stack([np.bincount(part, minlength=num_classes) for part in parts], axis=1)


@dataclass
class CellTally:
    """Several classes a row: one cell for each class that a row holds or was taken to hold."""

    cells: np.ndarray
    """Columns: row, class, true positives, false positives, false negatives."""

    labels = None
    predictions = None

    @classmethod
    def empty(cls, num_rows: int) -> "CellTally":
        return cls(np.empty((0, 5), np.int32))

    def update(self, readings: Arrays, latest: np.ndarray) -> None:
        # A reading's cells name it by its position; `latest` is in order of position.
        positions, rows = readings["position"][latest], readings["row"][latest]
        fresh = readings["cells"].compress(np.isin(readings["cells"][:, 0], positions), axis=0)
        fresh[:, 0] = rows[np.searchsorted(positions, fresh[:, 0])]
        cells = np.concatenate([self.cells.compress(~np.isin(self.cells[:, 0], rows), axis=0), fresh])
        # Sorted, so that a rule's draws do not depend on which process saw a row.
        self.cells = cells.take(np.argsort(cells[:, 0], kind="stable"), axis=0)

    def members(self) -> tuple[np.ndarray, np.ndarray]:
        held = self.cells[:, 2] + self.cells[:, 4] > 0
        return self.cells[:, 0][held], self.cells[:, 1][held]

    def counts(self, mask: np.ndarray, num_classes: int) -> np.ndarray:
        cells = self.cells.compress(mask[self.cells[:, 0]], axis=0)
        columns = [np.bincount(cells[:, 1], cells[:, column], num_classes) for column in (2, 3, 4)]
        return np.stack(columns, axis=1).astype(np.int64)


Tally = LabelTally | CellTally
