"""What kind of model this is: its task, its class names, and what a forward pass costs."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import Unsupported
from ..tasks import TASK_TYPES, Example, Task

_LEAST_PARAMETERS = 1_000_000
_LIBRARIES = ("torch", "transformers", "peft", "bitsandbytes")


def infer_task(seen: Example) -> Task:
    named = seen.named
    tasks = filter(None, (kind.infer(seen) for kind in TASK_TYPES.values()))
    fitting = {task.name: task for task in tasks if len(seen.logits) == task.copies * seen.rows}
    labels = "no labels" if seen.labels is None else f"{seen.labels.dtype} labels of shape {tuple(seen.labels.shape)}"
    shapes = f"an output of shape {tuple(seen.logits.shape)} and {labels}"
    if not fitting:
        fix = " If the batch has labels, name their column in label_names." * (seen.labels is None)
        raise Unsupported(f"No task that PDD knows fits {shapes}.{fix}")
    if named is not None and named not in fitting:
        raise ValueError(f"task={named!r} does not fit {shapes}. Use task={next(iter(fitting))!r}.")
    if named is None and list(fitting) == ["multi_label", "single_label"] and seen.labels is not None:
        named = _one_or_many(seen.config, seen.labels)
    return fitting[named or next(iter(fitting))]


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


def has_embeddings(model: nn.Module) -> bool:
    return any(isinstance(module, nn.Embedding) for module in model.modules())


def takes_any_shape(model: nn.Module, accelerator: Any) -> bool:
    """False where a new shape is slow or may fail: under a compiler, in fp8, on a TPU, or in a user's own module."""
    if accelerator and (accelerator.state.dynamo_plugin.backend != "NO" or accelerator.mixed_precision == "fp8"):
        return False
    return all(parameter.device.type in ("cpu", "cuda") for parameter in model.parameters()) and all(
        type(module).__module__.partition(".")[0] in _LIBRARIES
        and not module._compiled_call_impl
        and not hasattr(getattr(module, "forward", None), "_torchdynamo_orig_callable")
        for module in model.modules()
    )


def reason_not_to_screen(model: nn.Module) -> str | None:
    if sum(parameter.numel() for parameter in model.parameters()) < _LEAST_PARAMETERS:
        return "a forward pass saves too little on a model with under a million parameters"
    if has_batch_norm(model):
        return "with BatchNorm, thinning the first epoch costs accuracy and saves little"
    return None


def screening_cost(model: nn.Module, padded: bool) -> float:
    """A forward pass's share of a training step, by rule of thumb: measured time would make runs unrepeatable."""
    if reason_not_to_screen(model):
        return 1.0
    # A screen sorts sequences by length, which spares most of the padding that random batches have.
    return 0.2 if padded else 1 / 3


def _one_or_many(config: Any, labels: Tensor) -> str:
    """Labels with a column for each class are either several labels a row, or one label spread out."""
    problem_type = getattr(config, "problem_type", None)
    if problem_type is not None:
        return problem_type.removesuffix("_classification")
    sums_to_one = torch.allclose(labels.float().sum(1), torch.ones((), device=labels.device), atol=1e-2)
    fractional = bool(((labels > 0) & (labels < 1)).any())
    if fractional or not sums_to_one:
        return "single_label" if sums_to_one else "multi_label"
    raise Unsupported(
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
