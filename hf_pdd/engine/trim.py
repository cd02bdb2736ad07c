"""Leaving out padding that no row of a batch needs, where the model has been seen to ignore it."""

import copy
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ..introspect import padding
from ..introspect.rows import copied
from .loader import Batch
from .probe import Probe
from .processes import gather
from .screen import Screener
from .state import RunState

_CHECKED_ROWS = 4
MOST_CHECKED_ROWS = 3 * _CHECKED_ROWS
"""That one check gives the model, in each process."""
# Both are above bf16's rounding, which a confident row's difficulty magnifies.
_LOGIT_TOLERANCE, _DIFFICULTY_TOLERANCE = 0.03, 0.1


@dataclass
class Trimmer:
    state: RunState
    screener: Screener

    def __call__(self, batch: Batch) -> Batch:
        """A training batch, cut to the least checked width that holds it."""
        task = self.state.task
        # Outputs for each token keep their shape: the user's code may gather or concatenate them.
        if self.screener.info.fixed_shapes or not (task and task.num_classes and task.per_row_loss):
            return batch
        return self.screener.trimmed(batch, self.state.progress.widths)

    def check(self, batch: Batch) -> None:
        """Try one width on a few of the batch's rows. A failure withdraws all widths. Every process must call it."""
        progress, width = self.state.progress, self.screener.needed_width(batch)
        if width in progress.widths:  # then a narrower one may be new
            width = self.screener.needed_width(_shortest_rows(batch)) or width
        if not (widths := set(filter(None, gather(width)))):
            return
        # Every process makes the same passes, since a model may exchange values between them in training.
        outcome = self._ignores_padding(batch, width, new=not widths.issubset(progress.widths))
        verdicts, counts = zip(*gather(outcome), strict=True)
        progress.widths = sorted(widths.union(progress.widths)) if all(verdicts) else []
        progress.screened += sum(counts)

    def _ignores_padding(self, batch: Batch, width: int | None, new: bool) -> tuple[bool, int]:
        """Whether the shortest rows come out the same at `width`, and how many rows the model got."""
        progress, model, passes = self.state.progress, self.screener.info.model, 0
        sample, heads, modules = _shortest_rows(batch), list(progress.heads), list(model.modules())

        def run(columns: int | None) -> Probe:
            nonlocal passes
            passes += 1
            inputs = copied(sample.inputs if columns is None else padding.trimmed(sample.inputs, columns))
            return self.screener.run(sample._replace(inputs=inputs), heads, progress.formula)[0]

        same = False
        with self.screener.without_trace(), suppress(Exception):  # the model or the loss may need the whole width
            padded, calls = run(None), []
            with model.register_forward_pre_hook(lambda _, *call: calls.append(call), with_kwargs=True, prepend=True):
                unpadded = run(width)
            # BigBird swaps its attention modules for good when it meets a short batch.
            alike = _alike(padded, unpadded) and modules == list(model.modules())
            if new:
                # Reformer refuses other widths in training only. The user's loss would take this for a real step.
                passes, (args, kwargs) = passes + 1, calls[0]
                with torch.no_grad():
                    model.train()
                    model(*args, **kwargs)
            same = alike
        return same, passes * len(sample.positions)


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
