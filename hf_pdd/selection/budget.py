"""Sharing a budget among the rounds."""

import numpy as np

# Later rounds need fewer rows, so the next one gets more than an even share.
_LATER_SHARE = 0.75


def allowance(left: float, rounds_left: float, round_size: int, first: bool) -> float:
    """What the next round may spend, of the `left` that remains for it and the later ones."""
    share = left / (1 + max(rounds_left - 1, 0) * _LATER_SHARE)
    # A rule knows nothing of a row until it has seen it once.
    return max(share, min(round_size, left / 2)) if first else share


def affordable(due: float, left: float, step_rows: int, unit: int, first: bool) -> int:
    """Rows to train on now: `due` rounded to whole steps, within `left`, and a multiple of `unit`.

    The run's `first` window gets a step if any is to be had, and its last one (`due >= left`) gets what remains.
    """
    rows = left if due >= left else min(max(round(due / step_rows), first) * step_rows, left)
    return max(int(rows + 1e-6), 0) // unit * unit


def ration(unseen: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """A mask of `count` random entries, taken first from those that are `unseen`."""
    mask = np.zeros(len(unseen), bool)
    mask[np.argsort(rng.random(len(unseen)) - unseen)[:count]] = True
    return mask
