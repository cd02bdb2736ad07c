"""Finding a whole checkpoint, and taking up its run."""

import copy
import json
import logging
import re
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch.optim.lr_scheduler import ReduceLROnPlateau
from transformers import TrainerState
from transformers.optimization import GreedyLR
from transformers.trainer import TRAINER_STATE_NAME

from ..engine.engine import Engine
from ..engine.storage import STATE_NAME

logger = logging.getLogger(__name__)


def is_whole(folder: Path) -> bool:
    """Trainer writes its own state last, so a checkpoint is whole once that file reads."""
    try:
        json.loads((folder / TRAINER_STATE_NAME).read_bytes())
    except (FileNotFoundError, ValueError):
        return False
    return True


def last_whole(asked: Path) -> str | None:
    """`asked`, or the last whole checkpoint before it if a kill cut it short. `None` means start again."""
    steps = {
        path: int(match[1])
        for path in asked.parent.glob("checkpoint-*")
        if (match := re.fullmatch(r"checkpoint-(\d+)", path.name))
    }
    if asked not in steps or is_whole(asked):
        return str(asked)
    earlier = sorted((path for path in steps if steps[path] < steps[asked]), key=steps.__getitem__, reverse=True)
    found = next((str(path) for path in earlier if is_whole(path)), None)
    logger.warning("%s was not saved whole. Resuming from %s.", asked, found or "the start")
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
    return rescaled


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
