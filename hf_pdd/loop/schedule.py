"""Keeping a learning-rate scheduler, built for a full run, level with progress through that run."""

import copy
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch.optim.lr_scheduler import ReduceLROnPlateau
from transformers.optimization import GreedyLR


def follows_steps(scheduler: Any) -> bool:
    return not isinstance(scheduler, ReduceLROnPlateau | GreedyLR)


def fast_forward(scheduler: Any, steps: int) -> None:
    """Take the steps that dropped rows would have taken. Stepping is the one thing that every scheduler can do."""
    if steps > 0 and follows_steps(scheduler):
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Detected call of `lr_scheduler.step")
            for _ in range(steps):
                scheduler.step()


@contextmanager
def replayed_to(position: int, scheduler: Any, optimizer: Any) -> Iterator[None]:
    """Around loading a checkpoint whose steps were of another size: replay the new schedule instead of the saved."""
    fresh, rates = copy.deepcopy(scheduler.state_dict()), [group["lr"] for group in optimizer.param_groups]
    yield
    if follows_steps(scheduler):
        scheduler.load_state_dict(fresh)
        for group, rate in zip(optimizer.param_groups, rates, strict=True):
            group["lr"] = rate
        fast_forward(scheduler, position)
