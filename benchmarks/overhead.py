"""Wall-clock times, for an otherwise idle machine: an idle step, and a run with nothing to drop.

DATA is as for benchmarks.rules.
"""

import tempfile
import time
from pathlib import Path
from statistics import quantiles
from typing import Any
from unittest import mock

import numpy as np
import torch
import transformers

from hf_pdd import PDDConfig, PDDTrainer
from hf_pdd.engine.loader import Fetcher
from hf_pdd.report import tables

from . import trial
from .markdown import parser_for, write_page
from .trial import Trial
from .workload import Data, Workload
from .workloads import WORKLOADS

STEPS = {"sst2": 15, "fashion": 100, "segmentation": 50, "stock": 4, "many": 50}
STEPS |= {"regression": 6, "choices": 8, "answers": 8, "open_ended": 5}
# Everything that makes the host wait for a GPU.
WAITS = ("item", "tolist", "cpu", "numpy", "__bool__", "__int__", "__float__", "nonzero")


def _stock_segformer(root: Path) -> Data:
    """The smallest SegFormer that people use. The accuracy workloads' networks are far smaller still."""
    rows = [{"pixel_values": torch.randn(3, 128, 128), "labels": torch.randint(19, (128, 128))} for _ in range(64)]
    config = transformers.SegformerConfig(num_labels=19)
    return Data(rows, [], [], lambda: transformers.SegformerForSemanticSegmentation(config))


def _many_labels(root: Path) -> Data:
    """The worst case: the loss over 3,000 labels is nearly all of the step."""

    class Tiny(torch.nn.Sequential):
        def forward(self, x: torch.Tensor, labels: torch.Tensor) -> dict[str, torch.Tensor]:
            logits = super().forward(x)
            return {"loss": torch.nn.functional.binary_cross_entropy_with_logits(logits, labels), "logits": logits}

    rows = [{"x": torch.randn(20), "labels": (torch.rand(3000) < 1e-3).float()} for _ in range(6400)]
    return Data(rows, [], [], lambda: Tiny(torch.nn.Linear(20, 16), torch.nn.ReLU(), torch.nn.Linear(16, 3000)))


MANY = Workload("16 hidden units under 3,000 labels", _many_labels, 1, 5e-5, 128)
STOCK = Workload("SegFormer-B0, 19 classes, random 128 px images", _stock_segformer, 1, 1e-4, 4)


class Stopwatch(transformers.TrainerCallback):
    """From the first step's end to the last's, so that it leaves out one-off set-up."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        self.times.append(time.perf_counter())


def train(workload: str, method: str, root: Path, **overrides: Any) -> np.ndarray:
    """Each step's seconds."""
    with tempfile.TemporaryDirectory() as folder:
        trainer, watch = (
            trial.build(Trial(workload, method, 0, {"threshold": 1}), root, folder, **overrides),
            Stopwatch(),
        )
        trainer.add_callback(watch)
        trainer.train()
    return np.diff(watch.times)


def waits_per_step(workload: str, method: str, root: Path) -> float:
    def count(steps: int) -> int:
        calls = []

        def counted(real: Any) -> Any:
            return lambda *args, **kwargs: calls.append(1) or real(*args, **kwargs)

        spies = {name: counted(getattr(torch.Tensor, name)) for name in WAITS}
        # The collator's tensors have not reached the device yet.
        fetch = Fetcher.__getitem__

        def uncounted(*args: Any) -> Any:
            before, fetched = len(calls), fetch(*args)
            del calls[before:]
            return fetched

        with mock.patch.multiple(torch.Tensor, **spies), mock.patch.object(Fetcher, "__getitem__", uncounted):
            train(workload, method, root, max_steps=steps)
        return len(calls)

    return (count(4) - count(2)) / 2


def nothing_dropped(workload: str, root: Path, repeats: int) -> list[str]:
    # Short runs in turn, so that a drift in the machine's speed falls on both alike.
    pairs = [
        [train(workload, m, root, max_steps=STEPS[workload]) for m in ("full", "default")] for _ in range(repeats)
    ]
    # Each repeat has the same batches, and a busy host can only add to a step's time.
    plain, observed = 1000 * np.min(pairs, axis=0).mean(axis=1)
    low, added, high = quantiles(second.sum() / first.sum() - 1 for first, second in pairs)
    waits = waits_per_step(workload, "default", root) - waits_per_step(workload, "full", root)
    return [
        WORKLOADS[workload].title,
        f"{plain:.2f}",
        f"{observed:.2f}",
        f"{observed / plain - 1:+.1%}",
        f"{added:+.1%} ({low:+.1%} to {high:+.1%})",
        f"{waits:g}",
    ]


def idle_step(steps: int = 400) -> str:
    """BERT-base under a budget that pays for one real step."""
    rows = [{"input_ids": [1, 2], "labels": row % 2} for row in range(2 * steps)]
    model, watch = transformers.BertForSequenceClassification(transformers.BertConfig()), Stopwatch()
    with tempfile.TemporaryDirectory() as folder:
        settings = {
            "per_device_train_batch_size": 2,
            "num_train_epochs": 1,
            "save_strategy": "no",
            "log_level": "error",
        }
        args = transformers.TrainingArguments(folder, **settings, dataloader_pin_memory=False)
        PDDTrainer(model, args, train_dataset=rows, callbacks=[watch], pdd_config=PDDConfig(budget=1 / steps)).train()
    times = np.diff(watch.times) * 1000
    return (
        f"With BERT-base and the progress bar on, {len(times)} idle steps took {times.mean():.3f} ms on average, "
        f"the ends of their windows included. The median was {np.median(times):.3f} ms."
    )


def main() -> None:
    parser = parser_for(__doc__, "overhead")
    parser.add_argument("data", type=Path, metavar="DATA")
    parser.add_argument("--repeats", type=int, default=15)
    parser.add_argument("--workloads", nargs="+", choices=STEPS, default=list(STEPS))
    options = parser.parse_args()
    torch.set_num_threads(1)
    transformers.logging.set_verbosity_error()
    header = [
        "Workload",
        "Trainer, ms a step",
        "PDDTrainer, ms a step",
        "Added",
        "Median of the pairs (quartiles)",
        "Device waits added a step",
    ]
    with mock.patch.dict(WORKLOADS, stock=STOCK, many=MANY):
        steps = tables.table(
            header, [nothing_dropped(name, options.data, options.repeats) for name in options.workloads]
        )
    write_page(
        options.out,
        "Wall-clock overhead",
        f"## An idle step\n\n{idle_step()}",
        "## Nothing to drop\n\nThe default rule with `threshold=1`, which measures every row and keeps it. There are "
        f"{options.repeats} pairs of short runs, and each step counts with its fastest time. "
        f"The device is waited for once a window.\n\n{steps}",
    )


if __name__ == "__main__":
    main()
