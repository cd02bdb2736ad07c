"""Running the engine's steps through Trainer's own loop.

The wrappers go on instances, where no subclass's override can get round them, and wrap public methods only.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial, update_wrapper
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Trainer

from ..engine.engine import Engine
from ..overrides import overridden


class Steps:
    """An idle step passes through Trainer like any other, with all the work taken out of it."""

    def __init__(self, trainer: Trainer, engine: Engine) -> None:
        self.trainer, self.engine = trainer, engine
        empty = torch.empty((0, 0), dtype=torch.long)
        # Stands for a batch that is not trained on. Trainer counts its tokens, and finds none.
        self.blank = {getattr(trainer.model, "main_input_name", "input_ids"): empty, "attention_mask": empty}
        self.batches = 0
        # An idle step logs those of the real step that stands for it.
        saved = engine.state.progress.client
        self.loss = torch.tensor(saved.get("loss", 0.0), device=trainer.args.device)
        self.grad_norm: Any = saved.get("grad_norm", 0.0)
        self._has_gradients = False
        self._zeroing = ExitStack()

    @contextmanager
    def installed(self, model: nn.Module) -> Iterator[None]:
        trainer = self.trainer
        wrapped = [
            (trainer, ("get_batch_samples", "training_step", "compute_loss", "floating_point_ops")),
            (trainer.accelerator, ("backward", "clip_grad_norm_")),
            (trainer.optimizer, ("step",)),
            (trainer.callback_handler, ("on_pre_optimizer_step", "on_optimizer_step", "on_step_end")),
        ]
        self.model = model
        with ExitStack() as stack, self._zeroing:
            for owner, names in wrapped:
                theirs = {name: getattr(owner, name) for name in names}
                ours = {
                    name: update_wrapper(partial(getattr(self, name), method), method)
                    for name, method in theirs.items()
                }
                stack.enter_context(overridden(owner, **ours))
            yield

    def get_batch_samples(self, theirs: Callable[..., Any], _: Any, num_batches: int, device: Any) -> tuple[list, Any]:
        batches = self.engine.next_step()
        samples, items = theirs(iter(batches), len(batches), device) if batches else ([], None)
        if len(samples) != len(batches):
            raise RuntimeError(
                "get_batch_samples must return every batch that it is given, or PDD loses track of rows."
            )
        self.batches = len(batches)
        if batches:
            self.loss = torch.zeros_like(self.loss)
        # Blanks first: Trainer synchronises gradients on a step's last batch.
        return [self.blank] * (num_batches - len(samples)) + samples, items

    def training_step(
        self, theirs: Callable[..., Tensor], model: nn.Module, inputs: Any, *args: Any, **kwargs: Any
    ) -> Tensor:
        if inputs is self.blank:
            return (
                torch.zeros_like(self.loss)
                if self.batches
                else self.loss / self.trainer.current_gradient_accumulation_steps
            )
        self.trainer.current_gradient_accumulation_steps = self.batches
        with self.engine.watching(model, inputs) as losses:
            losses.append(theirs(model, inputs, *args, **kwargs))
        self.loss, self._has_gradients = self.loss + losses[0].detach().to(self.loss.device), True
        return losses[0]

    def compute_loss(
        self, theirs: Callable[..., Any], model: nn.Module, inputs: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if (probe := self.engine.stepper.probe) is not None:
            probe.follow(inputs)
        return theirs(model, inputs, *args, **kwargs)

    def floating_point_ops(self, theirs: Callable[..., int], inputs: Any) -> int:
        return 0 if inputs is self.blank else theirs(inputs)

    def backward(self, theirs: Callable[..., None], loss: Tensor, **kwargs: Any) -> None:
        theirs(self.engine.stepper.before_backward(loss), **kwargs)

    def clip_grad_norm_(self, theirs: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self.batches:
            self.grad_norm = theirs(*args, **kwargs)
        return self.grad_norm

    def step(self, theirs: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not self.batches:
            # Otherwise an overflow in the last real step would hold the scheduler back in the idle ones too.
            self.trainer.optimizer._is_overflow = False
            return None
        with self.engine.updating(self.trainer.optimizer):
            return theirs(*args, **kwargs)

    def on_pre_optimizer_step(self, theirs: Callable[..., Any], args: Any, state: Any, control: Any) -> Any:
        # Callbacks read gradients here. There are none after a rule's stop, or just after resuming.
        return theirs(args, state, control) if self._has_gradients else control

    def on_optimizer_step(self, theirs: Callable[..., Any], *args: Any) -> Any:
        control = theirs(*args)
        # Zeroing walks every parameter. Put off, it also leaves callbacks a gradient to read in the idle steps.
        self._has_gradients, had = self._has_gradients and self.engine.next_is_idle(), self._has_gradients
        if self._has_gradients or not had:
            self._zeroing.enter_context(overridden(self.model, zero_grad=lambda: None))
        return control

    def on_step_end(self, theirs: Callable[..., Any], args: Any, state: Any, control: Any) -> Any:
        self._zeroing.close()
        run = self.engine.state
        self.engine.end_step()
        # Trainer would count from where a resumed epoch was taken up.
        epoch, step = divmod(run.progress.position, run.round_steps)
        state.epoch = epoch + step * run.layout.accumulation / self.engine.source.epoch_batches
        return theirs(args, state, control)

    def drop_gradients(self) -> None:
        """At the end of an epoch, which a callback may bring about in an idle stretch."""
        if self._has_gradients:
            self.model.zero_grad()
            self._has_gradients = False
