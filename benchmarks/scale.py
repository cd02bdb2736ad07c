"""The time to close one round and plan the next, and the state that lasts, as rows and classes grow."""

import tempfile
import time
import tracemalloc
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from accelerate import Accelerator
from torch.utils.data import DataLoader
from transformers import TrainingArguments

from hf_pdd import PDDConfig
from hf_pdd.loop.feed import Feed
from hf_pdd.loop.run import Run
from hf_pdd.loop.step import Findings
from hf_pdd.loop.tasks import SingleLabel, Task, Token
from hf_pdd.runner.compare import markdown_table

from .markdown import parser_for, write_page

SIZES = [(128_000, 1000), (1_280_000, 1000), (12_800_000, 1000), (1_280_000, 100_000)]
ADAPTIVE, PAPER = PDDConfig(), PDDConfig.paper(warmup_rounds=0)
CASES = [(config, SingleLabel(classes), rows) for config in (ADAPTIVE, PAPER) for rows, classes in SIZES]
CASES += [(config, Token(150), rows) for config in (ADAPTIVE, PAPER) for rows in (128_000, 1_280_000)]
CLASSES_A_ROW = 5


def outcomes(task: Task, order: np.ndarray, rng: np.random.Generator) -> dict[str, np.ndarray]:
    rows, classes = len(order), task.num_classes
    if not task.many_classes:
        labels, guesses = order % classes, rng.integers(classes, size=rows, dtype=np.int32)
        return {"label": labels, "prediction": np.where(rng.random(rows) < 0.85, labels, guesses)}
    held = (order[:, None] + np.arange(CLASSES_A_ROW)).ravel() % classes
    counts = rng.integers(1, (66, 11, 11), (len(held), 3))
    return {"cells": np.column_stack([np.arange(rows).repeat(CLASSES_A_ROW), held, counts]).astype(np.int32)}


def observed_run(config: PDDConfig, task: Task, rows: int) -> Run:
    """A run at the end of a full round, with made-up readings in which about half of the classes pass."""
    with tempfile.TemporaryDirectory() as folder:
        args = TrainingArguments(folder, use_cpu=True)
    feed = Feed(DataLoader(range(rows), 256, shuffle=True), Accelerator(cpu=True), args, [])
    steps = -(-rows // 256)
    run = Run(config, feed, Findings(torch.nn.Identity(), [], None, task), steps, 90 * steps, seed=0)
    order, rng = run.open_round().rows, np.random.default_rng(0)
    doubts = rng.beta(0.3, 2, rows).astype(np.float32)
    run.observer.readings = [
        {
            "row": order,
            "position": np.arange(rows, dtype=np.int32),
            "padding": np.zeros(rows, bool),
            "judged": np.ones(rows, bool),
            **outcomes(task, order, rng),
            "loss": doubts,
            "confidence": 1 - doubts,
            "doubt": doubts,
        }
    ]
    return run


def arrays(run: Run) -> Iterator[Any]:
    """All that lasts, with the rows of a round as large as it can be."""
    yield from run.begin_selecting().state_dict().values()
    yield from (
        np.empty(run.num_rows, value.dtype) for value in (run.round.rows, run.round.weights) if value is not None
    )


def measure(config: PDDConfig, task: Task, rows: int) -> list[str]:
    def turn(run: Run) -> float:
        start = time.perf_counter()
        run.close_round()
        run.open_round()
        return time.perf_counter() - start

    seconds = turn(run := observed_run(config, task, rows))
    lasting = sum(array.nbytes for array in arrays(run))
    run = observed_run(config, task, rows)
    tracemalloc.start()
    run.close_round()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return [
        config.rule_name,
        f"{rows:,}",
        f"{task.num_classes:,}" + f", {CLASSES_A_ROW} in a row" * task.many_classes,
        f"{seconds:.2f}",
        f"{lasting / rows:.1f}",
        f"{peak / 2**20:,.0f}",
    ]


def main() -> None:
    options = parser_for(__doc__, "scale").parse_args()
    torch.set_num_threads(1)
    measure(ADAPTIVE, SingleLabel(10), 1000)  # loads what is imported on first use
    header = ["Rule", "Rows", "Classes", "Close and plan, s", "Lasting bytes a row", "Peak while closing, MiB"]
    table = markdown_table(header, [measure(*case) for case in CASES])
    write_page(options.out, "Between two rounds", table)


if __name__ == "__main__":
    main()
