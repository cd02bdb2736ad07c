"""What kind of model this is: its task, its class names, and what a forward pass costs."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ..tasks import TASK_TYPES, Task

_PLAIN = "PDD needs classes to score; train this model with Trainer."
_LEAST_PARAMETERS = 1_000_000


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


def infer_task(named: str | None, model: nn.Module, logits: Tensor, labels: Tensor) -> Task:
    """The task that `logits` and `labels`, as they were before any mixing, belong to."""
    config = getattr(model, "config", None)
    # transformers' heads settle problem_type in their first forward pass.
    check_model(model)
    fitting = {name: task for name, kind in TASK_TYPES.items() if (task := kind.infer(logits, labels, config))}
    shapes = f"logits of shape {tuple(logits.shape)} and {labels.dtype} labels of shape {tuple(labels.shape)}"
    if not fitting:
        raise ValueError(
            f"No task fits {shapes}. PDD supports single-label, multi-label and token classification and semantic "
            "segmentation (with masks of rows × height × width); for regression and other tasks use Trainer."
        )
    if named is not None and named not in fitting:
        raise ValueError(f"task={named!r} does not fit {shapes}. Use task={next(iter(fitting))!r}.")
    return fitting[named or (next(iter(fitting)) if len(fitting) == 1 else _one_or_many(config, labels))]


def are_class_scores(gradient: Tensor, labels: Tensor) -> bool:
    """Whether an output with this gradient has a column for each class. Embeddings have the same shape."""
    if gradient.ndim != 2 or gradient.shape[1] == 1 or labels.numel() != len(gradient):
        return True
    gradient, labels = gradient.float(), labels.reshape(-1).to(gradient.device)
    telling = (labels >= 0) & gradient.isfinite().all(1) & gradient.any(1)
    gradient, labels = gradient[telling], labels[telling]
    if not len(labels) or (gradient.argmin(1) == labels).float().mean() > 0.9:
        return True
    # A softmax loss whose target is not just the label, as under distillation or mixup.
    return bool(gradient.sum(1).abs().sum() < 0.01 * gradient.abs().sum() and labels.max() >= gradient.shape[1] // 4)


def has_batch_norm(model: nn.Module) -> bool:
    return any(isinstance(module, nn.modules.batchnorm._BatchNorm) for module in model.modules())


def screening_cost(model: nn.Module, sequences: bool) -> float:
    """A forward pass's share of a training step, by rule of thumb: measured time would make runs unrepeatable."""
    if sum(parameter.numel() for parameter in model.parameters()) < _LEAST_PARAMETERS:
        return 1.0  # Fetching a row is most of the work.
    # Sequences are sorted by length, which spares most of the padding.
    return 0.2 if sequences else 1 / 3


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
