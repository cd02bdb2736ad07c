"""Which trials the rule benchmark runs. Later ones depend on the results of earlier ones."""

from collections.abc import Iterator
from typing import Any

from hf_pdd.selection.history import total_cost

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


def cost_of(run: Result) -> float:
    return total_cost(run["datapoints"], run["screened"])


def our_cost(results: list[Result], workload: str) -> float | None:
    """The default rule's share of a full run, on the first seed."""
    ours, full = runs_of(results, workload, "default"), runs_of(results, workload, "full")
    return round(cost_of(ours[0]) / cost_of(full[0]), 3) if ours and full else None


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

    rest = [trial for workload in WITH_PEERS[1:] for method in (*PEERS, "paper") for trial in seeds(workload, method)]
    yield from sorted(rest, key=lambda trial: trial.seed)
