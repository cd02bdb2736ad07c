"""Two published rules, written from their papers' descriptions against the public rule interface."""

from dataclasses import dataclass

import numpy as np

from hf_pdd import Observations, Rule, Selection


def _losses(seen: Observations) -> np.ndarray:
    # A row that was never trained on comes first.
    return np.nan_to_num(seen.losses, nan=np.inf)


@dataclass(frozen=True)
class InfoBatch(Rule):
    """Drop rows below the mean loss at random and scale up the survivors; use all rows in the last rounds."""

    drop: float = 0.5
    last_share: float = 0.125

    weighted = True

    def select(self, seen: Observations) -> Selection:
        if seen.round >= seen.rounds * (1 - self.last_share):
            return Selection(np.arange(seen.num_rows))
        easy = _losses(seen) < np.nanmean(seen.losses)
        rows = np.flatnonzero(~easy | (seen.rng.random(seen.num_rows) >= self.drop))
        return Selection(rows, np.where(easy[rows], 1 / (1 - self.drop), 1.0))


@dataclass(frozen=True)
class OrderDP(Rule):
    """Draw a uniform pool and keep its highest last-seen losses, unweighted."""

    pool: float = 0.75
    top: float = 0.85

    def select(self, seen: Observations) -> Selection:
        pool = seen.rng.permutation(seen.num_rows)[: round(self.pool * seen.num_rows)]
        return Selection(pool[np.argsort(-_losses(seen)[pool])[: round(self.top * len(pool))]])
