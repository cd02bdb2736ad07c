"""Which trials the rule benchmark runs. Later ones depend on the results of earlier ones."""

from collections.abc import Iterator
from statistics import fmean
from typing import Any

from .trial import Trial
from .workloads import WORKLOADS

Result = dict[str, Any]

WITH_PEERS = ("fashion", "cifar", "banking")
PEERS = ("infobatch", "orderdp")


def runs_of(
    results: list[Result], workload: str, method: str, settings: dict[str, float] | None = None
) -> list[Result]:
    wanted = {"workload": workload, "method": method, "settings": settings or {}}
    return sorted((result for result in results if wanted.items() <= result.items()), key=lambda run: run["seed"])


def our_cost(results: list[Result], workload: str) -> float | None:
    """The default rule's mean share of a full run, once all its seeds are in."""
    ours, full = runs_of(results, workload, "default"), runs_of(results, workload, "full")
    if len(ours) < len(WORKLOADS[workload].seeds) or not full:
        return None
    return round(fmean(run["datapoints"] for run in ours) / full[0]["datapoints"], 3)


def candidates(workload: str, method: str, cost: float) -> list[dict[str, float]]:
    """Settings with which a peer spends `cost`."""
    if method == "infobatch":
        # It has no setting for its cost, so the budget thins its rounds at random.
        return [{"drop": drop, "budget": cost} for drop in (0.5, 0.8)]
    epochs = WORKLOADS[workload].epochs
    kept = (cost * epochs - 1) / (epochs - 1)
    # How much of the thinning goes by loss, and how much by chance.
    return [{"pool": round(kept ** (1 - by_loss), 3), "top": round(kept**by_loss, 3)} for by_loss in (0.4, 0.7)]


def best_candidate(results: list[Result], workload: str, method: str, cost: float) -> int | None:
    """The candidate with the best validation score on the first seed, once all have run."""
    tried = [runs_of(results, workload, method, settings) for settings in candidates(workload, method, cost)]
    return max(range(len(tried)), key=lambda i: tried[i][0]["validation"]["score"]) if all(tried) else None


def trials(results: list[Result]) -> Iterator[Trial]:
    """All trials that can be named so far, the most important first."""

    def seeds(workload: str, method: str, **settings: float) -> list[Trial]:
        return [Trial(workload, method, seed, settings) for seed in WORKLOADS[workload].seeds]

    costs = {workload: cost for workload in WORKLOADS if (cost := our_cost(results, workload))}
    for workload in WORKLOADS:
        yield from seeds(workload, "default") + seeds(workload, "full")
        if workload in costs:
            yield from seeds(workload, "control", budget=costs[workload])

    for workload in WITH_PEERS:
        for method in PEERS if workload in costs else ():
            options = candidates(workload, method, costs[workload])
            yield from (Trial(workload, method, 0, settings) for settings in options)
            if (best := best_candidate(results, workload, method, costs[workload])) is not None:
                yield from seeds(workload, method, **options[best])
    for method in (*PEERS, "paper"):
        yield from seeds("fashion", method)

    # The figure's other costs take one seed each.
    if cost := costs.get("fashion"):
        yield from (Trial("fashion", "default", 0, {"budget": budget}) for budget in (0.15, 0.22))
        yield from (Trial("fashion", "control", 0, {"budget": budget}) for budget in (0.15, 0.22, 0.5, 0.7))
        yield from (Trial("fashion", "paper", 0, {"threshold": threshold}) for threshold in (0.9, 0.95))
        for method in PEERS:
            if (best := best_candidate(results, "fashion", method, cost)) is not None:
                yield Trial("fashion", method, 0, candidates("fashion", method, 0.48)[best])
    rest = [trial for workload in WITH_PEERS[1:] for method in (*PEERS, "paper") for trial in seeds(workload, method)]
    yield from sorted(rest, key=lambda trial: trial.seed)
