"""Cutting rows into batches that every process can step through together."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np


@dataclass(frozen=True)
class BatchLayout:
    """The shape of a step. Batch `j` of a window goes to process `j % processes`."""

    batch_size: int
    processes: int = 1
    accumulation: int = 1
    drop_last: bool = False

    @property
    def step_rows(self) -> int:
        return self.batch_size * self.processes * self.accumulation

    @property
    def smallest_batch(self) -> int:
        # BatchNorm cannot train on a single row.
        return self.batch_size if self.drop_last else min(2, self.batch_size)

    def epoch_rows(self, draws: int) -> int:
        """The rows that a full run trains on, of those that its sampler draws for an epoch."""
        batch = self.batch_size * self.processes
        return max(batch, draws - draws % batch) if self.drop_last else draws

    def plain_cost(self, steps: int, epoch_rows: int, epoch_steps: int) -> int:
        """The datapoints in a full run's first `steps`."""
        return steps // epoch_steps * epoch_rows + min(epoch_rows, steps % epoch_steps * self.step_rows)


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


def even_out(sizes: list[int], layout: BatchLayout) -> list[int]:
    """Rework the last steps so that all processes get equally many batches, none of them tiny.

    The sum grows where rows are too few to go round (pad with repeats), and shrinks under `drop_last`.
    """
    processes, smallest = layout.processes, layout.smallest_batch
    if layout.drop_last:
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


def _none() -> Any:
    return field(default_factory=lambda: np.empty(0, np.int32))


@dataclass
class Window:
    """Some consecutive steps of the full run, and the batches that stand in for them.

    The real steps are spread evenly from `start`, which is always one of them. The others are idle.
    """

    start: int
    end: int
    offset: int = 0
    """Rows of the round that came before the window."""
    candidates: np.ndarray = _none()
    """The rows that a full run would train on. Empty under a rule that decides whole rounds."""
    sizes: np.ndarray = _none()
    """The full run's batch sizes."""
    screened: np.ndarray = _none()
    """Positions in `candidates` of the rows that get a forward pass before the decision."""
    decided: bool = False
    rows: np.ndarray = _none()
    """In training order. Entries from `real` on are padding."""
    weights: np.ndarray | None = None
    bounds: np.ndarray = field(default_factory=lambda: np.zeros(1, np.int32))
    """Batch `j` is `rows[bounds[j]:bounds[j + 1]]`."""
    real: int = 0
    merged: float = 1.0
    """How many of the full run's steps each real step makes up for."""
    done: int = 0
    """Batches that each process has been given."""

    def fill(self, rows: np.ndarray, sizes: list[int], weights: np.ndarray | None = None) -> Window:
        """Cut `rows` into batches, repeating the first ones as padding if `sizes` needs more."""
        total = sum(sizes)
        self.rows, self.real = np.resize(rows, total).astype(np.int32), min(len(rows), total)
        self.weights = None if weights is None else np.resize(weights, total).astype(np.float32)
        self.bounds, self.decided = np.cumsum([0, *sizes], dtype=np.int32), True
        return self

    def front(self, steps: int, layout: BatchLayout) -> Window:
        """The first `steps`, with their candidates."""
        sizes = self.sizes[: steps * layout.accumulation * layout.processes]
        return Window(self.start, self.start + steps, self.offset, self.candidates[: sizes.sum()], sizes)

    def after(self, front: Window) -> Window:
        """What is left once `front` is taken."""
        taken = len(front.candidates)
        return Window(
            front.end, self.end, self.offset + taken, self.candidates[taken:], self.sizes[len(front.sizes) :]
        )

    def owners(self, layout: BatchLayout) -> np.ndarray:
        """The process that each candidate belongs to."""
        return np.repeat(np.arange(len(self.sizes)) % layout.processes, self.sizes)

    def batches(self, layout: BatchLayout) -> int:
        """Batches for each process."""
        return (len(self.bounds) - 1) // layout.processes

    def batches_at(self, step: int, layout: BatchLayout) -> int:
        """How many batches each process trains on at `step` of the full run; 0 if it is idle."""
        taken, steps = self.done // layout.accumulation, -(-self.batches(layout) // layout.accumulation)
        due = steps and self.start + (self.end - self.start) * taken // steps <= step
        return min(layout.accumulation, self.batches(layout) - self.done) if due else 0

    def cursor(self, layout: BatchLayout) -> int:
        """Entries of `rows` that have been trained on."""
        return int(self.bounds[self.done * layout.processes])

    def remaining(self, layout: BatchLayout, process: int) -> list[tuple[int, int]]:
        """Start and stop in `rows` of each batch that `process` has yet to train on."""
        first, bounds = self.done * layout.processes + process, self.bounds.tolist()
        return [(bounds[j], bounds[j + 1]) for j in range(first, len(bounds) - 1, layout.processes)]


def batch_sizes(count: int, layout: BatchLayout, limits: np.ndarray | None = None) -> list[int]:
    """Sizes of the batches for `count` rows, the same number for each process. `limits` is as for `refill`."""
    return even_out(cut(count, layout.batch_size) if limits is None else refill(limits), layout) if count else []


def deal(owners: np.ndarray, layout: BatchLayout, lengths: np.ndarray | None, rng: np.random.Generator) -> np.ndarray:
    """An order of rows in which each process gets batches of its own rows. All processes have equally many.

    With `lengths`, rows of a similar length share a batch, which spares padding, and the batches are shuffled.
    """
    order = np.argsort(owners, kind="stable") if lengths is None else np.lexsort((lengths, owners))
    by_process = order.reshape(layout.processes, -1)
    starts = np.arange(0, by_process.shape[1], layout.batch_size)
    if lengths is not None:
        rng.shuffle(starts[: by_process.shape[1] // layout.batch_size])
    return np.concatenate([by_process[:, start : start + layout.batch_size].ravel() for start in starts])
