"""Per-class scores from per-class counts."""

import numpy as np

METRICS = ("f1", "precision", "recall")


def class_scores(counts: np.ndarray, metric: str = "f1") -> np.ndarray:
    """Score each class from its row of `counts`: true positives, false positives, false negatives. 0/0 is 0."""
    hits, false_alarms, misses = np.asarray(counts, np.float64).T
    errors = {"f1": (false_alarms + misses) / 2, "precision": false_alarms, "recall": misses}[metric]
    return np.divide(hits, hits + errors, out=np.zeros_like(hits), where=hits > 0)
