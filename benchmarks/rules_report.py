"""The rule benchmark's tables."""

import json
from collections import defaultdict
from itertools import groupby
from pathlib import Path
from statistics import fmean, stdev

from hf_pdd.report import tables

from .markdown import write_page
from .plan import Result, cost_of, runs_of
from .workloads import WORKLOADS

NAMES = {
    "full": "Full run",
    "default": "PDD, default rule",
    "control": "Control",
    "infobatch": "InfoBatch",
    "orderdp": "OrderDP",
    "selective": "Selective-Backprop",
    "paper": "Paper's rule",
}
KEY = """
Scores are in percent. Differences are paired by seed, ± one standard error where there are several seeds.
"Both" is the mean of the validation and test differences; worst recall and log loss are on the test split. "Cheaper"
divides the full run's datapoints by the row's, a screened row counting a third. CPU seconds are rough, since other
jobs shared the machine, and count only the runs with the precision, processor and threads of the default rule's first.
Runs took one thread, but for those that are timed below. The processor and PyTorch above are the latest run's: all
bf16 runs, and the tasks without classes, had PyTorch 2.14.
CIFAR-10 is a JPEG copy, so its accuracy is not comparable with published figures.
"""


def difference(runs: list[Result], others: list[Result], *splits: str) -> str:
    by_seed = {run["seed"]: run for run in others}
    pairs = [(run, by_seed[run["seed"]]) for run in runs if run["seed"] in by_seed]
    gaps = [fmean(run[split]["score"] - other[split]["score"] for split in splits) for run, other in pairs]
    if runs is others or not gaps:
        return ""
    return f"{fmean(gaps):+.2f}" + (f" ± {stdev(gaps) / len(gaps) ** 0.5:.2f}" if len(gaps) > 1 else "")


def mean(runs: list[Result], name: str) -> float:
    return fmean((run | run["test"] | {"cost": cost_of(run)})[name] for run in runs)


def seconds(runs: list[Result], like: Result) -> str:
    """Times compare only within one precision, processor and number of threads."""
    keys = "precision", "processor", "threads"
    alike = [run for run in runs if all(run.get(key) == like.get(key) for key in keys)]
    return f"{mean(alike, 'cpu_seconds'):.0f}" if alike else ""


def label(method: str, settings: dict[str, float]) -> str:
    return NAMES[method] + (f" ({', '.join(f'{k} {v}' for k, v in settings.items())})" if settings else "")


def arms(results: list[Result], workload: str) -> dict[str, list[Result]]:
    """Each arm's runs."""

    def arm(run: Result) -> tuple[int, str]:
        return list(NAMES).index(run["method"]), json.dumps(run["settings"]).strip("{}")

    runs = [r for r in results if r["workload"] == workload]
    groups = [list(group) for _, group in groupby(sorted(runs, key=arm), arm)]
    return {label(group[0]["method"], group[0]["settings"]): group for group in groups}


def section(results: list[Result], workload: str) -> str:
    found, spec = arms(results, workload), WORKLOADS[workload]
    full, ours = found[NAMES["full"]], found[NAMES["default"]]
    extras = (
        {"Worst recall": ("worst_recall", 1), "Log loss": ("log_loss", 4)} if "log_loss" in full[0]["test"] else {}
    )
    header = ["Method", "Seeds", "Validation", "Test", "Test − full", "Both − full", "Both − default", *extras]
    rows = [
        [
            name,
            str(len(runs)),
            f"{fmean(run['validation']['score'] for run in runs):.2f}",
            f"{mean(runs, 'score'):.2f}",
            difference(runs, full, "test"),
            *(difference(runs, others, "validation", "test") for others in (full, ours)),
            *(f"{mean(runs, key):.{digits}f}" for key, digits in extras.values()),
            *(f"{mean(runs, key):,.0f}" for key in ("datapoints", "screened")),
            f"{mean(full, 'cost') / mean(runs, 'cost'):.2f}×",
            seconds(runs, ours[0]),
        ]
        for name, runs in found.items()
    ]
    table = tables.table([*header, "Datapoints", "Screened", "Cheaper", "CPU s"], rows)
    precisions = " and ".join(sorted({run["precision"] for runs in found.values() for run in runs}))
    epochs = f"{spec.epochs} epoch{'s' * (spec.epochs > 1)}"
    return f"## {spec.title}\n\n`{workload}`: {spec.measure}, {epochs}, {precisions}.\n\n{table}"


def wall_clock(results: list[Result]) -> str:
    idle = {(run["workload"], run["seed"], run["method"]): run for run in results if run.get("idle")}
    pairs = defaultdict(list)
    for (workload, seed, method), ours in idle.items():
        if method == "default" and (full := idle.get((workload, seed, "full"))):
            pairs[WORKLOADS[workload].title, ours["precision"], str(ours["threads"])].append((full, ours))
    rows = []
    for names, runs in pairs.items():
        before, after = (fmean(run["wall_seconds"] for run in arm) for arm in zip(*runs, strict=True))
        rows.append([*names, str(len(runs)), f"{before:.0f}", f"{after:.0f}", f"{before / after:.2f}×"])
    table = tables.table(["Workload", "Precision", "Threads", "Seeds", "Trainer, s", "PDDTrainer, s", "Faster"], rows)
    note = "Run with `--idle` on an otherwise idle virtual machine, whose speed varies by up to a third between runs."
    return f"## Wall-clock time\n\n{note}\n\n{table}"


def write(results: list[Result], path: Path) -> None:
    measured = [w for w in WORKLOADS if runs_of(results, w, "full") and runs_of(results, w, "default")]
    sections = (section(results, workload) for workload in measured)
    write_page(path, "The rules, side by side", KEY, wall_clock(results), *sections)
