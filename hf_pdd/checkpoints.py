"""Finding a run's checkpoints. A kill can leave one half written."""

import json
import re
import zipfile
from pathlib import Path

STATE_NAME = "pdd_state.npz"
TRAINER_STATE_NAME = "trainer_state.json"


def step_of(checkpoint: Path) -> int | None:
    match = re.fullmatch(r"checkpoint-(\d+)", checkpoint.name)
    return int(match[1]) if match else None


def is_saved(checkpoint: Path) -> bool:
    """Trainer writes its own state last, so a save has ended once that file reads."""
    try:
        json.loads((checkpoint / TRAINER_STATE_NAME).read_bytes())
    except OSError, ValueError:
        return False
    return True


def is_whole(checkpoint: Path) -> bool:
    """Saved to the end, and PDD's state, if it has one, passes its checksums."""
    try:
        with zipfile.ZipFile(checkpoint / STATE_NAME) as state:
            return is_saved(checkpoint) and state.testzip() is None
    except FileNotFoundError:
        return is_saved(checkpoint)
    except zipfile.BadZipFile, OSError:
        return False


def checkpoints(run_dir: Path) -> list[Path]:
    """The latest first."""
    numbered = {path: step for path in run_dir.glob("checkpoint-*") if (step := step_of(path)) is not None}
    return sorted(filter(Path.is_dir, numbered), key=numbered.__getitem__, reverse=True)


def saved_checkpoints(run_dir: Path) -> list[Path]:
    """Those whose save ended, the latest first."""
    return list(filter(is_saved, checkpoints(run_dir)))
