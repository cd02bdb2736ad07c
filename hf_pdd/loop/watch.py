"""Putting the observer around a trainer's steps, on the instance, where no subclass's override can get round it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn
from transformers import Trainer

from ..overrides import overridden
from .run import Run


@contextmanager
def watching(trainer: Trainer, run: Run) -> Iterator[None]:
    def training_step(
        theirs: Callable[..., Tensor], model: nn.Module, inputs: Any, *args: Any, **kwargs: Any
    ) -> Tensor:
        assert run.round is not None
        train = partial(theirs, model, inputs, *args, **kwargs)
        loss = run.observer.watch(train, model, inputs, run.feed.served.popleft(), run.round)
        run.round.done += 1
        run.begin_selecting()
        return loss

    def compute_loss(theirs: Callable[..., Any], model: nn.Module, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        run.observer.follow(inputs)
        return theirs(model, inputs, *args, **kwargs)

    with overridden(
        trainer,
        training_step=partial(training_step, trainer.training_step),
        compute_loss=partial(compute_loss, trainer.compute_loss),
    ):
        yield
