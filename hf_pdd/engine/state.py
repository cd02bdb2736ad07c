"""Everything that a run remembers. Every process holds the same; only the rule's memory is the main one's alone."""

from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np

from ..config import PDDConfig
from ..selection.history import History, total_cost
from ..selection.rule import Selection
from ..selection.selector import Selector
from ..tasks import TASK_TYPES, Task
from .batches import BatchLayout, Window
from .metric import build_scorer

_START_AFRESH = "or start a new run from the checkpoint's weights"


@dataclass
class Progress:
    """The part of the state that is stored as JSON."""

    position: int = 0
    """Steps of the full run that have passed."""
    number: int = 1
    """The open round, or else the next."""
    stopped: bool = False
    """The rule has ended training, so every further step is idle."""
    datapoints: int = 0
    screened: int = 0
    """Rows of the open round: trained on in its closed windows, and screened."""
    allowance: float = 0.0
    """Under a budget, what the open round may spend."""
    merged: float = 1.0
    """`Window.merged` of the latest decision."""
    steps_made_up: float = 0.0
    """Idle steps that merged steps have made up for."""
    cost_correction: int = 0
    """How much more a full run's earlier epochs drew than they would at the latest one's size."""
    blind: str | None = None
    """Why no row's difficulty can be trusted."""
    screening_cost: float | None = None
    """A screened row's share of a trained one's time; `None` where there is no screening."""
    screen_failed: bool = False
    row_bytes: int = 0
    heads: list[str] = field(default_factory=list)
    formula: list[str] | None = None
    """As for `Screener`."""
    widths: list[int] | None = field(default_factory=list)
    """At which the model has been seen to ignore the padding. `None` if it does not, or gets no text."""
    client: dict[str, Any] = field(default_factory=dict)
    """Values that the engine's caller keeps with the run."""


class RunState:
    """The run has `full_steps` steps, `round_steps` in each round, whatever it drops."""

    def __init__(
        self,
        config: PDDConfig,
        num_rows: int,
        layout: BatchLayout,
        round_steps: int,
        full_steps: int,
        seed: int,
        fixed_rows: bool,
        batch_norm: bool,
    ) -> None:
        self.config, self.rule, self.num_rows, self.layout = config, config.build_rule(), num_rows, layout
        self.round_steps, self.full_steps, self.rounds = round_steps, full_steps, -(-full_steps // round_steps)
        self.seed, self.fixed_rows, self.batch_norm = seed, fixed_rows, batch_norm
        self.progress, self.history = Progress(), History(settings=config.resolved())
        self.task: Task | None = None
        self.selector: Selector | None = None
        self.selection: Selection | None = None
        """The rule's decision about the next round; `None` for all rows."""
        self.queue: Window | None = None
        """In a round, its steps and rows that no window has taken yet."""
        self.windows: list[Window] = []
        """The open window, and the next if it was planned ahead."""

    @property
    def in_round(self) -> bool:
        return self.queue is not None

    @property
    def round_datapoints(self) -> int:
        """Rows trained on so far in the open round."""
        return self.progress.datapoints + sum(window.cursor(self.layout) for window in self.windows)

    @property
    def round_commitments(self) -> float:
        """The open round's cost, once its planned windows have run."""
        planned = sum(len(window.rows) for window in self.windows)
        return total_cost(self.progress.datapoints, self.progress.screened) + planned

    def plain_cost(self, steps: int) -> int:
        """The datapoints in a full run's first `steps`."""
        size = self.history.round_datapoints
        return self.progress.cost_correction + self.layout.plain_cost(steps, size, self.round_steps)

    def size_full_run(self, draws: int) -> None:
        """Note what a full run costs, given the rows that the sampler draws for an epoch."""
        before = self.history.round_datapoints
        size = self.history.round_datapoints = self.layout.epoch_rows(draws)
        self.progress.cost_correction += self.progress.position // self.round_steps * (before - size) if before else 0
        self.history.full_datapoints = self.plain_cost(self.full_steps)
        if self.selector is None:
            self.history.earlier_datapoints = self.plain_cost(self.progress.position)

    def set_task(self, task: Task) -> Selector:
        """Set up what had to wait for the number of classes."""
        # Without classes, all rows are one group, scored by the share that is right.
        scorer = build_scorer(self.config.metric, task.num_classes, task.many_classes) if task.num_classes else None
        self.task, self.history.task = task, task.name
        self.selector = Selector(
            self.rule,
            self.num_rows,
            task.num_classes,
            self.rounds,
            self.seed,
            scorer,
            task.many_classes,
            self.history.settings["metric"] if task.num_classes else "recall",
            self.fixed_rows,
            self.batch_norm,
        )
        return self.selector

    def state_dict(self) -> dict[str, Any]:
        """Nested dicts of arrays, and of JSON values under `facts`."""
        facts = {
            "history": self.history.to_json(),
            "progress": asdict(self.progress),
            "task": self.task and asdict(self.task),
            "layout": asdict(self.layout),
            "num_rows": self.num_rows,
            "round_steps": self.round_steps,
        }
        return {
            "facts": facts,
            "selector": self.selector.state_dict() if self.selector else {},
            "selection": {"rows": self.selection.rows, "weights": self.selection.weights} if self.selection else {},
            "queue": vars(self.queue) if self.queue else {},
            "windows": {str(index): vars(window) for index, window in enumerate(self.windows)},
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Steps and batches stay as they were saved, even if today's are of another size."""
        facts, history = state["facts"], History.from_json(state["facts"]["history"])
        before = {**history.settings, "task": history.task}
        now = {**self.history.settings, "task": self.config.task or history.task}
        names = ["rule"] if before["rule"] != now["rule"] else sorted(before.keys() | now.keys())
        if changes := [f"{n} from {before.get(n)!r} to {now.get(n)!r}" for n in names if before.get(n) != now.get(n)]:
            raise ValueError(
                f"PDDConfig has changed since the checkpoint: {', '.join(changes)}. Change it back, {_START_AFRESH}."
            )
        if self.num_rows != facts["num_rows"]:
            raise changed_data(f"it had {facts['num_rows']} rows and has {self.num_rows}")
        self.progress, self.history, history.finished = Progress(**facts["progress"]), history, False
        if history.task is not None:
            self.set_task(TASK_TYPES[history.task](**facts["task"])).load_state_dict(state["selector"])
        self.selection = Selection(**state["selection"]) if "selection" in state else None
        self.queue = _window(state["queue"]) if "queue" in state else None
        self.windows = [_window(values) for _, values in sorted(state.get("windows", {}).items())]


def changed_data(how: str) -> ValueError:
    return ValueError(
        f"The train data set has changed since the checkpoint: {how}. PDD remembers rows by number, so restore the "
        f"data set, {_START_AFRESH}."
    )


def _window(stored: dict[str, Any]) -> Window:
    return Window(**{name: value if np.ndim(value) else np.asarray(value).item() for name, value in stored.items()})  # type: ignore[arg-type]
