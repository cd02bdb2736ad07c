"""Wall-clock times, for an otherwise idle machine: what observing costs, and how much of a saving reaches the clock.

DATA is as for benchmarks.rules.
"""

import tempfile
import time
from pathlib import Path
from statistics import median, quantiles
from typing import Any
from unittest import mock

import torch
import transformers

from hf_pdd.loop.fetch import Fetcher
from hf_pdd.runner.compare import markdown_table

from . import trial
from .markdown import parser_for, write_page
from .trial import Trial
from .workloads import WORKLOADS, Data, Workload

STEPS = {"fashion": 60, "banking": 8, "segmentation": 40, "crowded": 30, "stock": 3}
# Everything that makes the host wait for a GPU.
WAITS = ("item", "tolist", "cpu", "numpy", "__bool__", "__int__", "__float__", "nonzero")


def _stock_segformer(root: Path) -> Data:
    """The smallest SegFormer that people use. The accuracy workloads' networks are far smaller still."""
    rows = [{"pixel_values": torch.randn(3, 128, 128), "labels": torch.randint(19, (128, 128))} for _ in range(64)]
    config = transformers.SegformerConfig(num_labels=19)
    return Data(rows, [], [], lambda: transformers.SegformerForSemanticSegmentation(config))


STOCK = Workload("SegFormer-B0, 19 classes, random 128 px images", _stock_segformer, 1, 1e-4, 4)


class Stopwatch(transformers.TrainerCallback):
    """From the first step's end to the last's, so that it leaves out one-off set-up."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        self.times.append(time.perf_counter())


def train(workload: str, method: str, root: Path, **overrides: Any) -> float:
    """Seconds a step."""
    with tempfile.TemporaryDirectory() as folder:
        trainer, watch = trial.build(Trial(workload, method, 0), root, folder, **overrides), Stopwatch()
        trainer.add_callback(watch)
        trainer.train()
    return (watch.times[-1] - watch.times[0]) / (len(watch.times) - 1)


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

    return (count(12) - count(2)) / 10


def observing(workload: str, root: Path, repeats: int) -> list[str]:
    # Short runs in turn, so that a drift in the machine's speed falls on both alike.
    pairs = [[train(workload, m, root, max_steps=STEPS[workload]) for m in ("full", "none")] for _ in range(repeats)]
    plain, observed = (1000 * median(times) for times in zip(*pairs, strict=True))
    low, added, high = quantiles(second / first - 1 for first, second in pairs)
    waits = waits_per_step(workload, "none", root) - waits_per_step(workload, "full", root)
    return [
        WORKLOADS[workload].title,
        f"{plain:.2f}",
        f"{observed:.2f}",
        f"{added:+.1%} ({low:+.1%} to {high:+.1%})",
        f"{waits:g}",
    ]


def saving(workload: str, root: Path) -> list[str]:
    full, ours = (trial.run(Trial(workload, method, 0), root) for method in ("full", "default"))
    fewer, faster = (full[name] / ours[name] for name in ("datapoints", "wall_seconds"))
    seconds = (f"{run['wall_seconds']:.1f}" for run in (full, ours))
    return [WORKLOADS[workload].title, *seconds, f"{fewer:.2f}×", f"{faster:.2f}×", f"{faster / fewer:.0%}"]


def main() -> None:
    parser = parser_for(__doc__, "overhead")
    parser.add_argument("data", type=Path, metavar="DATA")
    parser.add_argument("--repeats", type=int, default=15)
    parser.add_argument("--whole_runs", nargs="*", choices=WORKLOADS, default=["fashion", "cifar", "banking"])
    options = parser.parse_args()
    torch.set_num_threads(1)
    transformers.logging.set_verbosity_error()
    header = [
        "Workload",
        "Trainer, ms a step",
        'rule="none", ms a step',
        "Added (quartiles)",
        "Device waits added a step",
    ]
    with mock.patch.dict(WORKLOADS, stock=STOCK):
        steps = markdown_table(header, [observing(workload, options.data, options.repeats) for workload in STEPS])
    header = ["Workload", "Full run, s", "Default rule, s", "Fewer datapoints", "Faster", "Faster ÷ fewer"]
    runs = markdown_table(header, [saving(workload, options.data) for workload in options.whole_runs])
    write_page(
        options.out,
        "Wall-clock overhead",
        f"## Observing\n\nMedians of {options.repeats} pairs of short runs.\n\n{steps}",
        f"## Whole runs\n\nOne seed. [rules.md](rules.md) has their accuracy and their controls.\n\n{runs}"
        if options.whole_runs
        else "",
    )


if __name__ == "__main__":
    main()
