"""Moving a run through its steps, windows and rounds."""

import math
from collections import deque
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from ..introspect.model import class_names, has_embeddings, reason_not_to_screen, screening_cost
from ..selection.history import SCREEN_COST, History
from ..selection.rule import KeepAll, WindowRule
from ..tasks.base import Stats
from . import checkpoint, messages
from .batches import Window
from .dry_run import DryRun, LossFunction
from .feeder import Feeder
from .loader import Batch
from .planner import Planner
from .processes import gather, on_main
from .recorder import concatenated
from .screen import Screener
from .source import Source
from .stepper import Observed, Stepper
from .trim import Trimmer


class Clock:
    """The pieces of a step, for a loop that is not ours to write. `screen_loss` may be a reason not to screen."""

    def __init__(
        self,
        source: Source,
        stepper: Stepper,
        screen_loss: LossFunction | str,
        any_width: bool,
        log: Callable[[str], None],
    ) -> None:
        self.source, self.stepper, self.state, self.info, self._log = source, stepper, stepper.state, stepper.info, log
        self.planner = Planner(self.state, source, has_embeddings(self.info.model))
        self.feeder = Feeder(source, self.state.seed)
        self.screener, self._no_screen = None, screen_loss if isinstance(screen_loss, str) else None
        self.trimmer: Trimmer | None = None
        if callable(screen_loss) and self.state.config.screen is not False:
            dry_run = DryRun(self.info, screen_loss, source.device)
            self.screener = Screener(dry_run, self.feeder.loader.fetcher, source.layout.batch_size)
            if isinstance(self.state.rule, WindowRule) and not self.state.batch_norm:
                self.trimmer = Trimmer(self.state, dry_run, any_width)
        self._batches: deque[Batch] = deque()
        self._step_size = self._requested = 0
        self._serving = self._in_step = self._opened = False
        self._said: set[str] = set()

    @property
    def history(self) -> History:
        """One `RoundRecord` for each finished round."""
        return self.state.history

    @property
    def epoch(self) -> int:
        """The index of the epoch that the next step is in."""
        return self.state.progress.position // self.state.round_steps

    def open_round(self) -> None:
        """Draw the next round's rows, unless one is open."""
        state, progress = self.state, self.state.progress
        if progress.stopped:
            return
        if not self._serving:
            self.feeder.epoch = self.epoch
            self.feeder.loader.fetcher.set_epoch(self.epoch)
        if state.in_round:
            return
        rows, sizes = self.source.draw(self.epoch)
        # A sampler may draw more than the loader's length said, and a full run would cut it off there.
        taken = sizes[: self.source.epoch_batches * state.layout.processes]
        state.size_full_run(int(taken.sum()) or len(rows))
        progress.allowance = self.planner.allowance()
        selection, start = state.selection, self.epoch * state.round_steps
        if selection is not None and state.rule.ordered and self.source.shuffles and not progress.blind:
            rows = selection.rows
        queue = Window(start, start + state.round_steps, 0, rows, taken)
        if isinstance(state.rule, WindowRule) and (selection is None or selection.weights is None):
            # A plain Trainer's checkpoint may be from the middle of an epoch.
            state.queue = queue.after(queue.front(progress.position - start, state.layout))
        else:
            state.windows = [self.planner.whole_round(replace(queue, sizes=sizes))]
            state.queue = Window(state.windows[0].end, queue.end)
        state.selection = None

    def next_step(self) -> list[Any]:
        """The batches of the next step. Follow each with `watching`, the step with `updating`, then `end_step`."""
        state, progress = self.state, self.state.progress
        self._batches.clear()
        self._step_size = 0
        if not progress.stopped:
            if not self._serving:
                self.open_round()
                self._open_window()
            window = state.windows[0]
            self._step_size = window.batches_at(progress.position, state.layout)
            self._batches.extend(map(self.feeder.to_device, self._take_batches(window)))
            window.done += self._step_size
        progress.position, self._in_step = progress.position + 1, True
        return [batch.inputs for batch in self._batches]

    def next_is_idle(self) -> bool:
        """Whether the next step is idle and in the same window."""
        position, windows = self.state.progress.position, self.state.windows
        return bool(windows) and position < windows[0].end and not windows[0].batches_at(position, self.state.layout)

    def watching(self, model: nn.Module, inputs: Any) -> AbstractContextManager[list[Tensor]]:
        return self.stepper.watching(model, inputs, self._batches.popleft(), self.state.windows[0], self._step_size)

    def updating(self, optimizer: Any) -> AbstractContextManager[None]:
        self._begin_selecting()
        return self.stepper.updating(optimizer, self.state.windows[0])

    def end_step(self) -> None:
        state, progress = self.state, self.state.progress
        if not self._in_step:
            return
        self._in_step = False
        if not self._opened:
            self._opened, blind = True, self.stepper.observed.blind
            no_screen = self._no_screen or reason_not_to_screen(self.info.model)
            self._say(messages.opening_line(state, blind, self.stepper.unmerged, no_screen))
            self._said.add(blind or "")
        if progress.position % state.round_steps == 0:
            self._close_round()
        elif state.windows and progress.position >= state.windows[0].end:
            self._close_window()

    def skip_round(self) -> None:
        """Go on to the next epoch now."""
        progress, steps = self.state.progress, self.state.round_steps
        progress.position, self._in_step = -(-progress.position // steps) * steps, False
        self._close_round()

    def finish(self) -> None:
        """Record a round that the end of training cut short. Checkpoints keep it open, so a longer run can go on."""
        state, history = self.state, self.history
        if history.finished:
            return
        if state.progress.position < state.full_steps and not state.progress.stopped:
            # The caller ended the run, as it would have ended a full one: the rest is not PDD's saving.
            history.full_datapoints = state.plain_cost(state.progress.position)
        self._close_round()
        history.finished = True
        self.feeder.loader.close()
        self._say(messages.closing_line(state))

    def write(self, folder: Path, here: bool) -> None:
        """Save the run, if `here` is a process that writes. A step that is under way will be taken again."""
        stats, observed = self._gather()
        if here:
            undone = self._step_size if self._in_step else None
            checkpoint.save(folder, self.state, stats, vars(observed), self.source, undone)

    def read(self, folder: Path) -> None:
        state = self.state
        saved = checkpoint.load(folder, state, self.source, self.feeder.loader.fetcher)
        self.info.task, self.stepper.observed = state.task, Observed(**saved.observed)
        # They are every process's statistics, so one process takes them.
        self.stepper.recorder.stats = saved.stats if self.source.rank == 0 else {}
        if (saved.layout, saved.round_steps) != (state.layout, state.round_steps):
            windows = list(state.windows)
            if windows:
                self._close_window()
            checkpoint.recut(state, windows, saved, self.source)

    def _say(self, line: str) -> None:
        if self.source.rank == 0 and line not in self._said:
            self._log(line)
        self._said.add(line)

    def _begin_selecting(self) -> None:
        state, info = self.state, self.info
        if state.selector is not None or info.task is None:
            return
        if not info.task.num_classes and not isinstance(state.rule, WindowRule | KeepAll):
            raise ValueError(
                f"The rule {state.config.rule_name!r} needs classes, and this model has none. If it has, return their "
                "scores under the key 'logits'. Otherwise use the default rule."
            )
        info.task = on_main(lambda: info.task)  # each process has inferred it from its own batch
        assert info.task is not None
        state.set_task(info.task)
        state.history.class_names = class_names(
            info.model, self.source.loader.dataset, info.keys, info.task.num_classes
        )

    def _take_batches(self, window: Window) -> list[Batch]:
        batches = [self.feeder.next_batch(window) for _ in range(self._step_size)]
        if not batches or self.trimmer is None or not self.planner.may_screen:
            return batches
        if not window.done:  # in every window, since a model can come to depend on its padding as it learns
            left = math.inf if self.state.config.budget is None else self.planner.left()
            self.trimmer.check(batches[0], left / SCREEN_COST / self.state.layout.processes)
            if self.state.progress.widths:
                self._say(messages.TRIMMING)
        return list(map(self.trimmer, batches))

    def _plan_window(self) -> None:
        queue = self.state.queue
        assert queue is not None
        window = on_main(lambda: self.planner.next_window(queue))
        self.state.queue = queue.after(window)
        self.state.windows.append(window)

    def _open_window(self) -> None:
        state, windows = self.state, self.state.windows
        if not windows:
            self._plan_window()
        self.source.release(windows[0].offset)
        if not self._requested:
            self.feeder.request(windows[0])
        items = self.feeder.hold(windows[0])
        if not windows[0].decided:
            self._screen(items, windows[0])
            windows[0] = on_main(lambda: self.planner.decide(windows[0]))
        self.feeder.start(windows[0])
        state.progress.merged, self._serving = windows[0].merged, True
        # Workers need the next window's rows before this one ends, so it is planned on older statistics.
        more = windows[0].end % state.round_steps and windows[0].end < state.full_steps
        if more and self.source.loader.num_workers and len(windows) == 1:
            self._plan_window()
        for window in windows[1:]:
            self.feeder.request(window)
        self._requested = len(windows) - 1

    def _screen(self, items: dict[int, Any], window: Window) -> None:
        assert self.screener is not None
        progress, failure = self.state.progress, None
        stats: Stats = {}
        try:
            offset = self.source.rank * len(window.candidates)
            stats = self.screener(items, offset, progress.heads, progress.formula, progress.widths)
        except Exception as error:
            if self.state.config.screen:
                error.add_note("This was in PDD's screen, a forward pass in evaluation mode. Remove screen=True.")
                raise
            failure = f"{type(error).__name__}: {error}"
        parts, failures, heads = zip(*gather((stats, failure, progress.heads)), strict=True)
        progress.heads = max(heads, key=len)
        progress.screened += sum(len(part.get("row", ())) for part in parts)
        if any(failures):
            progress.screening_cost, progress.screen_failed = None, True
            self._say(f"PDD: screening is off from here on. {next(filter(None, failures))}")
        elif stats := concatenated(list(parts)):
            self._observe(stats, screened=True)

    def _observe(self, stats: Stats, screened: bool = False) -> None:
        assert self.state.selector is not None
        if self.state.selector.observe(stats, screened):
            self._say(messages.CHANGED_ROWS)

    def _gather(self) -> tuple[Stats, Observed]:
        """All processes' statistics for the open window, and what they have seen of the loss."""
        stats = self.stepper.recorder.flush(self.state.windows[0]) if self.state.windows else {}
        parts, observed = zip(*gather((stats, self.stepper.observed)), strict=True)
        return concatenated(list(parts)), Observed.combined(observed)

    def _close_window(self) -> None:
        state, progress = self.state, self.state.progress
        self._begin_selecting()
        stats, observed = self._gather()
        window, self.stepper.recorder.stats, self._serving = state.windows.pop(0), {}, False
        if observed.blind and not progress.blind and observed.blind not in self._said:
            self._say(f"PDD: no row is dropped by difficulty from here on: {observed.blind}.")
        progress.blind = progress.blind or observed.blind
        progress.row_bytes, progress.formula = observed.row_bytes, observed.formula
        if self.screener and not progress.screen_failed and progress.screening_cost is None:
            progress.screening_cost = screening_cost(self.info.model, observed.sequences and self.source.any_order)
        # Where rows cannot be followed, some batches have no statistics.
        progress.datapoints += window.cursor(state.layout) if progress.blind else len(stats.get("row", ()))
        if stats:
            real = ~stats["padding"]
            self._observe({name: values if name == "cells" else values[real] for name, values in stats.items()})
        if state.selector is not None:
            state.selector.close_window(window.candidates)

    def _close_round(self) -> None:
        state, progress = self.state, self.state.progress
        if state.windows:
            self._close_window()
        if not state.in_round:
            return
        state.windows.clear()
        self.feeder.loader.end_epoch()
        self._requested = 0
        if (selector := state.selector) is not None:
            share = None if state.config.budget is None else self.planner.allowance() / self.history.round_datapoints
            record, state.selection = on_main(
                lambda: selector.decide(progress.number, progress.datapoints, progress.screened, share)
            )
            selector.start_round()
            self.history.records.append(record)
            self.history.class_sizes = selector.class_sizes().tolist()
            progress.stopped = not len(state.selection.rows)
            self._say(messages.round_line(self.history, state.rounds))
        state.queue, progress.number, progress.datapoints, progress.screened = None, progress.number + 1, 0, 0
