"""Scoring a trained model's logits. `score` is each workload's headline measure, in percent."""

import numpy as np
import torch
from sklearn import metrics
from torch.nn import functional

from hf_pdd.runner.scoring import TokenScoring


def single_label(logits: np.ndarray, labels: np.ndarray) -> dict[str, float]:
    """The test splits are balanced, so there accuracy and balanced accuracy are the same."""
    guesses = logits.argmax(1)
    recalls = metrics.recall_score(labels, guesses, average=None, labels=np.unique(labels))
    return {
        "score": 100 * metrics.accuracy_score(labels, guesses),
        "worst_recall": 100 * recalls.min(),
        "log_loss": functional.cross_entropy(torch.tensor(logits), torch.tensor(labels)).item(),
    }


def correlation(outputs: np.ndarray, labels: np.ndarray) -> dict[str, float]:
    return {"score": 100 * np.corrcoef(outputs.ravel(), labels)[0, 1]}


def first_pieces(words: list[int | None], tags: list[int]) -> list[int]:
    """Labels for tokens that belong to these `words`. A word's first piece carries its tag."""
    return [-100 if word is None or word == words[at - 1] else tags[word] for at, word in enumerate(words)]


def multi_label(logits: np.ndarray, labels: np.ndarray) -> dict[str, float]:
    return {"score": 100 * metrics.f1_score(labels, logits > 0, average="micro")}


def entities(names: list[str], logits: np.ndarray, labels: np.ndarray) -> dict[str, float]:
    """F1 over whole entities: the span and the type must both be right."""
    truth, guesses = (TokenScoring(names).entities(tags, labels != -100) for tags in (labels, logits.argmax(2)))
    right = 100 * len(truth & guesses)
    return {"score": 2 * right / (len(truth) + len(guesses)), "recall": right / len(truth)}


def segmentation(logits: np.ndarray, labels: np.ndarray) -> dict[str, float]:
    guesses = functional.interpolate(torch.tensor(logits), size=labels.shape[1:], mode="bilinear").argmax(1)
    return {"score": 100 * metrics.jaccard_score(labels.ravel(), guesses.ravel(), average="macro")}
