"""Properties of the batch plan."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from hf_pdd.engine.batches import BatchLayout, Window, cut, even_out, refill

quick = settings(derandomize=True, max_examples=400, deadline=None, database=None)


def plan(count, layout):
    window = Window(0, 1).fill(np.arange(count), even_out(cut(count, layout.batch_size), layout))
    return window, [window.remaining(layout, process) for process in range(layout.processes)]


@quick
@given(st.integers(1, 300), st.integers(1, 33), st.integers(1, 8))
def test_each_row_once_on_equal_steps(count, batch_size, processes):
    window, spans = plan(count, BatchLayout(batch_size, processes))
    steps, smallest = -(-count // (batch_size * processes)), min(2, batch_size)
    assert [len(mine) for mine in spans] == [steps] * processes
    real = [window.rows[i] for mine in spans for start, stop in mine for i in range(start, min(stop, window.real))]
    assert sorted(real) == list(range(count))
    assert all(smallest <= stop - start <= batch_size for mine in spans for start, stop in mine)
    # Padding only where the rows cannot fill the smallest batches.
    assert len(window.rows) == max(count, steps * processes * smallest)


@quick
@given(st.integers(1, 300), st.integers(1, 33), st.integers(1, 8))
def test_drop_last_leaves_only_full_batches_and_at_least_one(count, batch_size, processes):
    _, spans = plan(count, BatchLayout(batch_size, processes, drop_last=True))
    steps = max(1, count // (batch_size * processes))
    assert [[stop - start for start, stop in mine] for mine in spans] == [[batch_size] * steps] * processes


@quick
@given(st.lists(st.integers(1, 20), min_size=1, max_size=30), st.integers(0, 99), st.floats(0, 1))
def test_refilled_batches_keep_their_limits(sizes, seed, share):
    limits = np.repeat(sizes, sizes)
    assert refill(limits) == sizes
    kept = limits[np.random.default_rng(seed).random(len(limits)) < share]
    merged = refill(kept)
    assert sum(merged) == len(kept)
    assert len(merged) <= len(sizes)
    assert all((len(batch) <= batch).all() for batch in np.split(kept, np.cumsum(merged, dtype=int)[:-1]))
