"""Estimating, from one run's scores, what the paper's rule would have spent."""

from dataclasses import dataclass

import numpy as np

from ..selection.history import History
from ..selection.paper import PaperRule, residue_size


@dataclass(frozen=True)
class Estimate:
    datapoints: int
    rounds: int
    classes_passed: int
    stopped: bool
    """Whether the rule would have ended the run."""


def replay(history: History, rule: PaperRule) -> Estimate:
    """Apply `rule` to the stored scores, as if thinning one class did not change how the others are learned."""
    sizes = np.array(history.class_sizes)
    thinned_sizes = residue_size(sizes, rule.residue)
    passed = np.zeros(len(sizes), bool)
    spent, stopped, rounds = history.earlier_datapoints, False, 0
    while rounds < len(history) and not stopped:
        # As a share, since a row may belong to several classes.
        share = np.where(passed, thinned_sizes, sizes).sum() / max(sizes.sum(), 1)
        spent += min(round(share * history.round_datapoints), history.full_datapoints - spent)
        record = history[rounds]
        rounds += 1
        if record.round >= rule.full_rounds:
            passed |= (np.array(record.scores) > rule.threshold) & (sizes > 0)
            stopped = bool(passed.any() and (passed | (sizes <= 1)).all())
    return Estimate(spent, rounds, int(passed.sum()), stopped)
