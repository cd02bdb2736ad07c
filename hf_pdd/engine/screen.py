"""Screening: rows get their difficulty before they are chosen, in large batches sorted by length."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ..introspect import padding
from ..introspect import rows as row_facts
from ..tasks.base import Stats
from .batches import Window
from .dry_run import DryRun
from .loader import Fetcher
from .recorder import Recorder
from .trim import trimmed


@dataclass
class Screener:
    dry_run: DryRun
    fetcher: Fetcher
    batch_size: int

    def __call__(
        self, items: dict[int, Any], offset: int, heads: list[str], formula: list[str] | None, widths: list[int] | None
    ) -> Stats:
        """Statistics of `items`, which are keyed by row. Every process must call it.

        `heads` names the modules from which gradients are on, and is filled in by the first call. `formula` is that
        of the training loss, where autograd shows it. `widths` is as for `trimmed`.
        """
        info = self.dry_run.info
        with self.dry_run.without_trace():
            if not items:
                return {}
            lengths = row_facts.lengths(list(items.values()))
            # Text that the collator will tokenise has only its characters to go by.
            size_of = padding.tokens if lengths.any() else row_facts.characters
            order = np.lexsort(([-size_of(item) for item in items.values()], -lengths))
            rows, lengths = np.array(list(items))[order], np.maximum(lengths[order], 1)
            recorder, start = Recorder(info), 0
            times = info.task.screen_batches if info.task else 1
            while start < len(rows):
                # Shorter rows come in larger batches. Finding the heads takes a whole graph, so two rows do for it.
                size = self.batch_size * min(times * lengths[0] // lengths[start], 4 * times) if heads else 2
                part = rows[start : start + size].tolist()
                batch = self.fetcher.collate([row_facts.copied(items[row]) for row in part], part, start)
                probe, loss = self.dry_run(trimmed(batch, widths, info.keys), heads, formula)
                recorder.add(probe, batch, loss, probe.difficulty())
                start += size
        return recorder.flush(Window(0, 0, offset).fill(rows, [len(rows)]))
