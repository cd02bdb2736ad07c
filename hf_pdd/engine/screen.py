"""Screening: a forward pass that gives rows their difficulty before they are chosen, and leaves no trace."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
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

_CHECKED_ROWS = 4
_TOLERANCE = 0.1  # above bf16's rounding, and well within the octave that difficulty is binned by


@dataclass
class Screener:
    info: ModelInfo
    loss_fn: LossFunction
    fetcher: Fetcher
    batch_size: int
    device: torch.device | None

    def __call__(
        self, items: dict[int, Any], offset: int, heads: list[str], formula: list[str] | None
    ) -> tuple[Stats, int]:
        """Statistics of `items`, which are keyed by row, and how many rows the model got. Every process must call it.

        `heads` names the modules from which gradients are on, and is filled in by the first call. `formula` is that
        of the training loss, where autograd shows it.
        """
        with preserved_rng(self.device), _evaluating(self.info.model), torch.enable_grad():
            if not items:
                return {}, 0
            lengths = row_facts.lengths(list(items.values()))
            # Text that the collator will tokenise has only its characters to go by.
            size_of = padding.tokens if lengths.any() else row_facts.characters
            order = np.lexsort(([-size_of(item) for item in items.values()], -lengths))
            rows, lengths = np.array(list(items))[order], np.maximum(lengths[order], 1)
            recorder, start, checked = Recorder(self.info), 0, 0
            times = self.info.task.screen_batches if self.info.task else 1
            trim = None if len(rows) >= 8 * _CHECKED_ROWS else False
            while start < len(rows):
                # Shorter rows come in larger batches. Finding the heads takes a whole graph, so two rows do for it.
                size = self.batch_size * min(times * lengths[0] // lengths[start], 4 * times) if heads else 2
                batch = self._collate(items, rows[start : start + size], start)
                if heads and trim is not False and (inputs := padding.trimmed(batch.inputs)) is not None:
                    if trim is None:
                        shortest = self._collate(items, rows[-_CHECKED_ROWS:], 0)
                        trim, checked = self._ignores_padding(shortest, heads, formula)
                    batch = batch._replace(inputs=inputs) if trim else batch
                probe, loss = self._run(batch, heads, formula)
                recorder.add(probe, batch, loss, probe.difficulty())
                start += size
        return recorder.flush(Window(0, 0, offset).fill(rows, [len(rows)])), len(rows) + checked

    def _collate(self, items: dict[int, Any], rows: np.ndarray, start: int) -> Batch:
        return self.fetcher.collate([row_facts.copied(items[row]) for row in rows.tolist()], rows.tolist(), start)

    def _ignores_padding(self, batch: Batch, heads: list[str], formula: list[str] | None) -> tuple[bool, int]:
        """Whether the rows are as hard without their padding as with it, and how many rows it took to find out."""
        if (inputs := padding.trimmed(batch.inputs)) is None:
            return False, 0
        padded, same = self._run(batch, heads, formula)[0].difficulty(), False
        with suppress(Exception):  # the model or the loss may need the whole width
            unpadded = self._run(batch._replace(inputs=inputs), heads, formula)[0].difficulty()
            same = torch.allclose(unpadded, padded, rtol=_TOLERANCE, atol=1e-6)
        return same, 2 * len(padded)

    def _run(self, batch: Batch, heads: list[str], formula: list[str] | None) -> tuple[Probe, Tensor]:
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
    before = [(module, dict(vars(module)), dict(module._buffers)) for module in model.modules()]
    try:
        for module, _, buffers in before:
            for name, buffer in buffers.items():
                module._buffers[name] = copy = row_facts.copied(buffer)
                # A checkpoint holds only the main process's BatchNorm statistics, so all must screen with those.
                if name.startswith("running_") and buffer is not None and rank_and_count()[1] > 1:
                    torch.distributed.broadcast(copy, 0)
        model.eval()
        yield
    finally:
        for module, attributes, _ in before:
            if module.training != attributes["training"]:
                module.train(attributes["training"])  # not the flag alone: some adapters merge and unmerge here
        for module, attributes, buffers in before:
            for holder, values in ((vars(module), attributes), (module._buffers, buffers)):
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
