"""Three published rules, written to behave as their authors' code does."""

from dataclasses import dataclass

import numpy as np

from hf_pdd import Observations, Rule, Selection
from hf_pdd.selection.rule import Candidates, WindowRule


@dataclass(frozen=True)
class InfoBatch(Rule):
    """Drop a share of the rows below the mean loss and scale up the rest of them; use all rows in the last rounds."""

    drop: float = 0.5
    last_share: float = 0.125

    weighted = True

    def select(self, seen: Observations) -> Selection:
        if seen.round + 1 > seen.rounds * (1 - self.last_share):
            return Selection(np.arange(seen.num_rows))
        easy = seen.losses < np.nanmean(seen.losses)
        dropped = seen.rng.permutation(np.flatnonzero(easy))[: round(self.drop * easy.sum())]
        rows = np.delete(np.arange(seen.num_rows), dropped)
        return Selection(rows, np.where(easy[rows], 1 / (1 - self.drop), 1.0))


@dataclass(frozen=True)
class OrderDP(Rule):
    """From the first round on, draw a uniform pool and keep its highest last-seen losses, unweighted."""

    pool: float = 0.75
    top: float = 0.85

    def select(self, seen: Observations) -> Selection:
        return self.choose(seen.losses, seen.rng)

    def choose(self, losses: np.ndarray, rng: np.random.Generator) -> Selection:
        """A row that was never trained on has a NaN loss, and scores 3."""
        pool = rng.permutation(len(losses))[: round(self.pool * len(losses))]
        ranked = np.argsort(-np.nan_to_num(losses[pool], nan=3), kind="stable")
        return Selection(pool[ranked[: round(self.top * len(pool))]])


@dataclass(frozen=True)
class SelectiveBackprop(WindowRule):
    """Screen every row, with PDD's own fast screen, and train on it with its percentile to the power `beta`.

    Rows are ranked within their window, by their gradient's norm, which rises with their loss.
    """

    beta: float = 1.0

    def select(self, seen: Observations) -> Selection:
        return Selection(np.arange(seen.num_rows))

    def update(self, memory, num_rows, rows, difficulty, fresh) -> None:
        memory.setdefault("difficulty", np.full(num_rows, np.nan, np.float32))[rows] = difficulty

    def worth_screening(self, window: Candidates, cost: float) -> np.ndarray:
        return np.ones(len(window.rows), bool)

    def keep_probabilities(self, window: Candidates) -> np.ndarray:
        ranks = window.memory["difficulty"][window.rows].argsort().argsort()
        return ((ranks + 1) / len(ranks)) ** self.beta

    def sample(self, window: Candidates, keep: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray, float]:
        return window.rng.permutation(np.argsort(window.rng.random(len(keep)) / keep)[:count]), np.ones(count), 1.0


PEERS = {"infobatch": InfoBatch, "orderdp": OrderDP, "selective": SelectiveBackprop}
