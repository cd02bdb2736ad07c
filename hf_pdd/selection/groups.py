"""Counting within groups, without a loop over them."""

import numpy as np


def ranks_within(groups: np.ndarray) -> np.ndarray:
    """For each entry, how many earlier entries belong to the same group."""
    sizes = np.bincount(groups)
    # NumPy sorts integers of up to 16 bits in linear time.
    by_group = np.argsort(groups.astype(np.min_scalar_type(len(sizes))), kind="stable")
    ranks = np.empty(len(groups), np.int32)
    ranks[by_group] = np.arange(len(groups)) - np.repeat(np.cumsum(sizes) - sizes, sizes)
    return ranks


def intraclass_correlation(groups: np.ndarray, classes: np.ndarray) -> float:
    """How often two entries of one group share a class: 0 if as often as any two entries do, and 1 if always."""

    def pairs(keys: np.ndarray) -> int:
        counts = np.unique_counts(keys).counts
        return int(counts @ (counts - 1))

    anywhere, alike, together = len(classes) * (len(classes) - 1), pairs(classes), pairs(groups)
    if not together or alike == anywhere:
        return 0.0
    both, chance = pairs(classes.astype(np.int64) << 32 | groups), alike / anywhere
    return (both / together - chance) / (1 - chance)
