"""The rule benchmark's tables and figure."""

import json
from itertools import groupby
from pathlib import Path
from statistics import fmean, stdev

import numpy as np
from matplotlib.figure import Figure

from hf_pdd.runner.compare import markdown_table

from .markdown import write_page
from .plan import PEERS, WITH_PEERS, Result, best_candidate, candidates, our_cost, runs_of
from .workloads import WORKLOADS

PLOTTED = "fashion"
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
full run's datapoints by the row's. Runs are in bf16 on a processor that has it, so CPU seconds compare only within one
precision. They are rough, since other jobs shared the machine: [overhead.md](overhead.md) has times from an idle one.
CIFAR-10 is a JPEG copy, so its accuracy is not comparable with published figures.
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
            ", ".join(sorted({run["precision"] for run in runs})),
        ]
        for name, runs in found.items()
    ]
    table = markdown_table([*header, "Datapoints", "Fewer", "CPU s", "Precision"], rows)
    matches = f"\n{matching(results, workload)}" if workload == PLOTTED and ours else ""
    return f"## {spec.title}\n\n`{workload}`: {spec.epochs} epochs.\n\n{table}{matches}"


def curve(results: list[Result], workload: str, method: str) -> list[tuple[float, float]]:
    """A method's mean datapoints and score in each of its arms, the cheapest first."""
    own = (runs for runs in arms(results, workload).values() if runs[0]["method"] == method)
    return sorted((mean(runs, "datapoints"), mean(runs, "score")) for runs in own)


def cost_to_reach(points: list[tuple[float, float]], score: float) -> float | None:
    """Where the line through `points` first reaches `score`."""
    for before, (cost, reached) in zip([None, *points], points, strict=False):
        if reached >= score:
            return cost if before is None else float(np.interp(score, (before[1], reached), (before[0], cost)))
    return None


def matching(results: list[Result], workload: str) -> str:
    ours, rows = runs_of(results, workload, "default"), []
    for method in ("control", *PEERS, "paper"):
        if points := curve(results, workload, method):
            cost = cost_to_reach(points, mean(ours, "score"))
            over, cost = ("", cost) if cost else ("over ", points[-1][0])
            rows.append(
                [NAMES[method], f"{over}{round(cost, -4):,.0f}", f"{over}{cost / mean(ours, 'datapoints'):.1f}×"]
            )
    table = markdown_table(["Method", "Datapoints", "Of the default's"], rows)
    return f"What each needs to match the default's score, read off straight lines between its rows above:\n\n{table}"


def draw(results: list[Result], path: Path) -> None:
    figure = Figure(figsize=(7, 4), layout="constrained")
    full, axes = runs_of(results, PLOTTED, "full"), figure.subplots()
    axes.axhline(mean(full, "score"), color="black", linewidth=0.8, linestyle=":", label=NAMES["full"])
    for method in list(NAMES)[1:]:
        if points := [(100 * x / mean(full, "datapoints"), y) for x, y in curve(results, PLOTTED, method)]:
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
    if PLOTTED in measured:
        draw(results, path.with_suffix(".png"))
