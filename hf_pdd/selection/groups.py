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
