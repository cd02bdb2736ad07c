"""Saving a run's state, and resuming from it: on the same data, with steps of the same size or another."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ..introspect.labels import find_labels
from ..rng import preserved_rng
from ..tasks.base import Stats
from . import storage
from .batches import BatchLayout, Window, batch_sizes, cut, refill
from .loader import Fetcher, Request
from .source import Source
from .state import RunState, changed_data

_SPOT_CHECK_ROWS = 64


@dataclass
class Saved:
    """What a checkpoint holds beside the `RunState`."""

    stats: Stats
    """Of the open window."""
    observed: dict[str, Any]
    layout: BatchLayout
    round_steps: int


def save(
    folder: Path, state: RunState, stats: Stats, observed: dict[str, Any], source: Source, undone: int | None
) -> None:
    """`undone` is the number of batches in a step that is under way, as when a signal asks for a checkpoint."""
    stored = state.state_dict()
    if undone is not None:
        stored["facts"]["progress"]["position"] -= 1
    if undone:
        window = replace(state.windows[0], done=state.windows[0].done - undone)
        stored["windows"]["0"], limit = vars(window), window.offset + window.cursor(state.layout)
        stats = {
            name: values[(values[:, 0] if name == "cells" else stats["position"]) < limit]
            for name, values in stats.items()
        }
        stats = stats if len(stats.get("row", ())) else {}
    stored["facts"] |= {"label_digest": source.digest, "observed": observed}
    generators = {str(index): generator.get_state().numpy() for index, generator in enumerate(source.generators)}
    storage.write(folder, stored | {"stats": stats, "generators": generators})
    state.history.save(folder)


def load(folder: Path, state: RunState, source: Source, fetcher: Fetcher) -> Saved:
    stored = storage.read(folder)
    facts, stats = stored["facts"], stored.get("stats", {})
    state.load_state_dict(stored)
    if None not in (source.digest, facts["label_digest"]):
        if source.digest != facts["label_digest"]:
            raise changed_data("its labels or their order differ")
    elif state.selector is not None and not state.selector.classless and state.selector.tally.labels is not None:
        _spot_check(state.selector.tally.labels.copy(), stats, fetcher)
    for generator, value in zip(source.generators, stored.get("generators", {}).values(), strict=False):
        generator.set_state(torch.from_numpy(value))
    return Saved(stats, facts.get("observed", {}), BatchLayout(**facts["layout"]), facts["round_steps"])


def recut(state: RunState, windows: list[Window], saved: Saved, source: Source) -> None:
    """Go on from the same progress in steps of another size. `windows` were planned, and the first is now closed."""
    progress, layout, queue = state.progress, state.layout, state.queue
    start = progress.position // saved.round_steps * state.round_steps
    progress.position = progress.position * state.round_steps // saved.round_steps
    if queue is None:
        return
    first, end = windows[0] if windows else Window(0, 0), start + state.round_steps
    untrained = slice(first.cursor(saved.layout), first.real)
    rows = first.rows[untrained] if first.decided else first.candidates
    old_sizes = [np.diff(first.bounds)[first.done * saved.layout.processes :] if first.decided else first.sizes]
    if not (whole_round := bool(windows) and not len(first.candidates)):
        rows = np.concatenate([rows, *(window.candidates for window in (*windows[1:], queue))])
        old_sizes += [window.sizes for window in (*windows[1:], queue)]
    # A batch sampler's sizes may stand for a limit on tokens, so they hold.
    held = not source.uniform and layout.batch_size == saved.layout.batch_size
    limits = np.repeat(every := np.concatenate(old_sizes), every)[: len(rows)] if held else None
    sizes = (
        batch_sizes(len(rows), layout, limits)
        if whole_round
        else cut(len(rows), layout.batch_size)
        if limits is None
        else refill(limits)
    )
    # The remaining steps must have room for all the batches. An epoch's last step may be a short one.
    batches = -(-len(sizes) // layout.processes) + -source.epoch_batches % layout.accumulation
    progress.position = max(start, min(progress.position, end + batches // -layout.accumulation))
    rest = Window(progress.position, end, queue.offset)
    if whole_round:
        weights = None if first.weights is None else first.weights[untrained]
        state.windows, state.queue = [rest.fill(rows, sizes, weights)], Window(end, end)
    else:
        rest.candidates, rest.sizes = rows, np.array(sizes, np.int32)
        state.windows, state.queue = [], rest


def _spot_check(labels: np.ndarray, stats: Stats, fetcher: Fetcher) -> None:
    """Where the labels cannot be read without fetching rows, fetch a few."""
    if stats:
        labels[stats["row"]] = stats["label"]
    known = np.flatnonzero(labels >= 0)
    rows = known[:: max(1, len(known) // _SPOT_CHECK_ROWS)][:_SPOT_CHECK_ROWS]
    if len(rows) < 2:
        return
    with preserved_rng():
        batch = fetcher[Request(rows.tolist(), 0, 0, 0)]
    found = find_labels(batch.inputs, fetcher.collator.keys)
    now = found.reshape(-1).numpy() if found.numel() == len(batch.positions) else batch.classes
    # A few may differ in a data set that adds label noise as it is read.
    if now is not None and (labels[rows[batch.positions]] != now).mean() > 0.25:
        raise changed_data("its labels or their order differ")
