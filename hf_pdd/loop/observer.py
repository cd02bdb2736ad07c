"""Reading each row's result off the training steps that happen anyway."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from .batches import Round
from .fetch import Fetched
from .labels import find_labels
from .recognise import check_labels
from .step import UNWEIGHTED, Findings, Step

Readings = dict[str, np.ndarray]

# Readings wait on the device until there are this many values or batches: fetching them makes the host wait.
_MOST_VALUES = 2**24
_MOST_BATCHES = 1024
# Small logits are read many batches at a time, since a tensor operation costs more than its few values do.
_MOST_UNREAD = 2**18


def merge(parts: list[Readings]) -> Readings:
    parts = [part for part in parts if part]
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]} if parts else {}


@dataclass
class _Batch:
    slots: np.ndarray
    loss: Tensor
    failed: bool
    """No gradient came of it."""


class Observer:
    """Wraps training steps, whoever wrote them, and keeps this process's readings of the open round."""

    def __init__(self, findings: Findings, weighted: bool, fading: bool) -> None:
        self.findings, self.weighted, self.fading = findings, weighted, fading
        self.readings: list[Readings] = []
        self._waiting: list[_Batch] = []
        self._unread: list[tuple[Tensor, Tensor, Tensor]] = []
        self._read: list[dict[str, Tensor]] = []
        self._values = 0
        self._settled = 0
        self._first = True
        self._step: Step | None = None

        # A closure, since copy.deepcopy(model) would copy a method's owner too.
        @torch.compiler.disable
        def hook(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> Any:
            return self._step.on_forward(args, kwargs, output) if self._step else None

        self._hook = hook

    def watch(
        self, train: Callable[[], Tensor], model: nn.Module, batch: Any, fetched: Fetched, round_: Round
    ) -> Tensor:
        """Run `train`, the training step on `batch`, with its rows weighted, and note how they did."""
        step = self._step = self._begin(batch, fetched, round_)
        # A hook sees the logits whichever methods a subclass overrides. DDP's outputs hide where they came from.
        hooked = model.module if isinstance(model, DistributedDataParallel) else model
        with hooked.register_forward_hook(self._hook, with_kwargs=True):
            loss = train()
        self._step = None

        if self._first:
            self._check_first(step)
        if step.logits is None:
            return loss  # The step skipped this batch, as after running out of memory.
        self._keep(step)
        self._waiting.append(
            _Batch(fetched.slots, loss.detach(), failed=step.weights is not None and not step.weighted)
        )
        if self._first:
            self._first = False
            self._to_host(round_)  # for its checks, which must come before the first optimizer step
        return loss

    def _keep(self, step: Step) -> None:
        assert step.logits is not None
        if step.reading is not None or step.logits.ndim > 2:
            self._read_unread()
            self._note(step.read())
            return
        logits, target, own = tensors = step.scored()
        if self._unread and [t.shape[1:] for t in tensors] != [t.shape[1:] for t in self._unread[0]]:
            self._read_unread()
        # A copy, since CUDA graphs write the next step's logits to the same memory.
        self._unread.append((logits.clone(), target, own))
        if len(self._unread) * logits.numel() > _MOST_UNREAD:
            self._read_unread()

    def _read_unread(self) -> None:
        assert self.findings.task is not None
        if self._unread:
            self._note(self.findings.task.read(*map(torch.cat, zip(*self._unread, strict=True))))
            self._unread = []

    def _note(self, reading: dict[str, Tensor]) -> None:
        self._read.append(reading)
        self._values += sum(value.numel() for value in reading.values())

    def follow(self, inputs: Any) -> None:
        """Trainer hands the loss a copy of the batch. Mixup leaves the labels that it trains on in that copy."""
        if self._step is not None:
            self._step.batch = inputs

    def end_window(self, skipped: bool, round_: Round) -> None:
        """After an optimizer step. If it was `skipped` for an overflow, its rows taught the model nothing."""
        for read in self._waiting[self._settled :]:
            read.failed |= skipped
        self._settled = len(self._waiting)
        if self._values > _MOST_VALUES or self._settled > _MOST_BATCHES:
            self.flush(round_)

    def flush(self, round_: Round) -> Readings:
        """Bring waiting readings to the host, and return all that this process has of the round."""
        if self._waiting:
            self.readings = [merge([*self.readings, self._to_host(round_)])]
            self._waiting, self._read, self._values, self._settled = [], [], 0, 0
        return merge(self.readings)

    def _to_host(self, round_: Round) -> Readings:
        assert self.findings.task is not None
        self.findings.check_loss()
        self._read_unread()
        reads = self._waiting
        values = {name: torch.cat([part[name] for part in self._read]).cpu().numpy() for name in self._read[0]}
        finite = torch.stack([read.loss.sum() for read in reads]).isfinite().cpu().numpy()
        failed = np.repeat(~finite | [read.failed for read in reads], [len(read.slots) for read in reads])
        slots = np.concatenate([read.slots for read in reads])
        positions = (slots + round_.offset).astype(np.int32)
        places = {"row": round_.rows[slots], "position": positions, "padding": slots >= round_.real}
        return self.findings.task.finish(values, failed, positions) | places

    def _begin(self, batch: Any, fetched: Fetched, round_: Round) -> Step:
        labels, rows = find_labels(batch, self.findings.keys), len(fetched.slots)
        if not isinstance(labels, Tensor) or labels.ndim == 0:
            found = f"has the keys {list(batch)}" if isinstance(batch, Mapping) else f"is a {type(batch).__name__}"
            raise ValueError(
                f"PDD needs a tensor of labels, but the batch {found}. Call the column `labels`, or name it in "
                "TrainingArguments(label_names=[...]). For a task without class labels, such as question answering, "
                "use Trainer."
            )
        if len(labels) != rows:
            raise ValueError(
                f"The collator made {len(labels)} rows of labels from {rows} rows, so PDD cannot tell which "
                "prediction is whose. Keep one row for each, or use Trainer."
            )
        if self._first:
            check_labels(labels, batch)
        mixed = fetched.classes is not None and labels.numel() > rows
        weights = None if round_.weights is None else torch.from_numpy(round_.weights[fetched.slots])
        # Weights of 1 change nothing, but show from the first step on whether later ones will work.
        if weights is None and self.weighted and (self._first or self.findings.fused):
            weights = torch.ones(rows)
        return Step(
            self.findings, batch, labels, torch.tensor(fetched.classes) if mixed else labels, weights, self.fading
        )

    def _check_first(self, step: Step) -> None:
        if step.logits is None:
            raise ValueError(
                "PDD saw no logits in this training step. Call the `model` that the step is given, as `model(...)` "
                f"and not `model.forward(...)`, on the batch's {len(step.labels)} rows (once for each copy, if you "
                "repeat them). It must return logits that carry gradients: as a tensor, under the key 'logits', or "
                "after the loss in a tuple."
            )
        if step.weights is not None and not step.weighted:
            raise ValueError(
                "PDD's row weights cannot reach the gradient, since the loss does not depend on the logits that the "
                f"model returns. Return the logits that the loss uses, or use {UNWEIGHTED}."
            )
        if step.reordered():
            raise ValueError(
                "The training step reorders the batch before the model sees it, so PDD cannot tell which prediction "
                "is whose. Sort the rows in the collator instead."
            )
