"""Which files in a folder a recipe wrote. It removes or replaces no others."""

import json
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from ..checkpoints import STATE_NAME, step_of
from ..files import atomic_write, link_or_copy
from ..publish.folder import COMPANIONS, FIGURE_FILES, MANIFEST_NAME, RESULTS, SETTINGS_NAME
from ..report.sheets import CLASSES_NAME, DOUBTFUL_NAME, PREDICTIONS_NAME
from ..selection.history import HISTORY_NAME

LEDGER_NAME = ".pdd_run.json"
LEDGER_VERSION = 1
SETTINGS_HEADER = "# hf-pdd train "
LOCK_NAME = ".pdd_run.lock"
REPLACED_NAME = ".pdd_replaced"
UPLOAD_DUE_NAME = ".pdd_upload_due"

_TRASH_NAME = ".pdd_trash"
# All that a run may write. Trainer's rotation deletes any folder that is named like a checkpoint.
_RESERVED = (
    *(
        MANIFEST_NAME,
        SETTINGS_NAME,
        *COMPANIONS,
        *RESULTS,
        *FIGURE_FILES,
        CLASSES_NAME,
        DOUBTFUL_NAME,
        PREDICTIONS_NAME,
    ),
    *(
        "checkpoint-*",
        "training_args.bin",
        "chat_template.*",
        "model*.safetensors*",
        "pytorch_model*.bin*",
        "adapter_*",
    ),
)


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """The system lets go of the lock if the process dies."""
    try:
        lock = FileLock(folder / LOCK_NAME).acquire(timeout=0)
    except Timeout:
        raise FileExistsError(f"Another run is using {folder}. Choose another --output_dir.") from None
    with lock:
        yield


def reserved(folder: Path) -> set[str]:
    """The entries that stand where a run may write."""
    return {path.relative_to(folder).as_posix() for pattern in _RESERVED for path in folder.glob(pattern)}


def owned(folder: Path) -> set[str]:
    """The entries that a run wrote, or had said it was about to."""
    ledger, settings = folder / LEDGER_NAME, folder / SETTINGS_NAME
    if ledger.is_file():
        try:
            stored = json.loads(ledger.read_bytes())
        except ValueError:
            raise ValueError(
                f"{ledger} is damaged. Delete it, and the run's files will be told by their names."
            ) from None
        if stored["version"] != LEDGER_VERSION:
            raise ValueError(f"{ledger} has format version {stored['version']}. Upgrade hf_pdd.")
        made_later = {path.relative_to(folder).as_posix() for name in stored["patterns"] for path in folder.glob(name)}
        return made_later | {name for name in stored["names"] if (folder / name).exists()}
    if not settings.is_file() or not settings.read_bytes().startswith(SETTINGS_HEADER.encode()):
        return set()
    # A folder from before there was a ledger: the usual names, and the checkpoints that a trainer saved.
    return {name for name in reserved(folder) if not name.startswith("checkpoint-") or _is_trainers(folder / name)}


def claim(folder: Path, names: Iterable[str] = (), final_save: bool = False) -> None:
    """Note `names` before they are written. A `final_save` may write any usual name, until the next claim."""
    patterns = [pattern for pattern in _RESERVED if final_save and pattern != "checkpoint-*"]
    later = {MANIFEST_NAME, SETTINGS_NAME, HISTORY_NAME, *FIGURE_FILES}
    stored = {"version": LEDGER_VERSION, "names": sorted({*owned(folder), *later, *names}), "patterns": patterns}
    with atomic_write(folder / LEDGER_NAME) as file:
        file.write(json.dumps(stored, indent=2).encode())


def remove(folder: Path, names: Iterable[str]) -> None:
    """Each entry goes at once, so that no half of a checkpoint is left under its name."""
    trash = folder / _TRASH_NAME
    shutil.rmtree(trash, ignore_errors=True)
    for path in (folder / name for name in names):
        if path.is_dir():
            shutil.rmtree(path.replace(trash))
        else:
            path.unlink(missing_ok=True)


def set_aside(folder: Path, names: Iterable[str]) -> None:
    """Keep a finished run's files until the one that replaces it has finished too. They appear there all at once."""
    remove(folder, [REPLACED_NAME])
    for name in names:
        if (folder / name).is_file():
            link_or_copy(folder / name, folder / _TRASH_NAME / name)
    (folder / _TRASH_NAME).replace(folder / REPLACED_NAME)


def _is_trainers(path: Path) -> bool:
    return step_of(path) is not None and any((path / name).exists() for name in (STATE_NAME, "training_args.bin"))
