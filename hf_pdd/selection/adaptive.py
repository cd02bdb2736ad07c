"""The default rule: a class's score sets how much of it stays, and doubt picks the rows. See docs/rules.md."""

from dataclasses import dataclass

import numpy as np

from .groups import ranks_within
from .rule import Observations, Rule, Selection

# However well a class does, it gets this many more passes over the run, and this many rows in each round.
_LEAST_PASSES = 1.4
_LEAST_ROWS = 16
_BOUNDARY_DOUBT = 0.5
_DOUBT_BANDS = 0.15, 0.45
_STEEPEST = 3.0
_HALVINGS = 10
_LEAST_WEIGHTED_SHARE = 0.01  # bounds the weights when residue is 0


@dataclass(frozen=True)
class AdaptiveRule(Rule):
    """Thin each class as its errors fall, and train on each row about as often as the model doubts it."""

    threshold: float = 0.67
    residue: float = 0.03
    warmup_rounds: int = 0

    weighted = fading = ordered = True

    @property
    def full_rounds(self) -> int:
        return self.warmup_rounds + 1

    def select(self, seen: Observations) -> Selection:
        class_shares = self._class_shares(seen)
        if seen.round < self.full_rounds:
            return Selection(_spread(seen, np.arange(seen.num_rows)))
        shares = turns = self._row_shares(seen, class_shares)
        if seen.allowance is not None and shares.mean() > seen.allowance:
            # All rows with a reading wait longer alike. Giving up the easy ones first leaves too hard a mix.
            turns = np.where(np.isnan(seen.losses), shares, shares * (seen.allowance / shares.mean()))

        # Rows save up their shares and go in at each whole one: no row waits long by bad luck.
        credit = seen.memory["credit"] if "credit" in seen.memory else seen.rng.random(seen.num_rows, np.float32)
        credit = credit + turns
        due = credit >= 1
        due[credit.argmax()] = True  # an empty round would end the run
        seen.memory["credit"] = np.maximum(credit - due, 0).astype(np.float16)

        rows = _spread(seen, np.flatnonzero(due))
        # A row stands for those left out, for as long as it is as easy as they are.
        weights = 1 / np.maximum(shares[rows], _LEAST_WEIGHTED_SHARE)
        return Selection(rows, weights, np.flatnonzero(seen.scores > self.threshold))

    def _class_shares(self, seen: Observations) -> np.ndarray:
        """The share of each class to keep: all of it up to the threshold, then in step with its odds of an error."""
        errors = np.clip(1 - seen.scores, 0, 1)
        # Scores lag behind a model that is learning fast, so carry on half of the last round's improvement.
        now = np.array(errors[seen.class_sizes > 0].sum())
        before, seen.memory["errors"] = seen.memory.get("errors", now), now
        expected = errors * np.sqrt(now / before) if now < before else errors

        odds = expected * self.threshold / np.maximum((1 - expected) * (1 - self.threshold), 1e-9)
        # A rare class gets as many rows as an average one: a good score on so few says little about unseen ones.
        sizes = np.maximum(seen.class_sizes, 1)
        average = seen.class_sizes.sum() / max(np.count_nonzero(seen.class_sizes), 1)
        least = np.maximum(np.maximum(sizes, average) * _LEAST_PASSES / seen.rounds, _LEAST_ROWS) / sizes
        return np.where(expected >= 1 - self.threshold, 1, np.minimum(least + odds, 1))

    def _row_shares(self, seen: Observations, class_shares: np.ndarray) -> np.ndarray:
        """Each row's doubt, raised to the power that gives its class the right share in all."""
        rows, classes = seen.members
        log_doubts = np.log(np.clip(seen.doubts / _BOUNDARY_DOUBT, 1e-4, 1))

        def shares(log_doubts: np.ndarray, powers: np.ndarray) -> np.ndarray:
            return np.maximum(np.exp(log_doubts * powers), self.residue)

        wanted, of_members = class_shares * seen.class_sizes, log_doubts[rows]
        powers = np.zeros(len(wanted), np.float32)
        for halving in range(1, _HALVINGS + 1):
            steeper = powers + _STEEPEST / 2**halving
            kept = np.bincount(classes, shares(of_members, steeper[classes]), len(wanted))
            powers = np.where(kept > wanted, steeper, powers)

        # A row with several classes follows the neediest; one with none goes by its doubt as it is.
        by_row = np.ones(seen.num_rows, np.float32)
        by_row[rows] = _STEEPEST
        np.minimum.at(by_row, rows, powers[classes])
        return shares(log_doubts, by_row)


def _spread(seen: Observations, rows: np.ndarray) -> np.ndarray:
    """Shuffle `rows` so that each class's easy, middling and hard ones are spread evenly from start to end."""
    classes = np.zeros(seen.num_rows, np.int32)
    np.maximum.at(classes, *seen.members)
    rows = seen.rng.permutation(rows)
    groups = classes[rows] * (len(_DOUBT_BANDS) + 1) + np.digitize(seen.doubts[rows], _DOUBT_BANDS)
    places = (ranks_within(groups) + seen.rng.random(len(rows))) / np.bincount(groups)[groups]
    return rows[np.argsort(places)]
