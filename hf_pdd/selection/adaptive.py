"""The default rule: train on each row about as often as the model doubts it."""

from dataclasses import dataclass

import numpy as np

from .rule import Observations, Rule, Selection


@dataclass(frozen=True)
class AdaptiveRule(Rule):
    threshold: float = 0.7
    residue: float = 0.05
    warmup_rounds: int = 0

    weighted = True

    @property
    def full_rounds(self) -> int:
        return self.warmup_rounds + 1

    def select(self, seen: Observations) -> Selection:
        if seen.round < self.full_rounds:
            return Selection(np.arange(seen.num_rows))
        rows, classes = seen.members
        share = np.clip(seen.doubts.astype(np.float32) / 0.5, self.residue, 1)
        floor = np.clip(1 - seen.scores / self.threshold, 0, 1).astype(np.float32)
        np.maximum.at(share, rows, floor[classes])
        kept = np.flatnonzero(seen.rng.random(seen.num_rows) < share)
        weights = share[kept] ** -0.5
        return Selection(kept, weights / weights.mean(), np.flatnonzero(seen.scores > self.threshold))
