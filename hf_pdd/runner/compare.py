"""What PDD is worth on some data: a full run, PDD, and a plain run of PDD's cost."""

import logging
import math
import statistics
from collections.abc import Sequence
from dataclasses import fields
from typing import Any

from ..config import PDDConfig
from ..report.tables import table
from ..selection.history import total_cost
from . import output
from .run import Run
from .settings import Settings
from .workload import Workload

logger = logging.getLogger(__name__)

Results = dict[str, Any]
ARMS = {"full": "Full run", "control": "Control (shorter schedule)", "pdd": "PDD"}


def run_once(settings: Settings, workload: Workload, plain: bool = False) -> Results:
    """Run, unless the folder already holds this run's results."""
    if not (results := output.finished_results(settings)):
        return Run(settings, workload, plain).train()
    if results["data_digest"] != workload.digest() or results.get("input_digest") not in (
        None,
        workload.input_digest(),
    ):
        raise FileExistsError(f"{settings.output_dir} holds a run on other data. {output.ADVICE}")
    logger.info(f"Reusing the finished run in {settings.output_dir}.")
    return results


def without_pdd(settings: Settings) -> Settings:
    plain = {"rule": "none", "hub_token": None}  # a plain Trainer would save the token
    return settings.but(**{field.name: None for field in fields(PDDConfig)} | plain)


def cost_of(results: Results) -> float:
    return total_cost(results["datapoints"], results.get("pdd_screened", 0))


def control_of(full: Settings, full_results: Results, datapoints: float) -> Settings:
    """The full run's settings, with its whole schedule squeezed into `datapoints`."""
    share = datapoints / full_results["datapoints"]
    changes: dict[str, Any] = {"max_steps": math.ceil(share * full_results["steps"])}
    if (warmup := full.values.get("warmup_steps") or 0) >= 1:  # below 1 it is a share already
        changes["warmup_steps"] = math.ceil(share * warmup)
    return full.but(**changes)


def compare_arms(settings: Settings, workload: Workload, seeds: Sequence[int]) -> dict[str, list[Results]]:
    """Each arm's results, seed by seed. The runs go into subfolders of `output_dir`."""
    if not settings.values.get("load_best_model_at_end") and "eval_strategy" not in settings.given:
        # The arms have different numbers of rounds, so evaluating after each would skew their times.
        settings = settings.but(eval_strategy="no")
    results: dict[str, list[Results]] = {arm: [] for arm in ARMS}
    for seed in seeds:
        arms = {arm: settings.but(seed=seed, output_dir=str(settings.output_dir / f"{arm}-{seed}")) for arm in ARMS}
        pdd = run_once(arms["pdd"], workload)
        full = run_once(without_pdd(arms["full"]), workload, plain=True)
        control = run_once(control_of(without_pdd(arms["control"]), full, cost_of(pdd)), workload, plain=True)
        for arm, result in (("full", full), ("control", control), ("pdd", pdd)):
            results[arm].append(result)
    return results


def comparison_table(results: dict[str, list[Results]]) -> str:
    def mean(arm: str, name: str) -> float:
        return statistics.fmean(run[name] for run in results[arm])

    rows = []
    for arm, runs in results.items():
        accuracy = f"{100 * mean(arm, 'eval_accuracy'):.2f}%"
        if len(runs) > 1:
            accuracy += f" ± {100 * statistics.stdev(run['eval_accuracy'] for run in runs):.2f}"
        share = statistics.fmean(map(cost_of, runs)) / mean("full", "datapoints")
        screened = f"{statistics.fmean(run.get('pdd_screened', 0) for run in runs):,.0f}"
        # A resumed run knows only the time since it resumed.
        time = "interrupted" if any(run["resumed"] for run in runs) else f"{mean(arm, 'train_runtime'):,.1f} s"
        rows.append([ARMS[arm], accuracy, f"{mean(arm, 'datapoints'):,.0f}", screened, f"{share:.0%}", time])
    return table(["Run", "Accuracy", "Datapoints", "Screened", "Of a full run", "Time"], rows)


def verdict(results: dict[str, list[Results]], eval_rows: int) -> str:
    """A gap counts only beyond two standard errors, from the evaluation rows and, with several, from the seeds."""
    share = statistics.fmean(map(cost_of, results["pdd"])) / statistics.fmean(map(cost_of, results["full"]))
    if share > 0.97:
        return "Verdict: PDD dropped next to nothing here, so any gap in accuracy is chance."
    sentences = []
    for arm, name in (("full", "the full run"), ("control", "the control")):
        pairs = [(a["eval_accuracy"], b["eval_accuracy"]) for a, b in zip(results["pdd"], results[arm], strict=True)]
        gaps = [ours - theirs for ours, theirs in pairs]
        # Two models disagree on at most the rows that either gets wrong.
        of_rows = (statistics.fmean(2 - ours - theirs for ours, theirs in pairs) + 1 / eval_rows) / eval_rows
        noise = 2 * math.sqrt(of_rows + (statistics.variance(gaps) / len(gaps) if len(gaps) > 1 else 0))
        gap = statistics.fmean(gaps)
        outcome = "cannot be told from" if abs(gap) <= noise else "is ahead of" if gap > 0 else "is behind"
        sentences.append(f"{outcome} {name} ({100 * gap:+.2f} ± {100 * noise:.2f} points)")
    advice = " One seed leaves out the noise of training: add --seeds 1 2 3." if len(results["pdd"]) == 1 else ""
    return f"Verdict: at {share:.0%} of a full run's cost, PDD's accuracy {', and '.join(sentences)}.{advice}"
