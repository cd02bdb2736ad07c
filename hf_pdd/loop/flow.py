"""Two callbacks, on either side of Trainer's `DefaultFlowCallback`, that keep its flow true as rounds shrink."""

from typing import Any

from tqdm.auto import tqdm
from transformers import DefaultFlowCallback, TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from . import messages
from .run import Run
from .schedule import fast_forward


class RoundsCallback(TrainerCallback):
    """Runs first: moves the run on, so that the stock flow and the user's callbacks see where it really is."""

    def __init__(self, run: Run, args: TrainingArguments, run_dir: str, callbacks: list[TrainerCallback]) -> None:
        self.run, self.args, self.run_dir, self.callbacks = run, args, run_dir, callbacks
        self.previous = self.scheduled = run.position
        self._reported = len(run.history)
        self._resumed_at: int | None = None
        self._intervals = IntervalsCallback(self)

    def install(self) -> None:
        flow = next((i for i, other in enumerate(self.callbacks) if isinstance(other, DefaultFlowCallback)), -1)
        self.callbacks.insert(flow + 1, self._intervals)
        self.callbacks.insert(0, self)

    def uninstall(self) -> None:
        self.callbacks[:] = [other for other in self.callbacks if other not in (self, self._intervals)]

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self._say(messages.opening_line(self.run))

    def on_round_open(self, state: TrainerState) -> None:
        if self._resumed_at is None:
            self._resumed_at = self.run.datapoints
        self._set_total(state)

    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        run = self.run
        assert run.round is not None
        run.observer.end_window(run.feed.accelerator.optimizer_step_was_skipped, run.round)
        self.previous = run.position
        self.scheduled += 1  # Trainer's own step
        run.advance()
        self._catch_up(state, kwargs["lr_scheduler"])

    def on_epoch_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        run = self.run
        if run.round is None or control.should_training_stop:
            return
        if not control.should_epoch_stop:
            raise RuntimeError(
                "Trainer ended a round before it had trained on all its batches. If you override get_batch_samples, "
                "return every batch; otherwise this transformers release does not work with this hf_pdd."
            )
        run.position = min(run.round.end, run.full_steps)
        run.close_round()
        self._catch_up(state, kwargs["lr_scheduler"])
        control.should_training_stop = run.over

    def on_log(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        # Merged into Trainer's entries, since a log() call of our own would clear should_log.
        logs = kwargs["logs"]
        added = messages.scalars(self.run) if "loss" in logs else self.totals(logs) if "train_loss" in logs else {}
        for entry in (logs, *state.log_history[-1:]):
            entry.update(added)

    def totals(self, metrics: dict[str, float]) -> dict[str, float]:
        """PDD's entries in the final metrics, and Trainer's own that assume a full run."""
        history = self.run.history
        totals: dict[str, float] = {"pdd_datapoints": history.datapoints, "pdd_rounds": len(history)}
        if runtime := metrics.get("train_runtime"):
            rows = 0 if self._resumed_at is None else history.datapoints - self._resumed_at
            totals["train_samples_per_second"] = round(rows / runtime, 3)
        return totals

    def finish(self, state: TrainerState) -> None:
        self.run.finish()
        if self.run.over:
            self._set_total(state)
        self._report()
        self._say(messages.closing_line(self.run.history))

    def _catch_up(self, state: TrainerState, scheduler: Any) -> None:
        fast_forward(scheduler, self.run.position - self.scheduled)
        self.scheduled = max(self.scheduled, self.run.position)
        state.epoch = self.run.epoch()
        self._set_total(state)
        if len(self.run.history) > self._reported:
            self._report()

    def _set_total(self, state: TrainerState) -> None:
        """The stock flow evaluates, saves and stops when `global_step` reaches `max_steps`."""
        state.max_steps = state.global_step + self.run.steps_left()
        for callback in self.callbacks:
            for name in ("training_bar", "training_tracker"):  # in a terminal; in a notebook
                if (bar := getattr(callback, name, None)) is not None:
                    bar.total = state.max_steps

    def _report(self) -> None:
        history = self.run.history
        if len(history) > self._reported:
            self._say(messages.round_line(history, self.run.rounds))
        self._reported = len(history)
        if self.args.should_save:
            history.save(self.run_dir)

    def _say(self, line: str) -> None:
        # Printed as Trainer prints its own entries: its logger hides all but warnings by default.
        if self.args.process_index == 0 and self.args.log_level not in ("error", "critical"):
            tqdm.write(line)


class IntervalsCallback(TrainerCallback):
    """Runs after the stock flow, and corrects what that decided from the count of real steps."""

    def __init__(self, rounds: RoundsCallback) -> None:
        self.rounds = rounds
        self._save_at_end = False

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        run = self.rounds.run

        def passed(interval: int) -> bool:
            return run.position // interval > self.rounds.previous // interval

        # An interval given as a fraction is a share of progress.
        if args.logging_strategy == "steps" and 0 < args.logging_steps < 1:
            control.should_log = passed(state.logging_steps) or (args.logging_first_step and state.global_step == 1)
        if args.eval_strategy == "steps" and 0 < args.eval_steps < 1:
            control.should_evaluate = (passed(state.eval_steps) or run.over) and args.eval_delay <= state.global_step
        if args.save_strategy == "steps" and 0 < args.save_steps < 1:
            control.should_save = passed(state.save_steps) or run.over

        if run.round is None and control.should_save:
            # A resumed run starts with the next round, so it would miss this one's closing evaluation.
            control.should_save, self._save_at_end = False, True

    def on_epoch_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        control.should_save |= self._save_at_end
        self._save_at_end = False
