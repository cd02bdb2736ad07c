"""Which trials the rule benchmark runs. Later ones depend on the results of earlier ones."""

from collections.abc import Iterator
from typing import Any

from hf_pdd.selection.history import total_cost

from .peers import PEERS
from .trial import Trial
from .workloads import WORKLOADS

Result = dict[str, Any]

WITH_PEERS = ("dbpedia", "agnews", "eurosat", "sst2", "dbpedia_whole", "fashion", "cifar", "banking")
# Each peer's settings, from its own defaults to far cheaper ones.
LADDERS: dict[str, list[dict[str, float]]] = {
    "infobatch": [{}, {"drop": 0.8}, {"drop": 0.8, "epochs": 0.67}],
    "orderdp": [{}, {"pool": 0.9, "top": 0.5}, {"pool": 0.6, "top": 0.7}, {"pool": 0.7, "top": 0.4}],
    "selective": [{}, {"beta": 2}, {"beta": 4}],
}
HIGHER_RATE = {"rate": 1.5}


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


def trials(results: list[Result]) -> Iterator[Trial]:
    """All trials that can be named so far, the most important first."""

    def seeds(workload: str, method: str, **settings: float) -> list[Trial]:
        return [Trial(workload, method, seed, settings) for seed in WORKLOADS[workload].seeds]

    for workload in WORKLOADS:
        yield from seeds(workload, "default") + seeds(workload, "full")
    later = []
    for workload in WORKLOADS:
        if (cost := our_cost(results, workload)) and cost < 1:  # otherwise the control is the full run
            later += seeds(workload, "control", budget=cost) + seeds(workload, "control", budget=cost, **HIGHER_RATE)
    # Whether settings reach the saving that the defaults do not.
    later += seeds("to_json", "default", threshold=0.3) + seeds("to_json", "default", budget=0.45)
    # The other peers choose by the last epoch's losses, and one epoch has none.
    later += [trial for settings in LADDERS["selective"] for trial in seeds("sst2_once", "selective", **settings)]
    for workload in WITH_PEERS:
        for method in PEERS:
            for settings in LADDERS[method]:
                later += seeds(workload, method, **settings) + seeds(workload, method, **settings, **HIGHER_RATE)
    later += [trial for workload in WITH_PEERS[-3:] for trial in seeds(workload, "paper")]
    yield from sorted(later, key=lambda trial: (trial.seed, "rate" in trial.settings))
