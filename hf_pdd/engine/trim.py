"""Leaving out padding that no row of a batch needs, where the model has been seen to ignore it."""

import copy
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..introspect import padding
from ..introspect.rows import copied
from .dry_run import DryRun
from .loader import Batch
from .probe import Probe
from .processes import gather
from .state import RunState

_CHECKED_ROWS = 4
# Both are above bf16's rounding, which a confident row's difficulty magnifies.
_LOGIT_TOLERANCE, _DIFFICULTY_TOLERANCE = 0.03, 0.1


def trimmed(batch: Batch, widths: list[int] | None, label_keys: list[str]) -> Batch:
    """`batch` at the least of `widths` that cuts off padding alone, if there is one."""
    needed = _needed_width(batch, label_keys) if widths else None
    fitting = [width for width in widths or () if needed and width >= needed]
    return batch._replace(inputs=padding.trimmed(batch.inputs, min(fitting))) if fitting else batch


@dataclass
class Trimmer:
    """It keeps `Progress.widths`, which the screen uses too."""

    state: RunState
    dry_run: DryRun
    any_width: bool
    """A training step may be given text with less padding than the collator gave it."""

    @property
    def _in_training(self) -> bool:
        # Outputs for each token keep their shape: a `compute_loss_func` may gather or concatenate them.
        task = self.state.task
        return self.any_width and bool(task and task.num_classes and task.per_row_loss)

    def __call__(self, batch: Batch) -> Batch:
        """A training batch, cut to the least checked width that holds it."""
        return trimmed(batch, self.state.progress.widths, self.dry_run.info.keys) if self._in_training else batch

    def check(self, batch: Batch, most_rows: float) -> None:
        """Try the batch's shortest rows at each new width, or else at the least. Every process must call it."""
        progress, widths, same, rows = self.state.progress, [], True, 0
        if (known := progress.widths) is None:
            return
        text, keys = padding.is_text(batch.inputs, len(batch.positions)), self.dry_run.info.keys
        # Under dynamic padding the shortest rows have some to spare, but the batch has none.
        if text and (known or _needed_width(batch, keys)):
            sample = _shortest_rows(batch)
            fitting = padding.widths(sample.inputs, _needed_width(sample, keys))
            widths = [width for width in fitting if width not in known] or fitting[:1]
            widths = widths if (1 + 2 * len(widths)) * _CHECKED_ROWS <= most_rows else []
            same, rows = self._ignores_padding(sample, widths, known) if widths else (True, 0)
        tried, verdicts, counts, texts = zip(*gather((widths, same, rows, text)), strict=True)
        progress.screened += sum(counts)
        if not known and not any(texts):
            progress.widths = None
        elif all(verdicts):
            progress.widths = sorted(set(known).union(*tried))
        else:  # One failure after a success may be rounding, so it is not final.
            progress.widths = [] if known else None

    def _ignores_padding(self, sample: Batch, widths: list[int], known: list[int]) -> tuple[bool, int]:
        """Whether the rows come out the same at all `widths`, and how many rows the model got."""
        progress, model, passes = self.state.progress, self.dry_run.info.model, 0
        heads, modules = list(progress.heads), list(model.modules())
        calls: dict[int | None, list[tuple[Any, Any]]] = defaultdict(list)

        def run(width: int | None) -> Probe:
            nonlocal passes
            passes += 1
            inputs = copied(padding.trimmed(sample.inputs, width) if width else sample.inputs)
            with model.register_forward_pre_hook(
                lambda _, *call: calls[width].append(copied(call)), prepend=True, with_kwargs=True
            ):
                return self.dry_run(sample._replace(inputs=inputs), heads, progress.formula)[0]

        same = False
        with self.dry_run.without_trace(), suppress(Exception):  # the model or the loss may need the whole width
            padded = run(None)
            # BigBird swaps its attention modules for good when it meets a short batch.
            alike = all(_alike(padded, run(width)) for width in widths) and modules == list(model.modules())
            if alike and self._in_training:
                model.train()  # Reformer refuses other widths in training only.
                # The model alone: a loss function may take training mode as the sign of a real step.
                for args, kwargs in (call for width in widths if width not in known for call in calls[width]):
                    passes += 1
                    with torch.no_grad():
                        model(*args, **kwargs)
            same = alike
        return same, passes * len(sample.positions)


def _needed_width(batch: Batch, label_keys: list[str]) -> int | None:
    return padding.needed_width(batch.inputs, len(batch.positions), label_keys)


def _shortest_rows(batch: Batch) -> Batch:
    inputs, rows = copy.copy(batch.inputs), len(batch.positions)
    at = padding.unpadded_lengths(inputs, rows).argsort(kind="stable")[:_CHECKED_ROWS].tolist()
    for key, value in batch.inputs.items():
        if isinstance(value, list | tuple) and len(value) == rows:
            inputs[key] = [value[index] for index in at]
        elif isinstance(value, Tensor | np.ndarray) and value.shape[:1] == (rows,):
            inputs[key] = value[at]
    classes = batch.classes and [batch.classes[index] for index in at]
    return batch._replace(inputs=inputs, positions=batch.positions[at], classes=classes)


def _alike(padded: Probe, unpadded: Probe) -> bool:
    """Difficulty shows what the loss makes of the padding. Logits show it while all rows are still about as hard."""
    logits: Tensor = unpadded.scored()[0].float()
    expected = padded.scored()[0][tuple(map(slice, logits.shape))].float()
    return bool((logits - expected).norm() <= _LOGIT_TOLERANCE * expected.norm()) and torch.allclose(
        unpadded.difficulty(), padded.difficulty(), rtol=_DIFFICULTY_TOLERANCE, atol=1e-6
    )
