"""Talking between the processes of a distributed run."""

from collections.abc import Callable
from typing import Any

from torch import distributed


def rank_and_count() -> tuple[int, int]:
    if distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    return 0, 1


def gather[T](value: T) -> list[T]:
    """Every process's `value`, on every process."""
    values = [value] * rank_and_count()[1]
    if len(values) > 1:
        distributed.all_gather_object(values, value)
    return values


def on_main[T](function: Callable[[], T]) -> T:
    """Run `function` in the main process, and give every process its result, or its error."""
    rank, count = rank_and_count()
    if count == 1:
        return function()
    outcome: list[Any] = [None]
    try:
        outcome[0] = function() if rank == 0 else None
    except Exception as error:
        outcome[0] = RuntimeError(f"The main process failed to choose the next rows: {error!r}")
        raise
    finally:
        distributed.broadcast_object_list(outcome)
    if isinstance(outcome[0], RuntimeError):
        raise outcome[0]
    return outcome[0]
