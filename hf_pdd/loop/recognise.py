"""Telling the task from the model and its first batch, and refusing what is not classification."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from .tasks import TASK_TYPES, Task

_PLAIN = "PDD needs classes to score; train this model with Trainer."


def check_model(model: nn.Module) -> None:
    if getattr(getattr(model, "config", None), "problem_type", None) == "regression":
        raise ValueError(f"The model is set up for regression (config.problem_type). {_PLAIN}")
    head = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None  # type: ignore[operator]
    if head is not None:
        raise ValueError(f"{type(model).__name__} is a language model: it predicts words, not labels. {_PLAIN}")


def check_labels(labels: Tensor, batch: Any) -> None:
    """What can be refused before the model sees the labels, and fails less clearly."""
    if labels.is_floating_point() and labels.numel() == len(labels) and (labels != labels.round()).any():
        raise ValueError(f"The labels are real numbers, which means regression. {_PLAIN}")
    tokens = batch.get("input_ids") if isinstance(batch, Mapping) else None
    if isinstance(tokens, Tensor) and tokens.ndim == 2 and tokens.shape == labels.shape and (labels > 1).any():
        for shift in (0, 1):
            targets, words = labels[:, : labels.shape[1] - shift], tokens[:, shift:]
            if ((targets == words) | (targets < 0)).all() and (targets > 1).any():
                raise ValueError(f"The labels are the input tokens, as for a language model. {_PLAIN}")


def recognise(named: str | None, model: nn.Module, logits: Tensor, labels: Tensor) -> Task:
    """The task that `logits` and `labels`, as they were before any mixing, belong to."""
    config = getattr(model, "config", None)
    # transformers' heads settle problem_type in their first forward pass.
    check_model(model)
    fitting = _fitting_tasks(logits, labels)
    shapes = f"logits of shape {tuple(logits.shape)} and {labels.dtype} labels of shape {tuple(labels.shape)}"
    if not fitting:
        raise ValueError(
            f"No task fits {shapes}. PDD supports single-label, multi-label and token classification and semantic "
            "segmentation (with masks of rows × height × width); for regression and other tasks use Trainer."
        )
    if named is not None and named not in fitting:
        raise ValueError(f"task={named!r} does not fit {shapes}. Use task={fitting[0]!r}.")
    name = named or (fitting[0] if len(fitting) == 1 else _one_or_many(config, labels))

    if name == "segmentation":
        ignored = getattr(config, "semantic_loss_ignore_index", getattr(config, "loss_ignore_index", -100))
        return TASK_TYPES[name](max(logits.shape[1], 2), ignored)
    width = logits.shape[-1] if logits.ndim > 1 else 1
    return TASK_TYPES[name](width if name == "multi_label" else max(width, 2))


def _fitting_tasks(logits: Tensor, labels: Tensor) -> list[str]:
    whole, rows = not labels.is_floating_point() or torch.equal(labels, labels.round()), len(logits)
    in_range = bool(((labels <= 1) & ((labels >= 0) | (labels == -100) | (labels == -1))).all())
    if logits.ndim <= 2 and labels.numel() == rows:
        return ["single_label"] if logits.numel() > rows or in_range else []
    if logits.ndim == 2 and labels.shape == logits.shape and in_range:
        return ["multi_label", "single_label"]
    if labels.is_floating_point() and logits.ndim > 2 and logits.shape[1 if logits.ndim == 4 else -1] == 1:
        # One output against floats is regression, unless they are a yes or no. 255 is the usual mark for no label.
        whole = whole and bool(((labels <= 1) | (labels == 255)).all())
    if logits.ndim == 3 and whole and labels.shape == logits.shape[:2]:
        return ["token"]
    if logits.ndim == 4 and whole and labels.ndim >= 3 and labels[0, ..., 0, 0].numel() == 1:
        return ["segmentation"]
    return []


def _one_or_many(config: Any, labels: Tensor) -> str:
    """Labels with a column for each class are either several labels a row, or one label spread out."""
    problem_type = getattr(config, "problem_type", None)
    if problem_type is not None:
        return problem_type.removesuffix("_classification")
    sums_to_one = torch.allclose(labels.float().sum(1), torch.ones((), device=labels.device), atol=1e-2)
    fractional = bool(((labels > 0) & (labels < 1)).any())
    if sums_to_one == fractional:
        return "single_label" if fractional else "multi_label"
    if fractional:
        raise ValueError(
            "The labels are fractions, as for regression, which needs Trainer. If they are soft labels, name the "
            "task: PDDConfig(task='multi_label')."
        )
    raise ValueError(
        "Each row of the first batch has exactly one of its labels set, which fits two tasks. Name yours: "
        "PDDConfig(task='single_label') or PDDConfig(task='multi_label')."
    )


def class_names(model: nn.Module, dataset: Any, label_keys: list[str], num_classes: int) -> list[str]:
    """The model's names for its classes, else the data set's, else their ids."""
    id2label = getattr(getattr(model, "config", None), "id2label", None) or {}
    names = [str(id2label.get(i, f"LABEL_{i}")) for i in range(num_classes)]
    if any(name != f"LABEL_{i}" for i, name in enumerate(names)):
        return names
    features = getattr(dataset, "features", None)
    for key in label_keys if isinstance(features, Mapping) else []:
        feature = features.get(key)  # type: ignore[union-attr]
        names = getattr(getattr(feature, "feature", feature), "names", [])
        if len(names) == num_classes:
            return list(names)
    return [str(i) for i in range(num_classes)]
