"""The recipes on real data, each beside the same recipe under plain Trainer.

DATA is as for benchmarks.rules. Each result is saved as it ends, and an interrupted run resumes.
"""

import json
from dataclasses import dataclass, replace
from importlib import import_module
from pathlib import Path
from typing import Any

import torch

from hf_pdd.report import tables
from hf_pdd.runner import Settings
from hf_pdd.runner.compare import ARMS, control_of, cost_of, run_once, without_pdd
from hf_pdd.runner.run import prepare

from .hardware import FAST_BF16, GPU, device_name
from .markdown import RESULTS, parser_for, write_page
from .networks import crop_last_stage

LOG = RESULTS / "recipes.jsonl"
KEPT = ("eval_accuracy", "eval_loss", "datapoints", "pdd_screened", "pdd_rounds", "steps", "train_runtime")


@dataclass(frozen=True)
class Case:
    recipe: str
    folder: str
    flags: str
    """All that differs from the recipe's defaults."""
    cropped: bool = False
    """On a CPU, its network is built with `crop_last_stage`."""


def _on_a_cpu(flags: str = "") -> str:
    """A GPU runs the defaults, and a CPU as much of them as fits."""
    return "" if GPU else f"{'--bf16 ' * FAST_BF16}--channels_last {flags}".strip()


_PAPER = "--protocol paper --threshold 0.85"
_SHORT = _on_a_cpu("--num_train_epochs 4 --per_device_train_batch_size 128")
_TINY = "--model test_resnet --image_size 32 --num_train_epochs 15 --channels_last"
CASES = {
    "paper_fashion_mnist": Case("fashion_mnist", "fashion_mnist", _PAPER, cropped=True),
    "paper_cifar10": Case("cifar10", "cifar10_png", _PAPER, cropped=True),
    "cifar10": Case("cifar10", "cifar10_png", _SHORT),
    "fashion_mnist": Case("fashion_mnist", "fashion_mnist", _SHORT),
    "eurosat": Case("image_classification", "eurosat", f"--eval_split test {_on_a_cpu('--image_size 64')}".strip()),
    "imagenet_regime": Case("imagenet", "cifar100", f"{_TINY} --mixup 0.2"),
    # The rule acts only on classes that pass the threshold, and here even a tiny network gets most of them there.
    "imagenet_regime_learnable": Case("imagenet", "fashion_mnist", _TINY),
}


def read_results() -> list[dict[str, Any]]:
    return [json.loads(line) for line in LOG.read_text().splitlines()] if LOG.exists() else []


def result_of(name: str, arm: str, seed: int, data: Path, runs_dir: Path) -> dict[str, Any]:
    """Run it, unless the results have it."""
    case = CASES[name]
    key = {"case": name, "flags": case.flags, "arm": arm, "seed": seed}
    if done := [result for result in read_results() if key.items() <= result.items()]:
        return done[0]
    recipe = import_module(f"hf_pdd.recipes.{case.recipe}").RECIPE
    settings = Settings.from_argv(recipe, ["--dataset", str(data / case.folder), *case.flags.split()])
    settings = settings.but(seed=seed, eval_strategy="no", output_dir=str(runs_dir / f"{arm}-{seed}" / name))
    settings = settings if arm == "pdd" else without_pdd(settings)
    if arm == "control":
        full, ours = (result_of(name, other, seed, data, runs_dir) for other in ("full", "pdd"))
        settings = control_of(settings, full, cost_of(ours))
    workload = prepare(settings)
    if case.cropped and not GPU:
        build = workload.build_model
        workload = replace(workload, build_model=lambda names: crop_last_stage(build(names)))
    results = run_once(settings, workload, plain=arm != "pdd")
    result = key | {"device": device_name()} | {name: results[name] for name in KEPT if name in results}
    with LOG.open("a") as log:
        log.write(json.dumps(result) + "\n")
    return result


def section(name: str, flags: str, results: list[dict[str, Any]]) -> str:
    rows = [
        [
            *(ARMS[run["arm"]], str(run["seed"]), f"{run['eval_accuracy']:.2%}"),
            *(f"{run['eval_loss']:.4f}" if "eval_loss" in run else "", str(run.get("pdd_rounds", ""))),
            *(f"{run.get(key, 0):,.0f}" for key in ("datapoints", "pdd_screened", "train_runtime")),
            run["device"],
        ]
        for run in sorted(results, key=lambda run: (run["seed"], list(ARMS).index(run["arm"])))
    ]
    header = ["Run", "Seed", "Accuracy", "Loss", "Rounds", "Datapoints", "Screened", "Seconds", "Device"]
    case = CASES[name]
    command = f"hf-pdd train {case.recipe} --dataset DATA/{case.folder} {flags}".strip()
    note = " (cropped kernels on a CPU)" * case.cropped
    return f"## {name}{note}\n\n`{command}`\n\n{tables.table(header, rows)}"


def main() -> None:
    parser = parser_for(__doc__, "recipes")
    parser.add_argument("data", type=Path, metavar="DATA")
    parser.add_argument("--cases", nargs="*", choices=CASES, default=list(CASES))
    parser.add_argument("--arms", nargs="+", choices=ARMS, default=list(ARMS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[42])
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--runs_dir", type=Path, default=Path("runs/benchmark"))
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    for name in options.cases:
        for seed in options.seeds:
            for arm in options.arms:
                result_of(name, arm, seed, options.data, options.runs_dir)
    by_command: dict[tuple[str, str], list[dict[str, Any]]] = {}
    for result in read_results():
        by_command.setdefault((result["case"], result["flags"]), []).append(result)
    write_page(
        options.out,
        "The recipes on real data",
        "Accuracy and loss are on the recipe's evaluation split. The machines varied, so seconds do not compare.\n"
        "Cropped kernels leave out weights that only meet padding, so the command itself takes longer.",
        *(section(*command, results) for command, results in sorted(by_command.items())),
    )


if __name__ == "__main__":
    main()
