"""Merged steps: one optimizer step that makes up for several of the full run's."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

MOST_MERGED = 8.0
"""Past this many steps in one, the learning rate would near the edge of stability."""


def steps_in(merged: float) -> float:
    """How many steps the optimizer makes up for. A budget may drop more."""
    return min(merged, MOST_MERGED)


def bare(optimizer: Any) -> Any:
    """The optimizer inside accelerate's wrapper."""
    return getattr(optimizer, "optimizer", optimizer)


def can_merge(optimizer: Any) -> bool:
    """The formulas hold for SGD and the Adam family. DeepSpeed's wrappers step inside `backward`, out of reach."""
    optimizer = bare(optimizer)
    name = type(optimizer).__name__
    adam = (
        "adam" in name.lower()
        and not name.endswith(("ScheduleFree", "Adamax"))
        and len(optimizer.param_groups[0].get("betas", ())) == 2
    )
    return adam or isinstance(optimizer, torch.optim.SGD)


@contextmanager
def merged_step(optimizer: Any, count: float, updates: int, covered: float) -> Iterator[None]:
    """Within the block, a step on the sum of `count` steps' gradients, divided by √`count`, moves as they would have.

    Args:
        optimizer: One that `can_merge`.
        count: The steps that this one stands for.
        updates: Real steps so far, this one included.
        covered: The steps that those stand for.
    """
    groups = optimizer.param_groups
    before = [
        {name: group[name] for name in ("lr", "weight_decay", "betas", "momentum") if name in group}
        for group in groups
    ]
    for group in groups:
        rate = count**0.5
        if "betas" in group:
            first, second = group["betas"]
            group["betas"] = _momentum(first, count), second**count
            # Adam corrects its second moment as if every step so far had had these betas.
            if group.get("correct_bias", True):
                rate *= ((1 - second**covered) / (1 - second ** (count * updates))) ** 0.5
            # Decoupled decay is multiplied by the rate; an L2 term joins the gradient.
            decay = count / rate if group.get("decoupled_weight_decay", True) else count**0.5
        else:
            momentum, group["momentum"] = group["momentum"], _momentum(group["momentum"], count)
            rate, decay = rate * ((1 - group["momentum"]) / (1 - momentum) if momentum < 1 else 1), count**0.5
        group["lr"] = group["lr"] * rate
        if "weight_decay" in group:
            group["weight_decay"] = group["weight_decay"] * decay
    try:
        yield
    finally:
        for group, values in zip(groups, before, strict=True):
            group.update(values)


def _momentum(value: float, count: float) -> float:
    """The same memory, in the full run's steps, but never so short that the noise goes unsmoothed."""
    return max(value**count, min(value, 0.5))
