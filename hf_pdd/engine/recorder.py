"""Collecting per-sample statistics from the batches that go through the model, without waiting for the device."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..errors import Unsupported
from ..introspect.labels import find_labels
from ..introspect.model import are_class_scores
from ..introspect.outputs import reordered
from ..tasks import Classless, NoClasses, SingleLabel
from ..tasks.base import Stats
from .batches import Window
from .loader import Batch
from .probe import ModelInfo, Probe

UNWEIGHTED = "PDDConfig.paper(), which needs no weights"

# Values wait on the device until there are this many, or this many batches: fetching them makes the host wait.
_MOST_VALUES = 2**24
_MOST_BATCHES = 1024
# Small logits are measured many batches at a time, since a tensor operation costs more than its few values do.
_MOST_UNMEASURED = 2**18


def concatenated(parts: list[Stats]) -> Stats:
    parts = [part for part in parts if part]
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]} if parts else {}


def new_probe(info: ModelInfo, inputs: Any, batch: Batch) -> Probe:
    labels, rows = find_labels(inputs, info.keys), len(batch.positions)
    labels = labels if isinstance(labels, Tensor) and labels.ndim else None
    if labels is not None and len(labels) != rows:
        raise Unsupported(
            f"The collator turned {rows} rows into {len(labels)}, as when it packs sequences, so PDD "
            "cannot tell which prediction is whose."
        )
    if batch.lost:
        raise Unsupported(
            "The collator reorders or removes rows in a way that cannot be repeated, or also rewrites their labels, "
            "so PDD cannot tell which prediction is whose. Shuffle in the sampler, and encode labels in the data set."
        )
    mixed = labels is not None and batch.classes is not None and labels.numel() > rows
    return Probe(info, inputs, rows, labels, torch.tensor(batch.classes) if mixed else labels)


def check_first(probe: Probe, weighted: bool) -> None:
    """Refuse what PDD cannot follow, before the first optimizer step. Settle whether the outputs are logits."""
    if not probe.passes:
        raise probe.obstacle or Unsupported(
            "PDD saw no logits in this training step. If the step is your own, call the `model` that it is given, as "
            f"`model(...)` and not `model.forward(...)`, on the batch's {probe.rows} rows (once for each copy, if you "
            "repeat them). It must return logits that carry gradients: as a tensor, under the key 'logits', or "
            "after the loss in a tuple. A library's step that does otherwise, such as DPO's, cannot be followed."
        )
    if weighted and probe.norms is None:
        raise Unsupported(
            "PDD's row weights cannot reach the gradient, since the loss does not depend on the logits that the "
            f"model returns. Return the logits that the loss uses, or use {UNWEIGHTED}."
        )
    first, info = probe.own_passes[0], probe.info
    if reordered(probe.tensors, first.given):
        raise Unsupported(
            "The training step reorders the batch before the model sees it, so PDD cannot tell which prediction "
            "is whose. Sort the rows in the collator instead."
        )
    unnamed = isinstance(info.task, SingleLabel) and first.key != "logits" and info.named_task is None
    if probe.gradient is not None and info.task is not None:
        scores = not unnamed or probe.own is None or are_class_scores(probe.gradient, probe.own)
        if not (scores and info.task.confirmed(probe.gradient)):
            info.task, probe.values = NoClasses(0, copies=info.task.copies), None


@dataclass
class _Entry:
    batch: Batch
    difficulty: Tensor | None
    health: Tensor
    """Not finite if no gradient came of the batch."""


class Recorder:
    """This process's statistics for the open window."""

    def __init__(self, info: ModelInfo, on_misfit: Callable[[str], None] = lambda reason: None) -> None:
        self.info, self.on_misfit = info, on_misfit
        self.stats: Stats = {}
        self._entries: list[_Entry] = []
        self._unmeasured: list[tuple[Tensor, ...]] = []
        self._measured: list[dict[str, Tensor]] = []
        self._values = self._settled = 0

    def add(self, probe: Probe, batch: Batch, loss: Tensor, difficulty: Tensor | None) -> None:
        # A sum is a new tensor: CUDA graphs write the next step's loss and logits to the same memory.
        health, lost = loss.detach().sum(), probe.weights is not None and probe.norms is None
        health = health * torch.nan if lost else health
        self._entries.append(_Entry(batch._replace(inputs=None), difficulty, health))
        logits, target, own = tensors = probe.scored()
        # With more than a class id a row, rounding would depend on where a checkpoint falls.
        if probe.values is not None or target.numel() > len(target) or isinstance(self.info.task, Classless):
            self._measure_waiting()
            self._keep(probe.measure())
            return
        if self._unmeasured and [t.shape[1:] for t in tensors] != [t.shape[1:] for t in self._unmeasured[0]]:
            self._measure_waiting()
        self._unmeasured.append((logits.clone(), target, own))
        if len(self._unmeasured) * logits.numel() > _MOST_UNMEASURED:
            self._measure_waiting()

    def end_step(self, skipped: Tensor | bool, window: Window) -> None:
        """After an optimizer step. If it was `skipped` for an overflow, its rows taught the model nothing."""
        for entry in self._entries[self._settled :] if skipped is not False else ():
            entry.health = entry.health.masked_fill(torch.as_tensor(skipped, device=entry.health.device), torch.nan)
        self._settled = len(self._entries)
        if self._values > _MOST_VALUES or self._settled > _MOST_BATCHES:
            self.flush(window)

    def flush(self, window: Window) -> Stats:
        """Bring waiting values to the host, and return all that this process has of the window."""
        if self._entries:
            self.stats = concatenated([self.stats, self.peek(window)])
            self._entries, self._measured, self._values, self._settled = [], [], 0, 0
        return self.stats

    def peek(self, window: Window) -> Stats:
        """The waiting values, on the host. This is also where the model's loss and labels are checked."""
        assert self.info.task is not None
        if self.info.loss_gap > 0:
            self.on_misfit(
                "row weights cannot reach the model's own loss. It is not the task's usual cross-entropy, and "
                "autograd does not show it passing through the returned logits, as under torch.compile or "
                "DataParallel. Return the logits that the loss uses, or compute the loss outside the model (in "
                f"compute_loss_func), or use {UNWEIGHTED}"
            )
        self._measure_waiting()
        entries, batches = self._entries, [entry.batch for entry in self._entries]
        values = {name: torch.cat([part[name] for part in self._measured]).cpu().numpy() for name in self._measured[0]}
        finite = torch.stack([entry.health for entry in entries]).isfinite().cpu().numpy()
        failed = np.repeat(~finite, [len(batch.positions) for batch in batches])
        at, fingerprints, lengths = (
            np.concatenate([getattr(batch, name) for batch in batches])
            for name in ("positions", "fingerprints", "lengths")
        )
        positions, padding = (at + window.offset).astype(np.int32), at >= window.real
        if reason := self.info.task.misfit(values):
            self.on_misfit(reason)
        stats = self.info.task.finish(values, failed, np.where(padding, -1, positions))
        if difficulties := [entry.difficulty for entry in entries if entry.difficulty is not None]:
            difficulty = torch.cat(difficulties).cpu().numpy()
            stats["difficulty"] = np.where(np.isfinite(stats["loss"] + difficulty), difficulty, np.nan)
        on_log_scale = np.minimum(16 * np.log2(1 + lengths), 255).astype(np.uint8)
        return stats | {
            "row": window.rows[at],
            "position": positions,
            "padding": padding,
            "fingerprint": fingerprints,
            "length": on_log_scale,
        }

    def _measure_waiting(self) -> None:
        assert self.info.task is not None
        if self._unmeasured:
            self._keep(self.info.task.measure(*map(torch.cat, zip(*self._unmeasured, strict=True))))
            self._unmeasured = []

    def _keep(self, values: dict[str, Tensor]) -> None:
        self._measured.append(values)
        self._values += sum(value.numel() for value in values.values())
