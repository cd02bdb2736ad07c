"""Finding a run's checkpoints. A kill can leave one half written."""

import json
import math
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
    return _epoch_of(checkpoint) < math.inf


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
    """The latest first. One whose save did not end counts as the latest."""
    found = [path for path in run_dir.glob("checkpoint-*") if step_of(path) is not None and path.is_dir()]
    # PDD's step numbers fall on resuming with larger steps. Trainer's never do, but its epochs can, on a stream.
    by_epoch = any((path / STATE_NAME).exists() for path in found)
    return sorted(found, key=lambda path: (_epoch_of(path) if by_epoch else 0, step_of(path)), reverse=True)


def saved_checkpoints(run_dir: Path) -> list[Path]:
    """Those whose save ended, the latest first."""
    return list(filter(is_saved, checkpoints(run_dir)))


def _epoch_of(checkpoint: Path) -> float:
    """Infinite if Trainer's state cannot be read."""
    try:
        return json.loads((checkpoint / TRAINER_STATE_NAME).read_bytes()).get("epoch") or 0
    except OSError, ValueError:
        return math.inf
