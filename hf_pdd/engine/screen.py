"""Screening: a forward pass that gives rows their difficulty before they are chosen, and leaves no trace."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from accelerate.utils import send_to_device
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge

from ..introspect import padding
from ..introspect import rows as row_facts
from ..introspect.graph import nearest_module
from ..rng import preserved_rng
from ..tasks.base import Stats
from .batches import Window
from .loader import Batch, Fetcher
from .probe import ModelInfo, Probe
from .processes import rank_and_count
from .recorder import Recorder, new_probe

LossFunction = Callable[[nn.Module, Any], Tensor]


@dataclass
class Screener:
    info: ModelInfo
    loss_fn: LossFunction
    fetcher: Fetcher
    batch_size: int
    device: torch.device | None

    def __call__(
        self, items: dict[int, Any], offset: int, heads: list[str], formula: list[str] | None, widths: list[int] | None
    ) -> Stats:
        """Statistics of `items`, which are keyed by row. Every process must call it.

        `heads` names the modules from which gradients are on, and is filled in by the first call. `formula` is that
        of the training loss, where autograd shows it. `widths` is as for `trimmed`.
        """
        with self.without_trace():
            if not items:
                return {}
            lengths = row_facts.lengths(list(items.values()))
            # Text that the collator will tokenise has only its characters to go by.
            size_of = padding.tokens if lengths.any() else row_facts.characters
            order = np.lexsort(([-size_of(item) for item in items.values()], -lengths))
            rows, lengths = np.array(list(items))[order], np.maximum(lengths[order], 1)
            recorder, start = Recorder(self.info), 0
            times = self.info.task.screen_batches if self.info.task else 1
            while start < len(rows):
                # Shorter rows come in larger batches. Finding the heads takes a whole graph, so two rows do for it.
                size = self.batch_size * min(times * lengths[0] // lengths[start], 4 * times) if heads else 2
                part = rows[start : start + size].tolist()
                batch = self.fetcher.collate([row_facts.copied(items[row]) for row in part], part, start)
                probe, loss = self.run(self.trimmed(batch, widths), heads, formula)
                recorder.add(probe, batch, loss, probe.difficulty())
                start += size
        return recorder.flush(Window(0, 0, offset).fill(rows, [len(rows)]))

    def needed_width(self, batch: Batch) -> int | None:
        return padding.needed_width(batch.inputs, len(batch.positions), self.info.keys)

    def trimmed(self, batch: Batch, widths: list[int] | None) -> Batch:
        """`batch` at the least of `widths` that cuts off padding alone, if there is one."""
        needed = self.needed_width(batch) if widths else None
        fitting = [width for width in widths or () if needed and width >= needed]
        return batch._replace(inputs=padding.trimmed(batch.inputs, min(fitting))) if fitting else batch

    @contextmanager
    def without_trace(self) -> Iterator[None]:
        """Around calls of `run`."""
        with preserved_rng(self.device), _evaluating(self.info.model), torch.enable_grad():
            yield

    def run(self, batch: Batch, heads: list[str], formula: list[str] | None) -> tuple[Probe, Tensor]:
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
