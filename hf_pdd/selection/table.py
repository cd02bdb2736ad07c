"""The store of per-sample statistics."""

from dataclasses import dataclass

import numpy as np

from .tally import Arrays

# Bits of `RowTable.flags`. The first two last for a round, and the third for a window.
TRAINED, JUDGED, SCREENED = 1, 2, 4
_MOST_VISITS = 8
SUSPICION_STEP = 1 / 16


@dataclass
class RowTable:
    """Each row's latest values: 15 bytes a row, and 8 more in a `LabelTally`."""

    losses: np.ndarray
    confidences: np.ndarray
    doubts: np.ndarray
    visits: np.ndarray
    """Passes through the model, counted up to `_MOST_VISITS`."""
    flags: np.ndarray
    fingerprints: np.ndarray
    """A hash of the row as it was fetched; 0 where none was taken."""
    lengths: np.ndarray
    """A sequence's length on a log scale; 0 if unknown."""
    suspicions: np.ndarray
    """A running mean of how far the label's logit lies below the top one, in units of `SUSPICION_STEP`. The latest
    loss alone would hide a wrong label once the model has memorised it."""

    @classmethod
    def empty(cls, num_rows: int) -> RowTable:
        losses, confidences = np.full(num_rows, np.nan, np.float32), np.zeros(num_rows, np.float32)
        return cls(
            losses, confidences, np.ones(num_rows, np.float16), *(np.zeros(num_rows, np.uint8) for _ in range(5))
        )

    def update(self, stats: Arrays, chosen: np.ndarray) -> None:
        rows, loss, doubt = (stats[name][chosen] for name in ("row", "loss", "doubt"))
        # A row's first value may come from an untrained model, and a failed step says nothing: neither is averaged.
        alone = (self.visits[rows] < 2) | np.isnan(self.losses[rows]) | np.isnan(loss)
        self.doubts[rows] = np.where(alone, doubt, (self.doubts[rows] + doubt) / 2)
        self.losses[rows], self.confidences[rows] = loss, stats["confidence"][chosen]
        self.visits[rows] = np.minimum(self.visits[rows] + 1, _MOST_VISITS)
        # A row with several labels goes by its worst. Its first pass is left out as soon as it has had another.
        gap = -np.log(1.001 - doubt) if "cells" in stats else loss + np.log(self.confidences[rows] + 1e-9)
        change = np.where(np.isfinite(loss), gap / SUSPICION_STEP - self.suspicions[rows], 0)
        change /= np.maximum(self.visits[rows] - 1, 1)
        self.suspicions[rows] = np.rint(self.suspicions[rows] + change).clip(0, 255)
        if "fingerprint" in stats:
            self.fingerprints[rows], self.lengths[rows] = stats["fingerprint"][chosen], stats["length"][chosen]

    def flagged(self, flag: int, rows: np.ndarray | slice = slice(None)) -> np.ndarray:
        return self.flags[rows] & flag > 0
