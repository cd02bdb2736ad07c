"""Serving this process's batches of a window. A screened row is trained on as it was fetched for the screen."""

from collections import deque
from typing import Any

import numpy as np
from accelerate.utils import send_to_device

from ..introspect.rows import copied
from ..rng import preserved_rng
from .batches import Window
from .loader import Batch, Loader, Request
from .source import Source


class Feeder:
    """For each window in turn: `request` it (early, to keep workers busy), `hold`, `start`, then take its batches."""

    def __init__(self, source: Source, seed: int) -> None:
        self.source, self.loader, self.seed = source, Loader(source.loader, source.keys), seed
        self.epoch = 0
        self.held: dict[int, Any] = {}
        self._spans: deque[tuple[int, int]] = deque()

    def request(self, window: Window) -> None:
        """Ask for the rows to screen or, if there are none, for the batches."""
        if len(window.screened):
            self.loader.submit(self._screen_requests(window))
        else:
            spans, seed = window.remaining(self.source.layout, self.source.rank), self._seed(window)
            self.loader.submit(
                [Request(window.rows[a:b].tolist(), self.epoch, (seed + a) % 2**32, a) for a, b in spans]
            )

    def hold(self, window: Window) -> dict[int, Any]:
        """This process's rows to screen."""
        self.held = {}
        with preserved_rng():
            for request in self._screen_requests(window):
                self.held.update(zip(request.rows, self.loader.take(), strict=True))
        return self.held

    def start(self, window: Window) -> None:
        """Once the window is decided."""
        self._spans = deque(window.remaining(self.source.layout, self.source.rank))
        self.held = {row: self.held[row] for row in self.held.keys() & set(window.rows.tolist() if self.held else ())}
        if len(window.screened):
            seed = self._seed(window)
            missing = [(self._missing(window.rows[start:stop].tolist()), start) for start, stop in self._spans]
            self.loader.submit([Request(rows, self.epoch, (seed + start) % 2**32) for rows, start in missing if rows])

    def next_batch(self, window: Window) -> Batch:
        start, stop = self._spans.popleft()
        if len(window.screened):
            rows, fetched = window.rows[start:stop].tolist(), {}
            if missing := self._missing(rows):
                with preserved_rng():
                    fetched = dict(zip(missing, self.loader.take(), strict=True))
            # Copies, since a sampler may repeat a row and a collator may edit it.
            items = [copied(self.held[row]) if row in self.held else fetched[row] for row in rows]
            return self.loader.fetcher.collate(items, rows, start)
        return self.loader.take()

    def to_device(self, batch: Batch) -> Batch:
        if (device := self.source.device) is None or device.type == "cpu":
            return batch
        non_blocking = device.type == "cuda" and self.loader.options["pin_memory"]
        return batch._replace(inputs=send_to_device(batch.inputs, device, non_blocking=non_blocking))

    def _missing(self, rows: list[int]) -> list[int]:
        return [row for row in rows if row not in self.held]

    def _screen_requests(self, window: Window) -> list[Request]:
        if not len(window.screened):
            return []
        own = window.screened[window.owners(self.source.layout)[window.screened] == self.source.rank]
        rows, seed = list(dict.fromkeys(window.candidates[own].tolist())), self._seed(window, 1, self.source.rank)
        size = self.source.layout.batch_size
        return [Request(rows[at : at + size], self.epoch, (seed + at) % 2**32) for at in range(0, len(rows), size)]

    def _seed(self, window: Window, *stream: int) -> int:
        return int(np.random.SeedSequence([self.seed, self.epoch, window.offset, *stream]).generate_state(1)[0])
