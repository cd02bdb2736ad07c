"""The rule benchmark's tables and figure."""

import json
from itertools import groupby
from pathlib import Path
from statistics import fmean, stdev

from matplotlib.figure import Figure

from hf_pdd.runner.compare import markdown_table

from .markdown import write_page
from .plan import PEERS, WITH_PEERS, Result, best_candidate, candidates, our_cost, runs_of
from .workloads import WORKLOADS

NAMES = {
    "full": "Full run",
    "default": "PDD, default rule",
    "control": "Control",
    "infobatch": "InfoBatch",
    "orderdp": "OrderDP",
    "paper": "Paper's rule",
}
KEY = """
Scores are on the test split, in percent. Differences are paired by seed, ± one standard error. "Fewer" divides the
full run's datapoints by the row's. CPU seconds are rough, since other jobs shared the machine and can add half as
much again: [overhead.md](overhead.md) has times from an idle one. CIFAR-10 is a JPEG copy, so its accuracy is not
comparable with published figures.
"""


def difference(runs: list[Result], others: list[Result]) -> str:
    by_seed = {run["seed"]: run["test"]["score"] for run in others}
    gaps = [run["test"]["score"] - by_seed[run["seed"]] for run in runs if run["seed"] in by_seed]
    if runs is others or not gaps:
        return ""
    return f"{fmean(gaps):+.2f}" + (f" ± {stdev(gaps) / len(gaps) ** 0.5:.2f}" if len(gaps) > 1 else "")


def mean(runs: list[Result], name: str) -> float:
    return fmean((run | run["test"])[name] for run in runs)


def label(method: str, settings: dict[str, float]) -> str:
    return NAMES[method] + (f" ({', '.join(f'{k} {v}' for k, v in settings.items())})" if settings else "")


def arms(results: list[Result], workload: str) -> dict[str, list[Result]]:
    """Each arm's runs. Candidates that lost on the validation split are left out."""
    losers = []
    if workload in WITH_PEERS and (cost := our_cost(results, workload)):
        for method in PEERS:
            best = best_candidate(results, workload, method, cost)
            losers += [(method, s) for i, s in enumerate(candidates(workload, method, cost)) if i != best]

    def arm(run: Result) -> tuple[int, str]:
        return list(NAMES).index(run["method"]), json.dumps(run["settings"]).strip("{}")

    runs = [r for r in results if r["workload"] == workload and (r["method"], r["settings"]) not in losers]
    groups = [list(group) for _, group in groupby(sorted(runs, key=arm), arm)]
    return {label(group[0]["method"], group[0]["settings"]): group for group in groups}


def section(results: list[Result], workload: str) -> str:
    found, spec = arms(results, workload), WORKLOADS[workload]
    full, ours = found[NAMES["full"]], found.get(NAMES["default"], [])
    extras = (
        {"Worst recall": ("worst_recall", 1), "Log loss": ("log_loss", 4)} if "log_loss" in full[0]["test"] else {}
    )
    header = ["Method", "Seeds", spec.measure[0].upper() + spec.measure[1:], "− full run", "− default", *extras]
    rows = [
        [
            name,
            str(len(runs)),
            f"{mean(runs, 'score'):.2f}",
            difference(runs, full),
            difference(runs, ours),
            *(f"{mean(runs, key):.{digits}f}" for key, digits in extras.values()),
            f"{mean(runs, 'datapoints'):,.0f}",
            f"{mean(full, 'datapoints') / mean(runs, 'datapoints'):.2f}×",
            f"{mean(runs, 'cpu_seconds'):.0f}",
        ]
        for name, runs in found.items()
    ]
    table = markdown_table([*header, "Datapoints", "Fewer", "CPU s"], rows)
    return f"## {spec.title}\n\n`{workload}`: {spec.epochs} epochs.\n\n{table}"


def draw(results: list[Result], path: Path) -> None:
    found, figure = arms(results, "fashion").values(), Figure(figsize=(7, 4), layout="constrained")
    full, axes = runs_of(results, "fashion", "full"), figure.subplots()
    axes.axhline(mean(full, "score"), color="black", linewidth=0.8, linestyle=":", label=NAMES["full"])
    for method in list(NAMES)[1:]:
        points = sorted(
            (100 * mean(runs, "datapoints") / mean(full, "datapoints"), mean(runs, "score"))
            for runs in found
            if runs[0]["method"] == method
        )
        if points:
            axes.plot(
                *zip(*points, strict=True), "o-", label=NAMES[method], linewidth=2.5 if method == "default" else 1
            )
    axes.set(xlabel="Datapoints, % of a full run", ylabel="Test accuracy, %", title="Fashion-MNIST", xlim=(0, 100))
    # The paper's rule can fall many points, which would flatten the rest.
    axes.set_ylim(mean(full, "score") - 2.5, mean(full, "score") + 0.4)
    axes.legend(loc="lower right")
    axes.grid(alpha=0.3)
    figure.savefig(path, dpi=110)


def write(results: list[Result], path: Path) -> None:
    measured = [workload for workload in WORKLOADS if runs_of(results, workload, "full")]
    write_page(path, "The rules, side by side", KEY, *(section(results, workload) for workload in measured))
    if "fashion" in measured:
        draw(results, path.with_suffix(".png"))
