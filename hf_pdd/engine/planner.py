"""Turning the rule's decisions into windows of batches. It changes no progress."""

from dataclasses import dataclass, replace

import numpy as np

from ..selection import budget
from ..selection.history import SCREEN_COST
from ..selection.rule import Candidates, KeepAll, WindowRule
from .batches import Window, batch_sizes, cut, deal
from .merge import MOST_MERGED
from .source import Source
from .state import RunState

# A window holds about this many rows and this many real steps, in at most this many steps.
_WINDOW_ROWS, _REAL_STEPS, _MOST_STEPS = 512, 8, 64
_HIGHEST_FLOOR = 0.5
MOST_HELD_BYTES = 2**29
"""For each process: screened rows are held until they are trained on."""


@dataclass
class Planner:
    state: RunState
    source: Source
    embeddings: bool

    def left(self) -> float:
        """What remains of the budget."""
        state = self.state
        limit = (state.config.budget or 1) * state.history.full_datapoints
        return limit - state.history.cost - state.round_commitments

    def allowance(self) -> float:
        """What a round that starts at the present step may spend."""
        state = self.state
        rounds_left = (state.full_steps - state.progress.position) / state.round_steps
        return budget.allowance(self.left(), rounds_left, state.history.round_datapoints, state.selector is None)

    def whole_round(self, queue: Window) -> Window:
        """The window for a rule that decides a round at a time."""
        state, layout, selection, rows = self.state, self.state.layout, self.state.selection, queue.candidates
        window, keep, weights = Window(queue.start, queue.end), np.ones(len(rows), bool), None
        if selection is not None:
            by_row = np.full(state.num_rows, np.nan, np.float32)
            by_row[selection.rows] = 1 if selection.weights is None else selection.weights
            keep = ~np.isnan(by_row[rows])
            weights = None if selection.weights is None or not keep.any() else by_row[rows]
            if not keep.any():
                keep[: layout.batch_size] = True  # A sampler that skips rows has missed every kept one.
        if state.config.budget is not None:
            window.start = state.progress.position
            window.end = min(window.end, max(state.full_steps, window.start + 1))
            most = min(self._affordable(window), (window.end - window.start) * layout.step_rows)
            if keep.sum() > most:
                unseen = state.selector.table.visits[rows[keep]] == 0 if state.selector else np.ones(keep.sum(), bool)
                keep[keep] = budget.ration(unseen, most, np.random.default_rng([state.seed, state.progress.number, 1]))
        if isinstance(state.rule, KeepAll) and state.config.budget is None and layout.processes == 1:
            sizes = queue.sizes.tolist()  # Only observing: exactly Trainer's batches, even a last one of one row.
        else:
            sizes = batch_sizes(int(keep.sum()), layout, self._limits(queue, keep))
        sizes = sizes[: self.source.epoch_batches * layout.processes]
        window.fill(rows[keep], sizes, None if weights is None else weights[keep])
        # A plain Trainer's checkpoint may be from the middle of an epoch.
        for step in range(window.start, state.progress.position):
            window.done += window.batches_at(step, layout)
        return window

    def next_window(self, queue: Window) -> Window:
        """The window at the front of the queue: decided, or with rows to screen first."""
        state, progress, layout = self.state, self.state.progress, self.state.layout
        if not len(queue.candidates):
            return Window(queue.start, queue.end, decided=True)
        steps = min(max(_WINDOW_ROWS // layout.step_rows, round(_REAL_STEPS * progress.merged)), _MOST_STEPS)
        left = (min(queue.end, state.full_steps) if queue.start < state.full_steps else queue.end) - queue.start
        steps = left if left < 1.5 * steps else steps
        if state.config.screen and state.selector is None and not state.windows:
            steps = 1  # The screen needs to know the task and the loss.
        window = self._with_screen(queue.front(steps, layout))
        if progress.row_bytes * len(window.screened) > MOST_HELD_BYTES * layout.processes:
            steps = MOST_HELD_BYTES * layout.processes // (progress.row_bytes * layout.step_rows)
            # Whole steps are dropped, so a very short window can save nothing.
            if steps >= _REAL_STEPS // 2 or state.config.screen:
                window = self._with_screen(queue.front(max(steps, 1), layout))
            else:
                window.screened = window.screened[:0]
        return window if len(window.screened) else self.decide(window)

    def decide(self, window: Window) -> Window:
        """Choose the window's rows, in whole batches that each process takes from its own candidates."""
        state, layout, rule, uniform = self.state, self.state.layout, self.state.rule, self.source.uniform
        assert isinstance(rule, WindowRule)
        candidates, rows = self._candidates(window), window.candidates
        keep = rule.keep_probabilities(candidates) if self._trusted else np.ones(len(rows))
        everything = window.sizes.tolist()
        if layout.processes > 1 or (everything[-1] < layout.smallest_batch and state.batch_norm):
            everything = batch_sizes(len(rows), layout, self._limits(window, slice(None)))
        # Counted for each process. A batch sampler's batches have no one size, so there all rows are one pool.
        groups = layout.processes if uniform else 1
        step = layout.step_rows // groups if uniform else 1
        available = np.bincount(candidates.processes, minlength=groups).min()
        # No more is dropped than merged steps can make up for.
        wanted = max(np.bincount(candidates.processes, keep).max(), available / MOST_MERGED)
        count = int(np.ceil(wanted / step - 1e-9)) * step
        most = np.inf if state.config.budget is None else self._affordable(window)
        if count >= available and sum(everything) <= most:
            return window.fill(self._unthinned(candidates), everything)

        count = int(min(count, available, most // groups if most < np.inf else most))
        if uniform and count % layout.batch_size < layout.smallest_batch:
            count -= count % layout.batch_size
        if not count:
            return window.fill(rows[:0], [])
        chosen, weights, window.merged = rule.sample(candidates, keep, count)
        order = np.arange(len(chosen)) if self.source.any_order else np.argsort(chosen)
        if uniform:
            owners, lengths = candidates.processes[chosen[order]], self._lengths(rows[chosen[order]])
            order = order[deal(owners, layout, lengths, candidates.rng)]
            sizes = np.repeat(cut(count, layout.batch_size), groups).tolist()
        else:
            sizes = batch_sizes(count, layout, self._limits(window, chosen[order]))
        return window.fill(rows[chosen[order]], sizes, weights[order] if window.merged > 1 else None)

    def _unthinned(self, candidates: Candidates) -> np.ndarray:
        """All of a window's rows, its whole steps batched by length. In the first round that would cost accuracy."""
        layout, rows = self.state.layout, candidates.rows
        whole = len(rows) - len(rows) % layout.step_rows
        sortable = candidates.round > 1 and candidates.needed is None and self._trusted
        if not sortable or (lengths := self._lengths(rows[:whole])) is None:
            return rows
        return np.append(rows[deal(candidates.processes[:whole], layout, lengths, candidates.rng)], rows[whole:])

    @property
    def _trusted(self) -> bool:
        return self.state.selector is not None and not self.state.progress.blind

    @property
    def may_screen(self) -> bool:
        cost = self.state.progress.screening_cost
        return cost is not None and self._trusted and (cost < 1 or bool(self.state.config.screen))

    def _with_screen(self, window: Window) -> Window:
        state, cost, rule = self.state, self.state.progress.screening_cost, self.state.rule
        assert isinstance(rule, WindowRule)
        if cost is None or not self.may_screen:
            return window
        wanted = np.ones(len(window.candidates), bool)
        if not state.config.screen:
            wanted = rule.worth_screening(self._candidates(window), cost)
        # Under a budget, at least as much must be left for training as the screen takes.
        if state.config.budget is not None and 2 * SCREEN_COST * wanted.sum() > self._affordable(window):
            return window
        return replace(window, screened=np.flatnonzero(wanted).astype(np.int32))

    def _candidates(self, window: Window) -> Candidates:
        state, rows = self.state, window.candidates
        owners = window.owners(state.layout) if self.source.uniform else np.zeros(len(rows), int)
        if state.selector is not None:
            candidates = state.selector.candidates(state.progress.number, window.start, rows, owners)
            return replace(candidates, floor=self._floor())
        no, none, rng = np.zeros(len(rows), bool), np.zeros(0, int), np.random.default_rng([state.seed, window.start])
        return Candidates(state.progress.number, state.rounds, rows, owners, no, no, (none, none), none, none, rng, {})

    def _floor(self) -> float:
        state, task = self.state, self.state.task
        # No weight undoes a batch's mix of rows in BatchNorm's statistics, and a short run has no time to adapt to it.
        floor = 1 / state.rounds if state.batch_norm else 0
        if task is not None and task.num_classes and 1 < state.progress.number <= state.rounds:
            # A short fine-tune on text loses accuracy unless each row is trained on once more after the first round.
            floor = max(floor, 1 / (state.rounds - 1) if self.embeddings else 0)
            # Large weights that do not fade swing the balance of precision and recall.
            floor = floor if task.fading else _HIGHEST_FLOOR
        return min(floor, _HIGHEST_FLOOR)

    def _affordable(self, window: Window) -> int:
        """The most rows that the budget lets `window` train on. A round's allowance is spread evenly over it."""
        state, layout, left = self.state, self.state.layout, self.left()
        start = window.start - window.start % state.round_steps
        share = (window.end - start) / max(min(state.round_steps, state.full_steps - start), 1)
        due = left if window.end >= state.full_steps else state.progress.allowance * share - state.round_commitments
        first = state.selector is None and not state.windows
        # Padding counts too, and never takes a window past a multiple of the smallest step.
        most = budget.affordable(due, left, layout.step_rows, layout.smallest_batch * layout.processes, first)
        if first and not most:
            spent = f", after the {state.history.cost:.0f} that came before the checkpoint" * bool(state.history.cost)
            raise ValueError(
                f"budget={state.config.budget} of a full run's {state.history.full_datapoints} datapoints leaves too "
                f"few for a step{spent}. Raise the budget."
            )
        return most

    def _limits(self, window: Window, kept: np.ndarray | slice) -> np.ndarray | None:
        return None if self.source.uniform else np.repeat(window.sizes, window.sizes)[kept]

    def _lengths(self, rows: np.ndarray) -> np.ndarray | None:
        """The lengths to batch `rows` by, where that keeps each row's share of the loss and the classes mixed."""
        state = self.state
        if state.selector is None or state.task is None or not state.task.per_row_loss or not self.source.any_order:
            return None
        lengths = state.selector.table.lengths[rows]
        vary = len(np.unique(lengths[lengths > 0])) > 1
        return lengths if vary and not state.selector.length_tells_class(rows) else None
