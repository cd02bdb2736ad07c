"""A forward pass that gives rows their difficulty, and leaves no trace in the model or the random state."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from accelerate.utils import send_to_device
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge

from ..introspect import rows as row_facts
from ..introspect.graph import nearest_module
from ..rng import preserved_rng
from .loader import Batch
from .probe import ModelInfo, Probe
from .processes import rank_and_count
from .recorder import new_probe

LossFunction = Callable[[nn.Module, Any], Tensor]


@dataclass
class DryRun:
    info: ModelInfo
    loss_fn: LossFunction
    device: torch.device | None

    @contextmanager
    def without_trace(self) -> Iterator[None]:
        """Around its calls."""
        with preserved_rng(self.device), _evaluating(self.info.model), torch.enable_grad():
            yield

    def __call__(self, batch: Batch, heads: list[str], formula: list[str] | None) -> tuple[Probe, Tensor]:
        """One batch's probe, with its gradients, and its loss."""
        model, inputs = self.info.model, send_to_device(batch.inputs, self.device) if self.device else batch.inputs
        probe = new_probe(self.info, inputs, batch)
        if probe.own is not probe.labels:
            raise ValueError("The collator mixes rows, so a row would not be trained on as it was screened.")
        with _gradients_from(model, heads) as called, probe.attached(model):
            loss = self.loss_fn(model, inputs)
        graph = probe.on_loss(loss)
        if graph.hidden or not graph.reached or formula not in (None, graph.formula):
            raise ValueError("In evaluation mode the loss is not the one that is trained on.")
        if not heads:
            heads += sorted({nearest_module(called, edge) or "" for edge in graph.reached})
        gradients = torch.autograd.grad(loss, [GradientEdge(*edge) for edge in graph.reached])
        for edge, gradient in zip(graph.reached, gradients, strict=True):
            probe.add_gradient(edge, gradient)
        return probe, loss


@contextmanager
def _evaluating(model: nn.Module) -> Iterator[None]:
    """Evaluation mode, on copies of the buffers. Afterwards each module has its own mode and attributes again."""
    before: list[Any] = [
        (module, dict(vars(module)), dict(module._buffers), dict(module._modules)) for module in model.modules()
    ]
    try:
        for module, _, buffers, _ in before:
            for name, buffer in buffers.items():
                module._buffers[name] = copy = row_facts.copied(buffer)
                # A checkpoint holds only the main process's BatchNorm statistics, so all must screen with those.
                if name.startswith("running_") and buffer is not None and rank_and_count()[1] > 1:
                    torch.distributed.broadcast(copy, 0)
        model.eval()
        yield
    finally:
        for module, attributes, *_ in before:
            if module.training != attributes["training"]:
                module.train(attributes["training"])  # not the flag alone: some adapters merge and unmerge here
        for module, attributes, buffers, children in before:
            for holder, values in (
                (vars(module), attributes),
                (module._buffers, buffers),
                (module._modules, children),
            ):
                holder.clear()
                holder.update(values)


@contextmanager
def _gradients_from(model: nn.Module, heads: list[str]) -> Iterator[dict[str, nn.Module]]:
    """Turn gradients off from the model's entry to its first head, so that the body keeps no activations.

    While the heads are unknown, collect the modules that are called. A fused loss uses a head without calling it.
    """
    outside: list[bool] = []
    called: dict[str, nn.Module] = {}

    def note(name: str, module: nn.Module, *_: Any) -> None:
        called[name] = module

    def enter(*_: Any) -> None:
        outside.append(torch.is_grad_enabled())
        torch.set_grad_enabled(not heads and outside[-1])

    def restore(*_: Any) -> None:
        if outside:
            torch.set_grad_enabled(outside[-1])

    def leave(*_: Any) -> None:
        torch.set_grad_enabled(outside.pop())

    with ExitStack() as hooks:
        hooks.enter_context(model.register_forward_pre_hook(enter))
        for name in heads:
            hooks.enter_context(model.get_submodule(name).register_forward_pre_hook(restore))
        for name, module in () if heads else model.named_modules():
            if not isinstance(module, torch.jit.ScriptModule):  # it takes no hooks
                hooks.enter_context(module.register_forward_pre_hook(partial(note, name)))
        hooks.enter_context(model.register_forward_hook(leave, always_call=True))
        yield called
