"""Adding PDD's figures to Trainer's logs and files."""

from typing import Any

from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from ..engine import messages
from ..engine.engine import Engine


class Reporting(TrainerCallback):
    """Runs before the other callbacks, so that trackers get the added entries."""

    def __init__(self, engine: Engine, run_dir: str) -> None:
        self.engine, self.run_dir = engine, run_dir
        self._saved = len(engine.history)
        self._resumed_at: int | None = None

    def on_step_end(self, args: TrainingArguments, *_: Any, **__: Any) -> None:
        if len(self.engine.history) > self._saved:
            self.save(args)

    on_epoch_end = on_step_end

    def on_log(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        # Merged into Trainer's entries, since a log() call of our own would clear should_log.
        logs, added = kwargs["logs"], {}
        if "loss" in logs:
            added = messages.scalars(self.engine.state)
        elif "total_flos" in logs:  # the closing summary; `train_loss` may come from an evaluation
            added = self.totals(args, logs)
        for entry in (logs, *state.log_history[-1:]):
            entry.update(added)

    def mark_start(self) -> None:
        """Once the round is open, and so what an earlier Trainer spent is known."""
        if self._resumed_at is None:
            self._resumed_at = self.engine.history.datapoints + self.engine.state.round_datapoints

    def totals(self, args: TrainingArguments, metrics: dict[str, float]) -> dict[str, float]:
        """End the run. Return PDD's entries in the final metrics, and Trainer's own that assume a full run."""
        if not (history := self.engine.history).finished:
            self.engine.finish()
            self.save(args)
        totals: dict[str, float] = {
            "pdd_datapoints": history.datapoints,
            "pdd_screened": history.screened,
            "pdd_rounds": len(history),
        }
        if runtime := metrics.get("train_runtime"):
            rows = 0 if self._resumed_at is None else history.datapoints - self._resumed_at
            totals["train_samples_per_second"] = round(rows / runtime, 3)
        return totals

    def save(self, args: TrainingArguments) -> None:
        self._saved = len(self.engine.history)
        if args.should_save:
            self.engine.history.save(self.run_dir)
