"""What a window and the end of a round cost, and the state that lasts, as rows and classes grow."""

import time
from collections.abc import Iterator
from statistics import median
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader

from hf_pdd import Engine, PDDConfig
from hf_pdd.report import tables
from hf_pdd.tasks import SingleLabel, Task, Token

from .markdown import parser_for, write_page

ADAPTIVE, PAPER = PDDConfig(), PDDConfig.paper(warmup_rounds=0)
CASES = [(ADAPTIVE, SingleLabel(1000), rows) for rows in (128_000, 1_280_000, 12_800_000)]
CASES += [(ADAPTIVE, SingleLabel(100_000), 1_280_000), (ADAPTIVE, Token(150), 1_280_000)]
CASES += [(PAPER, SingleLabel(1000), rows) for rows in (1_280_000, 12_800_000)]
CLASSES_A_ROW, BATCH, WINDOWS = 5, 256, 40


def made_up(task: Task, rows: np.ndarray, rng: np.random.Generator) -> dict[str, np.ndarray]:
    """Statistics of a model that has learned most rows."""
    count, classes = len(rows), task.num_classes
    doubts = ((rows * 0.618 % 1) ** 8).astype(np.float32)
    stats = {"row": rows, "position": np.arange(count, dtype=np.int32), "judged": np.ones(count, bool)}
    stats |= {
        "padding": np.zeros(count, bool),
        "loss": doubts,
        "confidence": 1 - doubts,
        "doubt": doubts,
        "difficulty": doubts,
    }
    if not task.many_classes:
        return stats | {"label": rows % classes, "prediction": (rows + (rng.random(count) < 0.15)) % classes}
    held = (rows[:, None] + np.arange(CLASSES_A_ROW)).ravel() % classes
    counts = rng.integers(1, (66, 11, 11), (len(held), 3))
    return stats | {"cells": np.column_stack([np.arange(count).repeat(CLASSES_A_ROW), held, counts]).astype(np.int32)}


def arrays(holder: Any) -> Iterator[np.ndarray]:
    """Each array in memory once, however many views there are of it."""
    if isinstance(holder, np.ndarray):
        yield holder if holder.base is None else holder.base
    elif isinstance(holder, dict | list):
        for value in holder.values() if isinstance(holder, dict) else holder:
            yield from arrays(value)
    elif type(holder).__module__.startswith("hf_pdd"):
        yield from arrays(vars(holder))


def measure(config: PDDConfig, task: Task, rows: int) -> list[str]:
    engine = Engine(torch.nn.Identity(), DataLoader(range(rows), BATCH, shuffle=True), None, 90, config, log=len)
    state, rng, everything = engine.state, np.random.default_rng(0), np.arange(rows, dtype=np.int32)
    engine.open_round()
    state.set_task(task).observe(made_up(task, everything, rng))
    state.selector.close_window(everything)
    state.history.class_names = [""] * task.num_classes
    state.progress.position = state.round_steps

    start = time.perf_counter()
    engine.skip_round()
    engine.open_round()
    turn = time.perf_counter() - start
    lasting = sum({id(array): array.nbytes for array in arrays(state)}.values())

    times, steps = [], []
    while config is ADAPTIVE and len(times) < WINDOWS and len(state.queue.candidates):
        start = time.perf_counter()
        window = engine.planner.next_window(state.queue)
        state.queue, state.progress.merged = state.queue.after(window), window.merged
        planning, stats = time.perf_counter() - start, made_up(task, window.rows, rng)
        start = time.perf_counter()
        state.selector.observe(stats)
        state.selector.close_window(window.candidates)
        times.append(1000 * (planning + time.perf_counter() - start))
        steps.append(window.end - window.start)
    return [
        config.rule_name,
        f"{rows:,}",
        f"{task.num_classes:,}" + f", {CLASSES_A_ROW} in a row" * task.many_classes,
        f"{median(times):.1f} ms for {median(steps):.0f} steps" if times else "",
        f"{turn:.2f} s",
        f"{lasting / rows:.1f}",
    ]


def main() -> None:
    options = parser_for(__doc__, "scale").parse_args()
    torch.set_num_threads(1)
    measure(ADAPTIVE, SingleLabel(10), 1000)  # loads what is imported on first use
    header = ["Rule", "Rows", "Classes", "A window", "Between two rounds", "Bytes a row"]
    table = tables.table(header, [measure(*case) for case in CASES])
    note = f"Made-up statistics, in batches of {BATCH}. A window's time is the median to plan it and store results."
    write_page(options.out, "Cost as the data set grows", note, table)


if __name__ == "__main__":
    main()
