"""What a run tells its user and its trackers."""

import numpy as np

from ..selection.history import History
from ..selection.rule import KeepAll, WindowRule
from .state import RunState

UNSEEN_TERM = "a term of the loss does not pass through the model's outputs, so a row's difficulty cannot be told"
UNSEEN_BACKWARD = "the training step does not call accelerator.backward, so its loss cannot be seen"
HEAVY_CLASS = "one row's class weight outweighs a whole batch, so other batches would shift the balance of classes"
NO_CLASSES = "the model's output is not class scores"
MIXED_ROWS = "the loss sets the rows of a batch against one another"
CHANGED_ROWS = "PDD: the train data set's rows have changed, so all that was known about them is forgotten."
TRIMMING = "PDD: the model ignores its padding, so spare columns are cut where that is safe. screen=False keeps them."
_LITTLE = 0.8  # past this share of a full run, the last line says why


def opening_line(state: RunState, blind: str | None, unmerged: str | None, no_screen: str | None) -> str:
    """`blind` says why difficulty cannot be trusted. `unmerged` names an optimizer whose steps cannot be merged."""
    settings, rule, rounds = dict(state.history.settings), state.rule, state.rounds
    name = settings.pop("rule")
    if state.task and not state.task.num_classes:
        del settings["metric"]
    details = ", ".join(f"{key}={value}" for key, value in settings.items() if value is not None)
    task = f" ({state.task.name})" if state.task and state.task.name != "no_classes" else ""
    details = details and f" ({details})"
    line = f"PDD: rule {name!r}{details}, up to {_count(rounds, 'round')} over {state.num_rows:,} rows{task}."
    if blind:
        outcome = "drops no row" if state.config.budget is None else "meets the budget with random rows"
        return f"{line} It {outcome}: {blind}."
    if state.config.budget is None and isinstance(rule, KeepAll):
        return f"{line} It only observes."
    if state.config.budget is None and rule.full_rounds >= rounds:
        fix = "Raise num_train_epochs" + (" or lower warmup_rounds" if getattr(rule, "warmup_rounds", 0) else "")
        return f"{line} It cannot act in this run: it drops nothing before round {rule.full_rounds + 1}. {fix}."
    if unmerged:
        line += f" Steps are not merged: that needs SGD or the Adam family, and {unmerged} is left as it is."
    if no_screen and isinstance(rule, WindowRule) and state.config.screen is None and state.config.budget is None:
        line += f" It does not screen, so it cannot save in the first epoch: {no_screen}."
    return line


def round_line(history: History, rounds: int) -> str:
    record = history[-1]
    weakest = ", ".join(f"{name!r} {score:.2f}" for name, score in history.hardest_classes(3))
    screened = f" and {record.screened:,} screened" if record.screened else ""
    line = (
        f"PDD round {record.round}/{rounds}: {record.datapoints:,} rows trained on{screened} "
        f"({record.cost / history.round_datapoints:.0%})"
    )
    if not weakest:
        return line
    classes = np.count_nonzero(history.class_sizes)
    if isinstance(threshold := history.settings.get("threshold"), int | float):
        line += f", {sum(score > threshold for score in record.scores)}/{classes} classes above {threshold:g}"
    elif record.learned_classes:
        line += f", {len(record.learned_classes)}/{classes} classes learned"
    return f"{line}; weakest {history.settings['metric']}: {weakest}"


def closing_line(state: RunState) -> str:
    history = state.history
    screened = f" and {history.screened:,} screened rows (a third each)" if history.screened else ""
    share = history.cost / max(history.full_datapoints, 1)
    line = (
        f"PDD: {history.datapoints:,} datapoints{screened} in {_count(len(history), 'round')}, "
        f"{share:.1%} of a full run's {history.full_datapoints:,}."
    )
    tried = isinstance(state.rule, WindowRule) and state.config.budget is None and history and not state.progress.blind
    # Not "nothing": less padding can still have saved time.
    saved = "few datapoints" if share < 1 else "no datapoints"
    return f"{line} It saved {saved} because {_why_so_little(state)}." if tried and share > _LITTLE else line


def _why_so_little(state: RunState) -> str:
    history, sizes = state.history, np.array(state.history.class_sizes)
    threshold = history.settings.get("threshold", 0)
    below = np.mean([np.array(record.scores) <= threshold for record in history], axis=0)
    if history.screened > history.datapoints and history.cost > history.full_datapoints:
        return "its screening cost more than it spared"
    if history.datapoints <= _LITTLE * history.full_datapoints and history.cost < history.full_datapoints:
        return "its screening cost much of what it spared"
    if sizes.any() and below @ sizes > 0.4 * sizes.sum():
        return "for much of the run, most rows' classes were below the threshold, and such rows are all kept"
    if sizes.any() and np.median(sizes[sizes > 0]) < 32:
        return "its classes are small, and small classes are kept nearly whole"
    if not sizes.any() and state.selector and state.selector.running["last_scores"][0] <= threshold:
        return "the model gets too few rows right"
    if len(history) == 1 and not history.screened:
        return "only screening can save in a single round, and none was done"
    return "few rows had much smaller gradients than the rest"


def scalars(state: RunState) -> dict[str, float]:
    """For log entries. Scores and the loss over all rows date from the last round's end."""
    history, number, rows = state.history, state.progress.number, state.round_datapoints
    # At a round's last step it is already closed, and the entry is about that round.
    if not state.in_round and history:
        number, rows = history[-1].round, history[-1].datapoints
    values: dict[str, float] = {
        "pdd/round": number,
        "pdd/rows": rows,
        "pdd/datapoints": history.datapoints + state.round_datapoints,
        "pdd/screened": history.screened + state.progress.screened,
    }
    if history and any(history.class_sizes):
        record = history[-1]
        scores = np.array(record.scores)[np.flatnonzero(history.class_sizes)]
        values["pdd/learned_classes"] = len(record.learned_classes)
        values["pdd/mean_score"], values["pdd/min_score"] = float(scores.mean()), float(scores.min())
        if record.loss is not None:
            values["pdd/loss_all_rows"] = record.loss
    return values


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"
