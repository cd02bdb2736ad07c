"""For each kind of label: the targets, a model's answers, and how good they are."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ..selection.scores import class_scores
from ..vision.batches import IGNORED


@dataclass(frozen=True)
class Scoring:
    """One class a row. `answers` are what `reduce` keeps of the logits."""

    names: list[str]

    @property
    def metric_names(self) -> list[str]:
        return ["accuracy", "macro_f1", *(["top5_accuracy"] if len(self.names) > 5 else [])]

    def reduce(self, logits: Tensor) -> Any:
        top = logits.float().softmax(-1).topk(min(5, logits.shape[-1]))
        return top.indices, top.values[..., 0]

    def describe(self, answers: Any, labels: np.ndarray | None = None) -> tuple[list[str], list[float]]:
        """Each row's predicted label as text, and the model's probability for it."""
        return self.text(answers[0][:, 0]), answers[1].tolist()

    def text(self, labels: np.ndarray) -> list[str]:
        return [self.names[label] if label >= 0 else "" for label in labels]

    def pairs(self, answers: Any, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each labelled element's class, and its prediction."""
        return labels[labels != IGNORED], answers[0][..., 0][labels != IGNORED]

    def counts(self, answers: Any, labels: np.ndarray) -> np.ndarray:
        """True positives, false positives and false negatives of each class."""
        labels, predictions = self.pairs(answers, labels)
        parts = labels[labels == predictions], predictions[labels != predictions], labels[labels != predictions]
        return np.stack([np.bincount(part, minlength=len(self.names)) for part in parts], axis=1)

    def confusions(self, answers: Any, labels: np.ndarray) -> Counter[tuple[int, int]]:
        return Counter(zip(*(part.tolist() for part in self.pairs(answers, labels)), strict=True))

    def metrics(self, answers: Any, labels: np.ndarray) -> dict[str, float]:
        counts = self.counts(answers, labels)
        values = {"macro_f1": class_scores(counts)[counts.any(1)].mean(), **self._overall(answers, labels, counts)}
        return {name: float(values[name]) for name in self.metric_names}

    def balanced_weights(self, sizes: np.ndarray, rows: int) -> np.ndarray:
        """Each class counts the same in all, and a label counts 1 on average."""
        return sizes.sum() / np.count_nonzero(sizes) / np.maximum(sizes, 1)

    def weighted_loss(self, logits: Tensor, labels: Tensor, weights: Tensor, smoothing: float) -> Tensor:
        # Not divided by the batch's own weights, which would undo them in a batch without the rare class.
        losses = functional.cross_entropy(
            logits.flatten(0, -2), labels.flatten(), weights, reduction="sum", label_smoothing=smoothing
        )
        return losses / (labels != IGNORED).sum().clamp(min=1)

    def _overall(self, answers: Any, labels: np.ndarray, counts: np.ndarray) -> dict[str, Any]:
        hits = (answers[0] == labels[..., None])[labels != IGNORED]
        return {"accuracy": hits[:, 0].mean(), "top5_accuracy": hits.any(1).mean()}


class MultiLabelScoring(Scoring):
    """Accuracy is the share of rows whose labels are all right, and `f1` is over all labels together."""

    @property
    def metric_names(self) -> list[str]:
        return ["accuracy", "macro_f1", "f1"]

    def reduce(self, logits: Tensor) -> Any:
        return logits.float().sigmoid()

    def describe(self, answers: Any, labels: np.ndarray | None = None) -> tuple[list[str], list[float]]:
        return self.text(answers), np.maximum(answers, 1 - answers).min(1).tolist()

    def text(self, labels: np.ndarray) -> list[str]:
        return ["; ".join(self.names[c] for c in np.flatnonzero(row > 0.5)) for row in labels]

    def counts(self, answers: Any, labels: np.ndarray) -> np.ndarray:
        held, found = labels > 0.5, answers > 0.5
        return np.stack([(held & found).sum(0), (~held & found).sum(0), (held & ~found).sum(0)], axis=1)

    def confusions(self, answers: Any, labels: np.ndarray) -> Counter[tuple[int, int]]:
        """A label that was missed, with each that the same row was wrongly given."""
        held, found = labels > 0.5, answers > 0.5
        matrix = (held & ~found).T.astype(np.float32) @ (found & ~held) + np.diag((held & found).sum(0))
        return Counter({(a, b): int(matrix[a, b]) for a, b in np.argwhere(matrix).tolist()})

    def balanced_weights(self, sizes: np.ndarray, rows: int) -> np.ndarray:
        return (rows - sizes).clip(min=1) / np.maximum(sizes, 1)

    def weighted_loss(self, logits: Tensor, labels: Tensor, weights: Tensor, smoothing: float) -> Tensor:
        return functional.binary_cross_entropy_with_logits(logits, labels, pos_weight=weights)

    def _overall(self, answers: Any, labels: np.ndarray, counts: np.ndarray) -> dict[str, Any]:
        exact = ((labels > 0.5) == (answers > 0.5)).all(1)
        return {"accuracy": exact.mean(), "f1": class_scores(counts.sum(0, keepdims=True))[0]}


class TokenScoring(Scoring):
    """Scored on each word's first piece. `f1` is over whole entities: the span and the type must both be right."""

    @property
    def metric_names(self) -> list[str]:
        return ["accuracy", "macro_f1", "f1"]

    def describe(self, answers: Any, labels: np.ndarray | None = None) -> tuple[list[str], list[float]]:
        assert labels is not None
        words = labels != IGNORED
        return self.text(np.where(words, answers[0][..., 0], IGNORED)), np.where(words, answers[1], 1).min(1).tolist()

    def text(self, labels: np.ndarray) -> list[str]:
        return [" ".join(self.names[tag] for tag in row[row != IGNORED]) for row in labels]

    def entities(self, tags: np.ndarray, words: np.ndarray) -> set[tuple[int, int, int, str]]:
        """Row, start, end and type. A tag without B- or I- is an entity of one word."""
        found: list[list] = []
        for row, (ids, scored) in enumerate(zip(tags, words, strict=True)):
            for place, name in enumerate(self.names[tag] for tag in ids[scored]):
                mark, kind = (name[0], name[2:]) if name[1:2] == "-" else ("B", name)
                if mark in "IEL" and found and (found[-1][0], *found[-1][2:]) == (row, place, kind):
                    found[-1][2] += 1
                elif name != "O":
                    found.append([row, place, place + 1, kind])
        return set(map(tuple, found))

    def _overall(self, answers: Any, labels: np.ndarray, counts: np.ndarray) -> dict[str, Any]:
        truth, guesses = (self.entities(tags, labels != IGNORED) for tags in (labels, answers[0][..., 0]))
        f1 = 2 * len(truth & guesses) / max(len(truth) + len(guesses), 1)
        return {"accuracy": counts[:, 0].sum() / counts[:, ::2].sum(), "f1": f1}


SCORINGS = {"single_label": Scoring, "multi_label": MultiLabelScoring, "token": TokenScoring}


def to_numpy(answers: Any) -> Any:
    return answers.cpu().numpy() if isinstance(answers, torch.Tensor) else tuple(map(to_numpy, answers))
