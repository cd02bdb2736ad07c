"""One training run: opens each round, follows progress through it, and closes it."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np
from accelerate.utils import broadcast_object_list, gather_object

from ..config import PDDConfig
from ..selection.budget import allowance, ration
from ..selection.history import History, RoundRecord
from ..selection.rule import KeepAll, Selection
from ..selection.selector import Selector
from .batches import Round, cut, even_out, refill
from .feed import Feed
from .metric import build_scorer
from .observer import Observer, Readings, merge
from .recognise import class_names
from .step import Findings

T = TypeVar("T")


class Run:
    """Every process holds the same `Run`; only the readings of the open round differ."""

    def __init__(
        self, config: PDDConfig, feed: Feed, findings: Findings, round_steps: int, full_steps: int, seed: int
    ) -> None:
        self.config, self.feed, self.seed = config, feed, seed
        self.round_steps, self.full_steps = round_steps, full_steps
        self.rounds = -(-full_steps // round_steps)
        self.num_rows = len(feed.fetcher.dataset)
        self.rule = config.build_rule()
        self.observer = Observer(findings, self.rule.weighted, self.rule.fading)
        self.history = History(settings=config.resolved())
        self.selector: Selector | None = None
        self.number = 1
        """The open round, or else the next."""
        self.position = 0
        """Progress, in the steps of a full run."""
        self.selection: Selection | None = None
        """What the next round trains on; `None` for all rows."""
        self.round: Round | None = None
        self.stopped = False

    @property
    def over(self) -> bool:
        return self.stopped or self.position >= self.full_steps

    @property
    def datapoints(self) -> int:
        """Spent so far, the open round included."""
        current = 0 if self.round is None else self.round.offset + self.round.cursor(self.feed.geometry)
        return self.history.datapoints + current

    def begin_selecting(self) -> Selector:
        """Set up what had to wait for the task and the number of classes."""
        if self.selector is None:
            findings = self.observer.findings
            assert findings.task is not None
            classes, many = findings.task.num_classes, findings.task.many_classes
            scorer = build_scorer(self.config.metric, classes, many)
            self.selector = Selector(self.rule, self.num_rows, classes, self.rounds, self.seed, scorer, many)
            self.history.task = findings.task.name
            self.history.class_names = class_names(findings.model, self.feed.fetcher.dataset, findings.keys, classes)
        return self.selector

    def open_round(self) -> Round:
        """Lay out the next round, unless a checkpoint left one open, and hand it to the feed."""
        if self.round is None:
            self.round, self.selection = self._lay_out(), None
        self.feed.load(self.round, self.number - 1, self.seed)
        return self.round

    def advance(self) -> None:
        """After an optimizer step."""
        assert self.round is not None
        geometry = self.feed.geometry
        self.position = min(self.round.position(geometry), self.full_steps)
        if self.round.done == self.round.batches(geometry):
            self.close_round()

    def close_round(self) -> None:
        """Bring the processes' readings together, and let the main one ask the rule."""
        assert self.round is not None
        selector, readings = self.begin_selecting(), self.gather_readings()
        if not readings:
            raise RuntimeError(f"PDD saw no logits in round {self.number}: every step skipped the model's forward.")
        real = ~readings["padding"]
        readings = {name: values if name == "cells" else values[real] for name, values in readings.items()}
        latest = selector.observe(readings)

        def decide() -> tuple[RoundRecord, Selection, dict[str, np.ndarray]]:
            rows, judged = readings["row"][latest], readings["judged"][latest]
            budget, share = self.config.budget, None
            if budget is not None:
                share = self._allowance(budget, self.history.datapoints + len(real))[0] / self.history.round_datapoints
            return *selector.decide(self.number, rows, judged, len(real), share), selector.memory

        record, self.selection, selector.memory = self._on_main(decide)
        self.history.records.append(record)
        self.history.class_sizes = selector.class_sizes().tolist()
        self.round, self.observer.readings, self.number = None, [], self.number + 1
        self.stopped = not len(self.selection.rows)

    def finish(self) -> None:
        """Record a round that the end of training cut short. Checkpoints keep it open, so a longer run can go on."""
        if not self.over:
            # A callback ended the run, as it would have ended a full one: the rest is not PDD's saving.
            self.history.full_datapoints = self._plain_cost(self.position)
        if self.round is not None:
            self.close_round()
        self.history.finished = True

    def gather_readings(self) -> Readings:
        readings = {} if self.round is None else self.observer.flush(self.round)
        return merge(gather_object([readings])) if self.feed.geometry.processes > 1 else readings

    def epoch(self) -> float:
        """Progress in rounds."""
        if self.round is None:
            return self.position / self.round_steps
        share = self.round.done / self.round.batches(self.feed.geometry)
        return (self.round.start + (self.round.end - self.round.start) * share) / self.round_steps

    def steps_left(self) -> int:
        """Real steps to the end, if later rounds are the size of the latest one. 0 only when the run is over."""
        if self.over:
            return 0
        left = self.full_steps - self.position
        if self.round is None:
            kept = self.num_rows if self.selection is None else len(self.selection.rows)
            return -(-left * kept // self.num_rows)
        taken, steps = self.round.steps(self.feed.geometry)
        return max(1, -(-(self.full_steps - self.round.start) * steps // (self.round.end - self.round.start)) - taken)

    def batch_sizes(self, count: int, limits: np.ndarray | None = None) -> list[int]:
        geometry = self.feed.geometry
        return even_out(cut(count, geometry.batch_size) if limits is None else refill(limits), geometry)

    def _lay_out(self) -> Round:
        geometry, budget = self.feed.geometry, self.config.budget
        if (length := len(self.feed.fetcher.dataset)) != self.num_rows:
            raise ValueError(
                f"The train data set went from {self.num_rows} to {length} rows during training. PDD remembers rows "
                "by number, so keep the data set fixed and let a sampler choose from it."
            )
        rows, sizes = self.feed.draw(self.number - 1)
        self._size_full_run(len(rows))
        start = self.position - self.position % self.round_steps
        end = start + self.round_steps

        if self.selection is not None and self.rule.ordered and self.feed.shuffles:
            rows = self.selection.rows
        keep, weights = self._kept(rows)
        if budget is not None:
            start, end = self.position, min(end, self.full_steps)
            end = self._hold_to(budget, rows, keep, end)
        if isinstance(self.rule, KeepAll) and budget is None and geometry.processes == 1:
            # Only observing: the batches are exactly Trainer's, even a last one of one row.
            batches = [size for size in sizes.tolist() if size == geometry.batch_size or not geometry.drop_last]
        else:
            batches = self.batch_sizes(int(keep.sum()), None if self.feed.uniform else np.repeat(sizes, sizes)[keep])
        round_ = Round.lay_out(rows[keep], None if weights is None else weights[keep], batches, start, end)

        if self.position > start:
            # A plain Trainer's checkpoint from the middle of an epoch.
            steps = (self.position - start) * round_.steps(geometry)[1] // self.round_steps
            round_.done = steps * geometry.accumulation
        return round_

    def _kept(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
        """Which of a full epoch's draws the selection keeps, and their weights."""
        if self.selection is None:
            return np.ones(len(rows), bool), None
        by_row = np.full(self.num_rows, np.nan, np.float32)
        by_row[self.selection.rows] = 1 if self.selection.weights is None else self.selection.weights
        weights = by_row[rows]
        keep = ~np.isnan(weights)
        if not keep.any():
            # A sampler that skips rows has missed every kept one. A round needs a step.
            return np.arange(len(rows)) < self.feed.geometry.batch_size, None
        return keep, None if self.selection.weights is None else weights

    def _size_full_run(self, draws: int) -> None:
        geometry = self.feed.geometry
        step = geometry.batch_size * geometry.processes
        self.history.round_datapoints = max(step, draws - draws % step) if geometry.drop_last else draws
        self.history.full_datapoints = self._plain_cost(self.full_steps)
        if self.selector is None:
            self.history.earlier_datapoints = self._plain_cost(self.position)

    def _plain_cost(self, steps: int) -> int:
        """The datapoints in a full run's first `steps`."""
        geometry, size = self.feed.geometry, self.history.round_datapoints
        rounds, rest = divmod(steps, self.round_steps)
        return rounds * size + min(size, rest * geometry.batch_size * geometry.processes * geometry.accumulation)

    def _allowance(self, budget: float, spent: int) -> tuple[int, bool]:
        """The most datapoints for the next round, and whether it must be the last."""
        geometry, history = self.feed.geometry, self.history
        left = max(int(budget * history.full_datapoints + 1e-6) - spent, 0)
        rounds_left = (self.full_steps - self.position) / self.round_steps
        # Padding counts too, and never takes a round past a multiple of this.
        unit = geometry.smallest_batch * geometry.processes
        return allowance(left, rounds_left, history.round_datapoints, self.selector is None, unit)

    def _hold_to(self, budget: float, rows: np.ndarray, keep: np.ndarray, end: int) -> int:
        """Thin `keep` to what the budget allows this round, and return where in the schedule the round ends."""
        most, last = self._allowance(budget, self.history.datapoints)
        if not most:
            raise ValueError(
                f"budget={budget} of a full run's {self.history.full_datapoints} datapoints leaves too few for "
                "a step. Raise the budget."
            )
        if keep.sum() > most:
            unseen = np.ones(keep.sum(), bool) if self.selector is None else ~self.selector.table.judged[rows[keep]]
            keep[keep] = ration(unseen, most, np.random.default_rng([self.seed, self.number, 1]))
        return self.full_steps if last else end

    def _on_main(self, function: Callable[[], T]) -> T:
        """Run `function` in the main process, and give every process its result, or its error."""
        if self.feed.geometry.processes == 1:
            return function()
        outcome: list[Any] = [None]
        if self.feed.accelerator.is_main_process:
            try:
                outcome = [function()]
            except Exception as error:
                broadcast_object_list([RuntimeError(f"The main process failed to close the round: {error!r}")])
                raise
        if isinstance(result := broadcast_object_list(outcome)[0], RuntimeError):
            raise result
        return result

    def reshape_round(self, trained: int) -> None:
        """Cut the open round's rows from `trained` on into batches of today's geometry."""
        assert self.round is not None
        old, geometry = self.round, self.feed.geometry
        rows = old.rows[trained : old.real]
        if not len(rows):
            rows = old.rows[old.real - 1 : old.real]  # Only padding was left; repeat a row.
        weights = None if old.weights is None else old.weights[old.real - len(rows) : old.real]
        new = Round.lay_out(rows, weights, self.batch_sizes(len(rows)), self.position, old.end)
        # The scheduler moves at least one step for each real one, so it must have room for them all.
        self.position = max(0, min(self.position, old.end - new.steps(geometry)[1]))
        self.round = replace(new, start=self.position, offset=old.offset + trained)
