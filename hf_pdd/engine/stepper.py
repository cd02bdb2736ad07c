"""One real step: its batches' weights and statistics, and its merged optimizer update."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import Unsupported
from ..selection.rule import WindowRule
from ..tasks import NoClasses, SingleLabel
from . import merge, messages
from .batches import Window
from .loader import Batch
from .probe import ModelInfo, Probe
from .recorder import Recorder, check_first, new_probe
from .state import RunState


@dataclass
class Observed:
    """What one process has seen of the batches and the loss. It takes effect when a window ends."""

    blind: str | None = None
    formula: list[str] | None = None
    row_bytes: int = 0
    sequences: bool = False

    @classmethod
    def combined(cls, parts: Sequence[Observed]) -> Observed:
        blind = next((part.blind for part in parts if part.blind), None)
        return cls(blind, parts[0].formula, max(part.row_bytes for part in parts), parts[0].sequences)


class Stepper:
    def __init__(self, info: ModelInfo, state: RunState, accelerator: Any) -> None:
        self.info, self.state, self.accelerator = info, state, accelerator
        self.recorder, self.windowed = Recorder(info, self._misfit), isinstance(state.rule, WindowRule)
        self.probe: Probe | None = None
        self.observed = Observed()
        self.unmerged: str | None = None
        """The optimizer's name, if its steps cannot be merged."""
        self._checked = self._unwatched = False
        self._updates: int | None = None
        self._counted = -1

    @property
    def _measures(self) -> bool:
        return self.windowed and not (self.observed.blind or self.state.progress.blind)

    @contextmanager
    def watching(
        self, model: nn.Module, inputs: Any, batch: Batch, window: Window, batches: int
    ) -> Iterator[list[Tensor]]:
        """Around the forward and backward passes of one of a step's `batches`. Append its loss to the yielded list."""
        losses: list[Tensor] = []
        probe = None
        with self._or_unwatched():
            probe = None if self._unwatched else new_probe(self.info, inputs, batch)
        if probe is None:
            yield losses
            return
        rule, first = self.state.rule, not self._checked
        if window.weights is not None:
            probe.weights, probe.fading = torch.from_numpy(window.weights[batch.positions]), rule.fading
        elif rule.weighted and (first or self.info.fused):
            probe.weights = torch.ones(len(batch.positions))  # They change nothing, but show that later ones work.
        probe.merged, probe.wants_gradient = window.merged, first or self._measures
        self.observed.row_bytes = max(self.observed.row_bytes, batch.row_bytes)
        self.probe, probe.batches = probe, batches
        try:
            with probe.attached(model):
                yield losses
        finally:
            self.probe = None
        if first:
            with self._or_unwatched():
                check_first(probe, probe.weights is not None)
            self.observed.sequences = bool(batch.lengths.any())
            if self.windowed and isinstance(self.info.task, NoClasses):
                self.observed.blind = self.observed.blind if self._unwatched else messages.NO_CLASSES
        if not probe.passes or self._unwatched:
            return  # The step may have skipped this batch, as after running out of memory.
        if self._measures and probe.graph is None and probe.norms is not None:
            self.observed.blind = messages.UNSEEN_BACKWARD
        self.recorder.add(probe, batch, losses[0], probe.difficulty() if self.windowed else None)
        if first:
            self._checked = True
            self.recorder.peek(window)  # for its checks, which must come before the first optimizer step

    def _misfit(self, reason: str) -> None:
        if not self.state.config.may_train_all:
            raise ValueError(f"PDD cannot choose rows: {reason}.")
        self.observed.blind = self.observed.blind or reason

    @contextmanager
    def _or_unwatched(self) -> Iterator[None]:
        """What PDD cannot follow is trained as Trainer would train it. If it is the first batch, so is the run."""
        try:
            yield
        except Unsupported as error:
            if not self.state.config.may_train_all:
                raise
            self.observed.blind = str(error).removesuffix(".")
            if not self._checked:
                self.info.task, self._unwatched = NoClasses(0), True

    def before_backward(self, loss: Tensor) -> Tensor:
        """The loss to run the backward pass on."""
        probe = self.probe
        if (
            probe is None
            or not probe.passes
            or loss.grad_fn is None
            or not (self._measures or probe.weights is not None)
        ):
            return loss
        graph = probe.on_loss(loss)
        if self._measures and graph.hidden:
            self.observed.blind = messages.UNSEEN_TERM
        if self._measures and probe.mixes_rows(loss, graph, thorough=not self._checked):
            self.observed.blind = messages.MIXED_ROWS
        for weights in graph.class_weights if self._measures and not self._checked else ():
            # Such a row turns down the rest of its batch. Thinning would put one into far more of the batches.
            if (
                isinstance(self.info.task, SingleLabel)
                and weights.max() > self.state.layout.batch_size * weights[weights > 0].min()
            ):
                self.observed.blind = messages.HEAVY_CLASS
        if graph.reached and not self.info.fused:
            self.observed.formula = (
                sorted(graph.formula + (self.observed.formula or [])) if probe.backwards else graph.formula
            )
        if not probe.backwards:
            # A gradient scaler's factor and the merged step's. The loss is already a mean over the step's batches.
            loss.register_hook(lambda gradient: setattr(probe, "upstream", gradient / probe.batches))
        probe.backwards += 1
        return loss if probe.merged == 1 else loss * merge.steps_in(probe.merged) ** 0.5

    @contextmanager
    def updating(self, optimizer: Any, window: Window) -> Iterator[None]:
        """Around `optimizer.step()`."""
        progress, count = self.state.progress, merge.steps_in(window.merged)
        inner = merge.bare(optimizer)
        if self._updates is None:
            # Read once, since it may lie on the device.
            states: list[dict[str, Any]] = list(getattr(inner, "state", {}).values())
            self._updates = int(states[0].get("step", 0)) if states else 0
        if self._counted != progress.position:  # a step may have several optimizers
            self._counted, self._updates = progress.position, self._updates + 1
            progress.steps_made_up += count - 1
        merging: Any = nullcontext()
        if self.windowed and not merge.can_merge(inner):
            self.unmerged = type(inner).__name__
        elif progress.steps_made_up:
            merging = merge.merged_step(optimizer, count, self._updates, self._updates + progress.steps_made_up)
        scale = self._loss_scale()
        with merging:
            yield
        # A fused optimizer skips an overflowed step by itself. Only the scaler's fall shows it.
        skipped = getattr(self.accelerator, "optimizer_step_was_skipped", False)
        self.recorder.end_step(skipped or (scale is not None and self._loss_scale() < scale), window)

    def _loss_scale(self) -> Any:
        """As a tensor: `get_scale` would wait for the device."""
        scaler = getattr(self.accelerator, "scaler", None)
        return scaler and scaler.scale(torch.ones((), device=self.accelerator.device))
