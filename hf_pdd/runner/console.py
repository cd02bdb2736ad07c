"""What a recipe prints while it trains."""

from typing import Any

from tqdm.auto import tqdm
from transformers import PrinterCallback, ProgressCallback, Trainer, TrainerCallback


def tidy_console(trainer: Trainer) -> None:
    """One short line for each evaluation, in place of Trainer's dictionaries. The loss goes beside the bar."""
    trainer.remove_callback(PrinterCallback)
    trainer.add_callback(_Bar() if trainer.pop_callback(ProgressCallback) else _Lines())


class _Lines(TrainerCallback):
    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, Any], **kwargs: Any) -> None:
        if state.is_world_process_zero and "loss" in logs:
            self.show_loss(state, logs["loss"])
        if state.is_world_process_zero and "eval_loss" in logs:
            names = [name for name in logs if name.endswith(("_loss", "accuracy", "f1"))]
            scores = ", ".join(f"{name.removeprefix('eval_')} {logs[name]:.4f}" for name in names)
            tqdm.write(f"Evaluation at step {state.global_step:,}: {scores}")

    def show_loss(self, state: Any, loss: float) -> None:
        tqdm.write(f"Step {state.global_step:,} of {state.max_steps:,}: loss {loss:.4f}")


class _Bar(_Lines, ProgressCallback):
    def show_loss(self, state: Any, loss: float) -> None:
        if self.training_bar is not None:
            self.training_bar.set_postfix(loss=f"{loss:.4f}")
