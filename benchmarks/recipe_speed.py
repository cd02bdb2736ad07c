"""The CIFAR-10 recipe against an ordinary Trainer script, factor by factor, and how well ImageNet's loader keeps up.

It is meant for a GPU. Without one it runs on a few rows, which shows only that it works.
"""

import tempfile
import time
from dataclasses import replace
from pathlib import Path

import torch
from accelerate.state import AcceleratorState
from hf_pdd.recipes import cifar10, imagenet
from transformers import TrainerCallback

from hf_pdd.data.folders import IMAGES
from hf_pdd.data.splits import load_splits
from hf_pdd.report import tables
from hf_pdd.runner import Run, Settings
from hf_pdd.runner.compare import control_of, cost_of, without_pdd
from hf_pdd.runner.images import loader_workers
from hf_pdd.runner.run import prepare
from hf_pdd.runner.workload import Workload
from hf_pdd.vision.batches import Batch, BatchedImages

from . import usual
from .hardware import FAST_BF16, GPU
from .markdown import parser_for, write_page
from .photos import write_photos

QUIET = {"eval_strategy": "no", "save_strategy": "no", "overwrite_output_dir": True}


def fresh_run(settings: Settings, workload: Workload, plain: bool = True) -> Run:
    AcceleratorState._reset_state(reset_partial_state=True)  # it holds the last run's precision
    return Run(settings, workload, plain)


def cifar_table(recipe: Settings) -> str:
    """Each row adds one thing to the row above. All have the same model, optimiser, augmentation and schedule."""
    fp32 = without_pdd(recipe).but(bf16=False, channels_last=False)
    mixed = without_pdd(recipe) if GPU else fp32.but(bf16=FAST_BF16)
    start = time.perf_counter()
    ours = prepare(recipe)
    decoding = time.perf_counter() - start
    ours_fp32, splits = prepare(fp32) if GPU else ours, load_splits(media=IMAGES, options=recipe.options)
    ordinary = replace(
        ours,
        train=usual.per_image(splits.train.rows, splits.train.labels, usual.SMALL),
        eval=usual.per_image(splits.eval.rows, splits.eval.labels, []),
        mixins=(),
        trainer_keywords={"data_collator": usual.collate},
        fallbacks={"remove_unused_columns": False, "dataloader_num_workers": min(loader_workers(), 4)},
    )
    fresh_run(mixed.but(max_steps=3), ours).train()  # so that the first row does not pay for a cold start
    results = {
        "Ordinary Trainer script": fresh_run(fp32.but(logging_nan_inf_filter=True), ordinary).train(),
        "+ batch input path": (full := fresh_run(fp32, ours_fp32).train()),
    }
    if FAST_BF16:
        results["+ mixed precision" + ", channels-last" * GPU] = full = fresh_run(mixed, ours).train()
    if GPU:
        mixed = mixed.but(torch_compile=True)
        # A whole epoch, so that the last batch's shape is compiled too and no timed row pays for it.
        fresh_run(mixed.but(num_train_epochs=1), ours).train()
        results["+ `--torch_compile`"] = full = fresh_run(mixed, ours).train()
    results["+ PDD"] = pdd = fresh_run(mixed.but(rule="adaptive"), ours, plain=False).train()
    results["Control, in place of PDD"] = fresh_run(control_of(mixed, full, cost_of(pdd)), ours).train()

    times = [result["train_runtime"] for result in results.values()]
    before = [times[0], *times[:-2], full["train_runtime"]]
    rows = [
        [
            name,
            f"{r['eval_accuracy']:.2%}",
            f"{r['datapoints']:,}",
            f"{t:.1f} s",
            f"{b / t:.2f}×",
            f"{times[0] / t:.2f}×",
        ]
        for (name, r), t, b in zip(results.items(), times, before, strict=True)
    ]
    return (
        f"{len(ours.train):,} training rows, {len(ours.eval):,} test rows and {recipe.values['num_train_epochs']} "
        f"rounds. Loading and decoding once took another {decoding:.1f} s.\n\n"
        + tables.table(["Run", "Accuracy", "Datapoints", "Time", "This factor", "In all"], rows)
    )


class Synthetic(BatchedImages):
    """The same batch every time, already on the device."""

    def __init__(self, labels: torch.Tensor, batch: int) -> None:
        self.labels = labels
        self.pixels = torch.randint(256, (batch, 3, 224, 224), dtype=torch.uint8, device="cuda" if GPU else "cpu")

    def fetch(self, rows) -> Batch:
        pixels = (
            self.pixels[: len(rows)]
            if len(rows) <= len(self.pixels)
            else self.pixels[:1].expand(len(rows), -1, -1, -1)
        )
        return {"pixel_values": pixels, "labels": self.labels[rows]}


def throughput(settings: Settings, workload: Workload, plain: bool) -> float:
    """Images a second over the last three quarters of one round: the first fills the workers' queues."""
    run, times = fresh_run(settings, workload, plain), []

    class Clock(TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            if state.global_step in (state.max_steps // 4, state.max_steps):
                if GPU:
                    torch.cuda.synchronize()
                times.append((state.global_step, time.perf_counter()))

    run.trainer.add_callback(Clock())
    run.train()
    (first, start), (last, end) = times
    return (last - first) * run.trainer.args.train_batch_size / (end - start)


def imagenet_table(scratch: Path, batch: int, steps: int) -> str:
    photos = write_photos(scratch / "photos", min(batch * steps, 2000))
    for index in range(2000, batch * steps):
        (photos / f"{index % 2}/{index}.JPEG").hardlink_to(photos / f"{index % 2}/{index % 2000}.JPEG")
    settings = Settings(imagenet.RECIPE, dataset=str(photos), eval_dataset=str(photos), max_eval_samples=2, **QUIET)
    settings = settings.but(output_dir=str(scratch / "run"), num_train_epochs=1, per_device_train_batch_size=batch)
    real, cached = prepare(settings), prepare(settings.but(cache_size=256, cache_dir=str(scratch)))
    synthetic = replace(real, train=Synthetic(real.train.labels, batch), fallbacks={"dataloader_pin_memory": False})
    speeds = {
        "Synthetic tensors, plain Trainer": throughput(settings, synthetic, plain=True),
        "JPEGs, PDDTrainer": throughput(settings, real, plain=False),
        "JPEGs from the cache, PDDTrainer": throughput(settings, cached, plain=False),
    }
    first = next(iter(speeds.values()))
    rows = [[name, f"{speed:,.1f}", f"{speed / first:.0%}"] for name, speed in speeds.items()]
    table = tables.table(["Input", "Images a second", "Of synthetic"], rows)
    return f"ResNet-34 at 224 px, {steps} steps of {batch} images, {loader_workers()} worker(s).\n\n{table}"


def main() -> None:
    parser = parser_for(__doc__, "recipe_speed_gpu" if GPU else "recipe_speed_cpu")
    parser.add_argument("--cifar10", default=cifar10.RECIPE.defaults["dataset"], help="a Hub id or a path")
    parser.add_argument("--note", default="", help="a sentence about the data, for the page")
    parser.add_argument("--rows", type=int, default=50_000 if GPU else 1024)
    parser.add_argument("--rounds", type=int, default=30 if GPU else 5)
    parser.add_argument("--steps", type=int, default=400 if GPU else 8, help="of ImageNet's shape; at least 4")
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as scratch:
        recipe = Settings(cifar10.RECIPE, dataset=args.cifar10, output_dir=f"{scratch}/run", **QUIET)
        recipe = recipe.but(**usual.SMALL_SETTINGS)
        recipe = recipe.but(max_train_samples=args.rows, max_eval_samples=args.rows, num_train_epochs=args.rounds)
        write_page(
            args.out,
            "The recipes' speed" + ("" if GPU else " in a small CPU run, which says nothing about a GPU"),
            f"## ResNet-18 on CIFAR-10\n\n{args.note}",
            cifar_table(recipe if GPU else recipe.but(per_device_train_batch_size=128)),
            "## ImageNet's shape",
            imagenet_table(Path(scratch), 256 if GPU else 8, args.steps),
        )


if __name__ == "__main__":
    main()
