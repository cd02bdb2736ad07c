"""Per-class scores through `evaluate`, without the network."""

import inspect
from collections.abc import Mapping
from functools import cache, partial
from typing import Any

import datasets
import evaluate
import numpy as np

from ..selection.scores import class_scores
from ..selection.selector import Scorer
from ..selection.tally import LabelTally, Tally

_COUNTS = ("true_positives", "false_positives", "false_negatives")


class ClassScores(evaluate.Metric):
    """F1, precision or recall of each class. It takes one example, which holds the counts of all classes."""

    def _info(self) -> evaluate.MetricInfo:
        features = datasets.Features({name: datasets.List(datasets.Value("int64")) for name in _COUNTS})
        return evaluate.MetricInfo(description="Per-class scores.", citation="", features=features)

    def _compute(self, metric: str = "f1", **counts: Any) -> dict[str, np.ndarray]:
        return {metric: class_scores(np.column_stack([counts[name][0] for name in _COUNTS]), metric)}


@cache
def _class_scores() -> ClassScores:
    return ClassScores(keep_in_memory=True)


def build_scorer(metric: Any, num_classes: int, many_classes: bool) -> Scorer:
    """Turn `PDDConfig.metric` into a scorer. A user's own is tried at once, so that it fails before training."""
    if metric is None or isinstance(metric, str):
        return partial(_built_in, metric or "f1")
    if many_classes:
        raise ValueError(
            "A metric of your own needs one label and one prediction a row, which this task does not have. "
            "Use metric='f1', 'precision' or 'recall'."
        )
    every_class = np.arange(num_classes)
    _users(metric, LabelTally(*[every_class] * 3), np.ones(num_classes, bool), np.zeros((num_classes, 3)))
    return partial(_users, metric)


def _built_in(metric: str, tally: Tally, mask: np.ndarray, counts: np.ndarray) -> np.ndarray:
    return _class_scores().compute(metric=metric, **dict(zip(_COUNTS, counts.T[:, None].tolist(), strict=True)))[
        metric
    ]


def _users(metric: Any, tally: Tally, mask: np.ndarray, counts: np.ndarray) -> np.ndarray:
    num_classes = len(counts)
    assert isinstance(tally, LabelTally)
    references, predictions = tally.pairs(mask)
    if not len(references):
        return np.zeros(num_classes)
    function = getattr(metric, "compute", metric)
    signature = inspect.signature(getattr(metric, "_compute", function))
    # Without all the labels, an absent class would shift the ones after it.
    offered = {"labels": list(range(num_classes)), "average": None}
    inputs: dict[str, Any] = {"predictions": predictions, "references": references}
    inputs |= {name: value for name, value in offered.items() if name in signature.parameters}
    try:
        signature.bind(**inputs)
    except TypeError as error:
        raise TypeError(f"metric must take the keywords `predictions` and `references`: {error}.") from None

    result = function(**inputs)
    values = list(result.values()) if isinstance(result, Mapping) else [result]
    per_class = [value for value in values if np.shape(value) == (num_classes,)]
    if len(per_class) != 1:
        raise ValueError(
            f"metric must return one array with a score for each of the {num_classes} classes, but returned shapes "
            f"{[np.shape(value) for value in values]}. Have it take `labels`, the list of all class ids, and score "
            "each without averaging."
        )
    return np.nan_to_num(np.asarray(per_class[0], np.float64))
