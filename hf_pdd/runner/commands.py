"""What `hf-pdd train`, `hf-pdd compare` and a recipe file run."""

import logging
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from accelerate import PartialState
from transformers import TrainingArguments

from ..checkpoints import saved_checkpoints
from ..report import COMPARISON_NAME
from ..report.sheets import DOUBTFUL_NAME, PREDICTIONS_NAME
from . import output, ownership
from .compare import Results, compare_arms, comparison_table, verdict
from .flags import FlagParser
from .recipe import Recipe
from .run import Run, prepare
from .settings import Settings


def train(recipe: Recipe, argv: Sequence[str] | None = None) -> dict[str, Any]:
    """Run a recipe with the flags in `argv`, by default the program's own."""
    with command_line():
        settings = Settings.from_argv(recipe, sys.argv[1:] if argv is None else argv)
    with command_line((Exception,)):
        if results := output.finish_upload(settings):
            print(f"The run in {settings.output_dir} had finished but for its upload, which is now done.")
            return results
    with command_line():
        run = Run(settings)
    upload_due = settings.output_dir / ownership.UPLOAD_DUE_NAME
    # What fails in the first step is as a rule the input or a setting, and in the upload the Hub.
    with command_line((Exception,), when=lambda: not run.trainer.state.global_step or upload_due.exists()):
        results = _train_with_resume_hint(run)
    if run.trainer.is_world_process_zero():
        skipped = f" Skipped {count:,} unreadable images." if (count := results.get("skipped_images")) else ""
        names = {"eval_f1": "F1", "eval_macro_f1": "macro F1"}
        scores = "".join(f", {name} {results[key]:.2%}" for key, name in names.items() if key in results)
        print(
            f"Accuracy {results['eval_accuracy']:.2%}{scores}.{skipped}\n"
            f"The model, {PREDICTIONS_NAME} and {DOUBTFUL_NAME} are in {run.settings.output_dir}."
        )
    return results


def _train_with_resume_hint(run: Run) -> dict[str, Any]:
    try:
        return run.train()
    except KeyboardInterrupt:
        settings = run.settings
        # Before the first step, the checkpoints may be those of a run that this one was to replace.
        resumable = run.trainer.state.global_step and saved_checkpoints(settings.output_dir)
        if not resumable or os.environ.get("HF_PDD_TRACEBACK"):
            raise
        without = " without --overwrite_output_dir" * settings.options.overwrite_output_dir
        hint = f"To resume from a checkpoint in {settings.output_dir}, repeat the command{without}."
        raise KeyboardInterrupt(hint) from None


def compare(recipe: Recipe, argv: Sequence[str]) -> dict[str, list[Results]]:
    """Run a recipe in full, with PDD, and shortened to PDD's cost. Print one table."""
    with command_line():
        parser = FlagParser(recipe, "compare")
        parser.add_argument("--seeds", type=int, nargs="+", help="Repeat all three runs with each of these seeds.")
        given: dict[str, Any] = {"output_dir": f"runs/{recipe.name}-compare"} | parser.read(argv)
        seeds = given.pop("seeds", None)
        settings = Settings(recipe, **given)
        if refused := [name for name in ("push_to_hub", "resume_from_checkpoint") if settings.values.get(name)]:
            raise ValueError(f"compare makes several runs, so it does not take --{refused[0]}.")
        if (page := settings.output_dir / COMPARISON_NAME).exists() and not page.read_bytes().startswith(b"| Run "):
            raise FileExistsError(f"{page} is not a comparison's. Move it, or choose another --output_dir.")
        workload = prepare(settings)
    with command_line((FileExistsError,)):
        results = compare_arms(settings, workload, seeds or [settings.values.get("seed", TrainingArguments.seed)])
    if PartialState().is_main_process:
        table = f"{comparison_table(results)}\n{verdict(results, len(workload.eval))}\n"
        (settings.output_dir / COMPARISON_NAME).write_text(table, encoding="utf-8")
        print(f"\n{table}")
    return results


@contextmanager
def command_line(
    mistakes: tuple[type[Exception], ...] = (ValueError, OSError), when: Callable[[], bool] = lambda: True
) -> Iterator[None]:
    """Show the runner's messages, and end with a message, not a traceback, where the input is at fault."""
    logger = logging.getLogger("hf_pdd")
    if not logger.hasHandlers():
        logger.addHandler(logging.StreamHandler())
    logger.setLevel(logging.INFO)
    try:
        yield
    except mistakes as error:
        if not when() or os.environ.get("HF_PDD_TRACEBACK"):
            raise
        ours = isinstance(error, ValueError | OSError)
        cause = str(error) if ours else f"{type(error).__name__}: {error}\nHF_PDD_TRACEBACK=1 shows where."
        raise SystemExit("\n".join([f"error: {cause}", *getattr(error, "__notes__", [])])) from error
