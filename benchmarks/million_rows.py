"""With as many rows as ImageNet: how soon the first step comes, and what memory rounds and workers add. Linux only."""

import io
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import torch
from hf_pdd.recipes import cifar10, imagenet
from PIL import Image
from transformers import TrainerCallback

from hf_pdd.report import tables
from hf_pdd.runner import Run, Settings
from hf_pdd.runner.images import prepare_images
from hf_pdd.vision import TensorImages
from hf_pdd.vision.models import ImageModel

from .markdown import parser_for, write_page

WORKERS = 2
STEPS = 12


def write_links(root: Path, rows: int) -> Path:
    """1,000 class folders of hard links, so that a million files need no space."""
    Image.effect_noise((64, 48), 40).convert("RGB").save(jpeg := io.BytesIO(), "JPEG")
    for split, count in (("train", rows), ("val", 1000)):
        for label in range(1000):
            (folder := root / split / f"class{label:04d}").mkdir(parents=True)
            first, *others = (f"{folder}/{folder.name}_{row:08d}.JPEG" for row in range(label, count, 1000))
            Path(first).write_bytes(jpeg.getvalue())
            for other in others:
                os.link(first, other)
    return root


def memory_cells(process: psutil.Process) -> list[str]:
    """What the process has allocated, and what each worker holds that it does not share."""
    main = sum(region.anonymous for region in process.memory_maps())
    children = [sum(region.private_dirty for region in child.memory_maps()) for child in process.children(True)]
    return [f"{main / 1e6:,.0f} MB", f"{sum(sorted(children)[-WORKERS:]) / WORKERS / 1e6:,.0f} MB"]


def launch(dataset: Path, scratch: Path) -> list[str]:
    """Start the ImageNet recipe, time its first step, and read its memory a few steps later."""
    argv = [sys.executable, "-u", imagenet.__file__, "--dataset", dataset, "--output_dir", scratch / "launch"]
    argv += ["--image_size", 32, "--per_device_train_batch_size", 64, "--dataloader_num_workers", WORKERS]
    argv += ["--logging_steps", 1, "--disable_tqdm", True]
    env, start = os.environ | {"HF_DATASETS_CACHE": str(scratch / "cache")}, time.perf_counter()
    with subprocess.Popen(map(str, argv), stdout=subprocess.PIPE, text=True, env=env, start_new_session=True) as run:
        try:
            steps = (time.perf_counter() - start for line in run.stdout if line.startswith("Step "))
            first, *_ = (next(steps) for _ in range(STEPS))
            return [f"{first:.1f} s", *memory_cells(psutil.Process(run.pid))]
        finally:
            os.killpg(run.pid, signal.SIGKILL)


class Linear(torch.nn.Linear):
    def forward(self, pixel_values: torch.Tensor, labels: torch.Tensor) -> dict[str, torch.Tensor]:
        logits = super().forward(pixel_values.flatten(1))
        return {"loss": torch.nn.functional.cross_entropy(logits, labels), "logits": logits}


def memory_by_round(rows: int, rounds: int, scratch: Path) -> list[list[str]]:
    classes, generator = 20, torch.Generator().manual_seed(0)
    labels = torch.randint(classes, (rows,), generator=generator)
    patterns = torch.randint(160, (classes, 1, 4, 4), generator=generator, dtype=torch.uint8)
    data = TensorImages(patterns[labels] + torch.randint(96, (rows, 1, 4, 4), dtype=torch.uint8), labels)
    settings = Settings(cifar10.RECIPE, output_dir=str(scratch / "rounds"), shift=0, flip=False, learning_rate=0.2)
    settings = settings.but(num_train_epochs=rounds, per_device_train_batch_size=4096, eval_strategy="no")
    model = ImageModel.of_network(lambda names: Linear(16, len(names)), 4, channels=1)
    splits = data, TensorImages(data.images[:100], labels[:100]), list(map(str, range(classes)))
    run = Run(settings.but(dataloader_num_workers=WORKERS), prepare_images(settings.options, model, splits))
    cells = []

    class Measure(TrainerCallback):
        def on_epoch_end(self, args, state, control, **kwargs):
            cells.append(memory_cells(psutil.Process()))

    run.trainer.add_callback(Measure())
    run.train()
    return [[str(r.round), f"{r.datapoints:,}", *row] for r, row in zip(run.trainer.pdd_history, cells, strict=True)]


def main() -> None:
    parser = parser_for(__doc__, "million_rows")
    parser.add_argument("--rows", type=int, default=1_281_167)
    parser.add_argument("--rounds", type=int, default=8)
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        launches = [[f"{n:,}", *launch(write_links(scratch / str(n), n), scratch)] for n in (2000, args.rows)]
        rounds = memory_by_round(args.rows, args.rounds, scratch)
    write_page(
        args.out,
        "Start-up time and memory at ImageNet's size",
        f"There are {WORKERS} workers. A worker's memory is what it does not share; mapped files count for no one.",
        "## Start-up",
        "The ImageNet recipe (ResNet-34, at 32 px) on 1,000 class folders that are in the page cache. The time runs "
        f"from launch to the end of the first step, and includes listing the folders. Memory is read at step {STEPS}.",
        tables.table(["Rows", "First step", "Main process", "Each worker"], launches),
        "## Rounds",
        "A linear model on generated 4×4 images of 20 classes, so that a round takes seconds.",
        tables.table(["Round", "Datapoints", "Main process", "Each worker"], rounds),
    )


if __name__ == "__main__":
    main()
