"""All that there is to measure on a GPU, with no download: the CUDA tests, step times, the loader, and a real run.

Without a GPU, or with --small, it runs tiny networks, which shows only that it works. With --data, as for
benchmarks.rules, it also times two fine-tunes of pretrained models.
"""

import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from pathlib import Path
from statistics import fmean, median
from typing import Any
from unittest import mock

import torch
import transformers
from accelerate.state import AcceleratorState
from sklearn.datasets import load_digits

from hf_pdd import PDDConfig, PDDTrainer
from hf_pdd.engine.screen import Screener
from hf_pdd.report import tables
from hf_pdd.selection.history import total_cost

from . import trial
from .hardware import GPU
from .markdown import parser_for, write_page
from .recipe_speed import imagenet_table
from .workloads import WORKLOADS

CUDA_TESTS = ["tests/loop/test_processes.py", "tests/loop/test_weights.py", "-k", "cuda"]
TINY = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 16}


def networks(small: bool) -> dict[str, tuple[Callable[[], Any], Callable[[], dict[str, torch.Tensor]]]]:
    """Each one's model, and a random row for it."""
    sizes, side = (TINY, 32) if small else ({}, 224)
    resnet = transformers.TimmWrapperConfig(architecture="test_resnet" if small else "resnet34", num_labels=2)

    def picture() -> dict[str, torch.Tensor]:
        return {"pixel_values": torch.randn(3, side, side)}

    return {
        "BERT-base, 128 tokens": (
            partial(transformers.BertForSequenceClassification, transformers.BertConfig(**sizes)),
            lambda: {"input_ids": torch.randint(1000, (128,))},
        ),
        "ViT-B": (
            partial(transformers.ViTForImageClassification, transformers.ViTConfig(image_size=side, **sizes)),
            picture,
        ),
        "ResNet-34": (partial(transformers.TimmWrapperForImageClassification, resnet), picture),
    }


def now() -> float:
    if GPU:
        torch.cuda.synchronize()
    return time.perf_counter()


def build(model: Any, rows: list, config: PDDConfig | None, folder: str, **settings: Any) -> transformers.Trainer:
    AcceleratorState._reset_state(reset_partial_state=True)
    quiet = {"save_strategy": "no", "disable_tqdm": True, "log_level": "error", "dataloader_pin_memory": GPU}
    args = transformers.TrainingArguments(folder, bf16=GPU, use_cpu=not GPU, **quiet | settings)
    trainer = transformers.Trainer if config is None else partial(PDDTrainer, pdd_config=config)
    trainer = trainer(model, args, train_dataset=rows)
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


def step_times(model: Callable[[], Any], row: Callable[[], dict], batch: int, steps: int, folder: str) -> list[str]:
    """Milliseconds for a step of Trainer, to screen as many rows, and for an idle step."""
    rows = [row() | {"labels": index % 2} for index in range(batch)] * steps

    def between_steps(config: PDDConfig | None) -> float:
        trainer, ends = build(model(), rows, config, folder, per_device_train_batch_size=batch, num_train_epochs=1), []
        clock = transformers.TrainerCallback()
        clock.on_step_end = lambda *args, **kwargs: ends.append(now())
        trainer.add_callback(clock)
        trainer.train()
        return median(later - earlier for earlier, later in pairwise(ends))

    screens, screen = [], Screener.__call__

    def timed(screener: Screener, items: dict, *args: Any) -> Any:
        start, stats = now(), screen(screener, items, *args)
        screens.append((now() - start) * batch / len(items))
        return stats

    with mock.patch.object(Screener, "__call__", timed):
        between_steps(PDDConfig(screen=True))
    times = between_steps(None), median(screens), between_steps(PDDConfig(budget=1 / steps, screen=False))
    return [f"{1000 * seconds:.2f}" for seconds in times]


def real_run(small: bool, folder: str) -> str:
    """A ViT from scratch on scikit-learn's digits, each under several shifts."""
    images, labels = load_digits(return_X_y=True)
    pixels = torch.nn.functional.interpolate(
        torch.tensor(images).float().view(-1, 1, 8, 8) / 16, size=32, mode="bilinear"
    )
    shifts = [(0, 0)] if small else [(x, y) for x in range(-2, 3) for y in range(-2, 3)]
    rows, test = (
        [
            {"pixel_values": pixels[at].roll(shift, (1, 2)), "labels": int(labels[at])}
            for at in part
            for shift in shifts
        ]
        for part in ([at for at in range(len(labels)) if at % 4], range(0, len(labels), 4))
    )
    sizes = (
        TINY
        if small
        else {"hidden_size": 384, "num_hidden_layers": 6, "num_attention_heads": 6, "intermediate_size": 1536}
    )
    config = transformers.ViTConfig(
        image_size=32, patch_size=8 if small else 2, num_channels=1, num_labels=10, **sizes
    )

    def run(name: str, pdd: PDDConfig | None, max_steps: int = -1) -> tuple[list[str], Any]:
        transformers.set_seed(0)
        settings = {
            "per_device_train_batch_size": 128,
            "learning_rate": 5e-4,
            "warmup_steps": 0.1,
            "max_steps": max_steps,
        }
        trainer = build(
            transformers.ViTForImageClassification(config), rows, pdd, folder, num_train_epochs=5, **settings
        )
        start = now()
        trainer.train()
        seconds, (logits, truth, _) = now() - start, trainer.predict(test)
        return [name, f"{(logits.argmax(1) == truth).mean():.2%}", f"{seconds:.1f}"], trainer

    run("Warm-up", None, 3)
    (full, plain), (ours, trainer) = run("Trainer", None), run("PDDTrainer", PDDConfig())
    share = trainer.pdd_history.cost / trainer.pdd_history.full_datapoints
    control, _ = run("Control", None, max(round(share * plain.state.max_steps), 1))
    costs = zip((full, ours, control), (1, share, share), strict=True)
    return tables.table(
        ["Run", "Accuracy", "Seconds", "Of a full run"], [[*row, f"{cost:.0%}"] for row, cost in costs]
    )


def fine_tune(workload: str, root: Path, seeds: tuple[int, ...] = (0, 1)) -> list[list[str]]:
    def run(method: str, seed: int, **settings: float) -> dict[str, Any]:
        AcceleratorState._reset_state(reset_partial_state=True)
        return trial.run(trial.Trial(workload, method, seed, settings), root)

    def cost(results: list[dict[str, Any]]) -> float:
        return fmean(total_cost(result["datapoints"], result["screened"]) for result in results)

    run("control", 0, budget=0.05)  # warm-up
    full, ours = zip(*((run("full", seed), run("default", seed)) for seed in seeds), strict=True)
    control = [run("control", seed, budget=cost(ours) / cost(full)) for seed in seeds]
    return [
        [
            *(WORKLOADS[workload].title, name),
            *(f"{fmean(result[split]['score'] for result in results):.2f}" for split in ("validation", "test")),
            ", ".join(f"{result['wall_seconds']:.1f}" for result in results),
            f"{cost(results) / cost(full):.0%}",
        ]
        for name, results in {"Trainer": full, "PDDTrainer": ours, "Control": control}.items()
    ]


def fine_tunes(root: Path) -> str:
    header = ["Workload", "Run", "Validation", "Test", "Seconds", "Of a full run"]
    table = tables.table(header, [row for name in ("sst2_once", "eurosat") for row in fine_tune(name, root)])
    return f"## Fine-tunes\n\nAccuracy is the mean of two seeds.\n\n{table}"


def cuda_tests() -> str:
    command = [sys.executable, "-m", "pytest", "-q", *CUDA_TESTS]
    return subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True).stdout.splitlines()[
        -1
    ]


def main() -> None:
    parser = parser_for(__doc__, "gpu" if GPU else "gpu_on_a_cpu")
    parser.add_argument("--small", action="store_true", default=not GPU)
    parser.add_argument("--data", type=Path)
    options = parser.parse_args()
    small = options.small
    batch, steps = (4, 8) if small else (64, 40)
    with tempfile.TemporaryDirectory() as folder:
        times = [[name, *step_times(*parts, batch, steps, folder)] for name, parts in networks(small).items()]
        write_page(
            options.out,
            "A GPU's figures" if not small else "A small run of the GPU benchmark, whose figures mean nothing",
            f"CUDA tests: {cuda_tests() if GPU else 'not run, for want of a GPU'}.",
            f"## Steps\n\nMedian milliseconds for {batch} rows.",
            tables.table(["Network", "A step of Trainer", "A screen", "An idle step"], times),
            f"## The ImageNet loader\n\n{imagenet_table(Path(folder), *((2, 4) if small else (256, 100)))}",
            f"## A real run\n\nA small ViT on scikit-learn's digits; one seed.\n\n{real_run(small, folder)}",
            *([fine_tunes(options.data)] if options.data else []),
        )


if __name__ == "__main__":
    main()
