"""Finding a whole checkpoint, and taking up its run."""

import copy
import logging
import shutil
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch.optim.lr_scheduler import ReduceLROnPlateau
from transformers import TrainerState
from transformers.optimization import GreedyLR

from ..checkpoints import STATE_NAME, checkpoints, is_saved, is_whole, saved_checkpoints, step_of
from ..engine.engine import Engine

logger = logging.getLogger(__name__)


def last_whole(given: str | Path | bool | None, run_dir: Path) -> str | bool | None:
    """`given`, or the last whole checkpoint before it if it was cut short or is damaged. `None` means start again."""
    if latest := given is True:
        given = next(iter(checkpoints(run_dir)), True)
    if not isinstance(given, str | Path):
        return given
    if (step := step_of(asked := Path(given))) is None or not asked.is_dir() or is_whole(asked):
        return str(asked)
    earlier = (path for path in saved_checkpoints(asked.parent) if latest or (step_of(path) or 0) < step)
    found = next((str(path) for path in earlier if is_whole(path)), None)
    if found is None and is_saved(asked):
        return str(asked)  # Reading it names the damaged file. Starting again would throw its weights away.
    logger.warning("%s is damaged or was not saved whole. Resuming from %s.", asked, found or "the start")
    return found


def take_up(engine: Engine, folder: Path, state: TrainerState) -> bool:
    """Bring `engine` and `state` to the checkpoint. Return whether its steps were of another size than today's."""
    run, progress = engine.state, (state.epoch or 0) * engine.state.round_steps
    rescaled = abs(progress - state.global_step) >= 1
    if (folder / STATE_NAME).is_file():
        engine.read(folder)
        # Format 1 has no such entry: its `global_step` counted only real steps.
        rescaled = run.progress.client.get("round_steps") != run.round_steps
    elif any("pdd/round" in entry for entry in state.log_history):
        raise ValueError(f"{folder} is from a PDD run but has lost its {STATE_NAME}. Restore that file.")
    else:
        run.progress.position = int(progress + 1e-6) if rescaled else state.global_step
        run.progress.number = engine.epoch + 1
    if rescaled:
        state.global_step = run.progress.position
        if (state.best_global_step or 0) > state.global_step:
            state.best_global_step = None  # that number will come round again, for other weights
    return rescaled


def spare_best(folder: Path, state: TrainerState, here: bool) -> None:
    """Before saving to `folder`, copy the best model out of it, if that dates from steps of another size."""
    best = state.best_model_checkpoint
    if best and state.best_global_step is None and Path(best).resolve() == folder.resolve():
        state.best_model_checkpoint = f"{best}-best"
        if here and folder.is_dir():
            shutil.copytree(folder, state.best_model_checkpoint, dirs_exist_ok=True)


def schedule_replay(scheduler: Any, optimizer: Any) -> Callable[[int], None]:
    """Call on a new scheduler. The result takes it to a step by its own schedule, whatever was loaded meanwhile."""
    if isinstance(scheduler, ReduceLROnPlateau | GreedyLR):
        return lambda steps: None
    fresh, rates = copy.deepcopy(scheduler.state_dict()), [group["lr"] for group in optimizer.param_groups]

    def replay(steps: int) -> None:
        scheduler.load_state_dict(fresh)
        for group, rate in zip(optimizer.param_groups, rates, strict=True):
            group["lr"] = rate
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Detected call of `lr_scheduler.step")
            for _ in range(steps):
                scheduler.step()

    return replay
