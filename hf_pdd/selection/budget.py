"""Sharing a budget of datapoints among the rounds."""

import numpy as np

# Later rounds need fewer rows, so the next one gets more than an even share.
_LATER_SHARE = 0.75


def allowance(left: int, rounds_left: float, round_size: int, first: bool, unit: int) -> tuple[int, bool]:
    """The most datapoints for the next round, a multiple of `unit`, and whether that round must be the last.

    A last round stretches over what remains of the schedule, so the schedule always completes.
    """
    share = left / (1 + max(rounds_left - 1, 0) * _LATER_SHARE)
    if first:
        # A rule knows nothing of a row until it has seen it once.
        share = max(share, min(round_size, left / 2))
    rows = max(int(share) // unit * unit, unit)
    last = rounds_left <= 1 or (first and left <= round_size) or left - min(rows, round_size) < unit
    return (left // unit * unit if last else rows), last


def ration(unseen: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """A mask of `count` random entries, taken first from those that are `unseen`."""
    mask = np.zeros(len(unseen), bool)
    mask[np.argsort(rng.random(len(unseen)) - unseen)[:count]] = True
    return mask
