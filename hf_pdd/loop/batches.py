"""Cutting a round's rows into batches that every process can step through together."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Geometry:
    """The shape of a step. Batch `j` of a round goes to process `j % processes`."""

    batch_size: int
    processes: int = 1
    accumulation: int = 1
    drop_last: bool = False

    @property
    def smallest_batch(self) -> int:
        # BatchNorm cannot train on a single row.
        return self.batch_size if self.drop_last else min(2, self.batch_size)


def cut(count: int, batch_size: int) -> list[int]:
    """Sizes of the batches that `count` rows make."""
    full, rest = divmod(count, batch_size)
    return [batch_size] * full + [rest] * bool(rest)


def refill(limits: np.ndarray) -> list[int]:
    """Sizes of the fewest batches in which no row has more company than its limit, the size of its source batch.

    This keeps a batch sampler's bound on tokens or memory while its thinned batches are merged.
    """
    sizes: list[int] = []
    room = 0
    for limit in limits.tolist():
        room = min(room, limit)
        if not sizes or sizes[-1] >= room:
            sizes.append(0)
            room = limit
        sizes[-1] += 1
    return sizes


def even_out(sizes: list[int], geometry: Geometry) -> list[int]:
    """Rework the last steps so that all processes get equally many batches, none of them tiny.

    The sum grows where rows are too few to go round (pad with repeats), and shrinks under `drop_last`.
    """
    processes, smallest = geometry.processes, geometry.smallest_batch
    if geometry.drop_last:
        return [smallest] * processes * max(1, sum(sizes) // (smallest * processes))

    steps = -(-len(sizes) // processes)
    start = (steps - 1) * processes
    rows, batches = sum(sizes[start:]), processes
    # Borrow from earlier steps while the last batches are under half size: a mean over two rows is a noisy step.
    while start > 0 and rows < batches * max(smallest, sizes[start - 1] // 2) and sizes[start - 1] > smallest:
        start -= processes
        rows, batches = sum(sizes[start:]), batches + processes
    size, larger = divmod(max(rows, batches * smallest), batches)
    return sizes[:start] + [size + 1] * larger + [size] * (batches - larger)


@dataclass
class Round:
    """A round's batches, and how far through them, and through a full run's steps, training is."""

    rows: np.ndarray
    """In training order. Entries from `real` on are padding."""
    weights: np.ndarray | None
    bounds: np.ndarray
    """Batch `j` is `rows[bounds[j]:bounds[j + 1]]`."""
    real: int
    start: int
    end: int
    """The round stands for a full run's steps from `start` to `end`."""
    done: int = 0
    """Batches that each process has trained on."""
    offset: int = 0
    """Datapoints of this round that came before `rows`, under another geometry."""

    @classmethod
    def lay_out(cls, rows: np.ndarray, weights: np.ndarray | None, sizes: list[int], start: int, end: int) -> "Round":
        total = sum(sizes)
        return cls(
            rows=np.resize(rows, total).astype(np.int32),
            weights=None if weights is None else np.resize(weights, total),
            bounds=np.cumsum([0, *sizes], dtype=np.int32),
            real=min(len(rows), total),
            start=start,
            end=end,
        )

    def batches(self, geometry: Geometry) -> int:
        """Batches for each process."""
        return (len(self.bounds) - 1) // geometry.processes

    def steps(self, geometry: Geometry) -> tuple[int, int]:
        """Optimizer steps: taken, and in all."""
        return -(-self.done // geometry.accumulation), -(-self.batches(geometry) // geometry.accumulation)

    def position(self, geometry: Geometry) -> int:
        """Progress, in the steps of a full run."""
        taken, steps = self.steps(geometry)
        return self.start + (self.end - self.start) * taken // steps

    def cursor(self, geometry: Geometry) -> int:
        """Entries of `rows` that have been trained on."""
        return int(self.bounds[self.done * geometry.processes])

    def remaining(self, geometry: Geometry, process: int) -> list[tuple[int, int]]:
        """Start and stop in `rows` of each batch that `process` has yet to train on."""
        first, bounds = self.done * geometry.processes + process, self.bounds.tolist()
        return [(bounds[j], bounds[j + 1]) for j in range(first, len(bounds) - 1, geometry.processes)]
