"""Counting within groups, without a loop over them."""

import numpy as np

_PRIOR_ROWS = 4


def ranks_within(groups: np.ndarray) -> np.ndarray:
    """For each entry, how many earlier entries belong to the same group."""
    sizes = np.bincount(groups)
    # NumPy sorts integers of up to 16 bits in linear time.
    by_group = np.argsort(groups.astype(np.min_scalar_type(len(sizes))), kind="stable")
    ranks = np.empty(len(groups), np.int32)
    ranks[by_group] = np.arange(len(groups)) - np.repeat(np.cumsum(sizes) - sizes, sizes)
    return ranks


def intraclass_correlations(groups: np.ndarray, members: tuple[np.ndarray, np.ndarray]) -> np.ndarray:
    """For each class, how often its rows' neighbours in their `groups` hold it too: 0 if by chance, and 1 if always.

    `members` pairs rows with their classes. Small classes are shrunk towards 0, since chance alone can group them.
    """
    rows, classes = members
    cells = np.unique_all(classes.astype(np.int64) << 32 | groups[rows])
    sizes, neighbours = np.bincount(classes), np.bincount(groups)[groups[rows]] - 1
    chance = (sizes[classes] - 1) / max(len(groups) - 1, 1)
    alike = (cells.counts[cells.inverse_indices] - 1) / np.maximum(neighbours, 1)
    excess = np.where(neighbours > 0, alike - chance, 0) / np.maximum(1 - chance, 1e-9)
    return np.bincount(classes, excess) / (sizes + _PRIOR_ROWS)
