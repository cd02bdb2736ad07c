"""A run's folder: whether to start, resume or refuse."""

import json
import logging
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields
from pathlib import Path
from typing import Any

import yaml

from ..checkpoints import TRAINER_STATE_NAME, is_saved, saved_checkpoints
from ..files import atomic_write
from ..publish.card_file import is_edited, read_card
from ..publish.folder import CARD_NAME, MANIFEST_NAME, SETTINGS_NAME
from ..publish.upload import push_run
from . import ownership
from .settings import Settings

logger = logging.getLogger(__name__)

RESULTS_NAME = "all_results.json"
ADVICE = "Choose another --output_dir, or add --overwrite_output_dir to start again."

# These leave the weights as they are, so they may change when a run resumes.
_HARMLESS = re.compile(
    r"(hub|log|logging|save|ddp)_.*|dataloader_(?!drop_last).*|output_dir|push_to_hub|report_to|run_name|disable_tqdm"
    r"|cache_dir|eval_strategy|eval_steps|per_device_eval_batch_size"
)
# Recipes' defaults for these were others in 0.1.0.
_RETUNED = ("image_size", "shift", "model_args", "crop_probability")


def finished_results(settings: Settings) -> dict[str, Any] | None:
    """The results of this very run, if its folder holds them and the user has not asked to start again."""
    path = settings.output_dir / RESULTS_NAME
    if settings.options.overwrite_output_dir or not path.exists() or _changes(settings):
        return None
    return json.loads(path.read_text(encoding="utf-8"))


def as_begun(settings: Settings) -> Settings:
    """An unfinished run keeps the defaults that it began with."""
    folder = settings.output_dir
    if settings.options.overwrite_output_dir or (folder / RESULTS_NAME).exists() or not saved_checkpoints(folder):
        return settings
    stored, now = _then_and_now(settings)
    changed = [name for name in _RETUNED if name in stored and stored[name] != now.get(name)]
    return settings.but(**{name: stored[name] for name in changed if name in now and name not in settings.given})


def checkpoint_to_resume(settings: Settings) -> str | None:
    """Raise if the run would replace another's work unasked, or anything that no recipe wrote."""
    folder, chosen = settings.output_dir, settings.values.get("resume_from_checkpoint")
    given = Path(chosen).expanduser() if chosen and str(chosen).lower() not in ("true", "false") else None
    if given and not is_saved(given):
        raise FileNotFoundError(f"{given} is not a whole checkpoint. Give a folder such as {folder}/checkpoint-500.")
    if foreign := sorted(ownership.reserved(folder) - ownership.owned(folder)):
        raise FileExistsError(
            f"{folder} holds {', '.join(foreign[:5])}, which no recipe wrote and this run could replace. "
            "Move that elsewhere, or choose another --output_dir."
        )
    if settings.options.overwrite_output_dir:
        return str(given) if given else None
    if (folder / RESULTS_NAME).exists():
        raise FileExistsError(f"{folder} holds a finished run. {ADVICE}")
    saved = saved_checkpoints(folder)
    if given and (not saved or _is_inside(given, folder)):
        return str(given)
    if saved and (changes := _changes(settings)):
        raise FileExistsError(f"{folder} holds an unfinished run with other settings: {changes}. {ADVICE}")
    if saved and str(chosen).lower() == "false":
        raise FileExistsError(f"{folder} holds an unfinished run. {ADVICE}")
    return _before_early_stop(saved) if saved else None


def _before_early_stop(saved: list[Path]) -> str:
    """Trainer would train on from a checkpoint at which patience ran out. From the one before, it stops again."""
    callbacks = json.loads((saved[0] / TRAINER_STATE_NAME).read_bytes()).get("stateful_callbacks") or {}
    own = callbacks.get("EarlyStoppingCallback")
    spent = own and own["attributes"]["early_stopping_patience_counter"] >= own["args"]["early_stopping_patience"]
    return str(saved[1] if spent and len(saved) > 1 else saved[0])


def check_unused(folder: Path) -> None:
    """Refuse at once, before the data is read, if a run is going on there."""
    if (folder / ownership.LOCK_NAME).exists():
        with ownership.locked(folder):
            pass


@contextmanager
def held(settings: Settings, checkpoint: str | None) -> Iterator[None]:
    """Lock the folder, and check that it is still as it was when `checkpoint` was chosen."""
    with ownership.locked(settings.output_dir):
        if checkpoint_to_resume(settings) != checkpoint:
            raise FileExistsError(f"Another run has written to {settings.output_dir} meanwhile. {ADVICE}")
        yield


def start(settings: Settings, checkpoint: str | None) -> None:
    """Remove what an earlier run left, but for the checkpoints that this one goes on from. Write the settings."""
    folder = settings.output_dir
    ownership.claim(folder)
    stale = ownership.owned(folder)
    if checkpoint and _is_inside(Path(checkpoint), folder):
        replacing = settings.options.overwrite_output_dir
        stale -= {Path(checkpoint).name} if replacing else {name for name in stale if name.startswith("checkpoint-")}
    if not is_edited(read_card(folder / CARD_NAME)):
        stale.add(CARD_NAME)
    if (folder / RESULTS_NAME).exists():
        ownership.set_aside(folder, stale | {CARD_NAME})
        logger.info(f"Until this run has finished, the one that it replaces is in {folder / ownership.REPLACED_NAME}.")
    # Without the first of these it is not a finished run, and without the second the folder cannot be pushed.
    ownership.remove(
        folder, [RESULTS_NAME, MANIFEST_NAME, ownership.UPLOAD_DUE_NAME, *sorted(stale - {SETTINGS_NAME})]
    )
    with atomic_write(folder / SETTINGS_NAME) as file:
        header = f"{ownership.SETTINGS_HEADER}{settings.recipe.name} --config {SETTINGS_NAME} --output_dir DIR\n"
        file.write(header.encode())
        yaml.safe_dump(settings.resolved(), file, encoding="utf-8", allow_unicode=True)


def finish(folder: Path, results: dict[str, Any], upload_due: bool) -> None:
    """This marks the run finished, so only the upload comes after it."""
    ownership.claim(folder, [RESULTS_NAME])
    if upload_due:
        (folder / ownership.UPLOAD_DUE_NAME).touch()
    with atomic_write(folder / RESULTS_NAME) as file:
        file.write(json.dumps(results, indent=2, sort_keys=True).encode())
    ownership.remove(folder, [ownership.REPLACED_NAME])


def finish_upload(settings: Settings) -> dict[str, Any] | None:
    """If this very run was stopped between its results and the end of its upload, upload it and return the results."""
    folder, values = settings.output_dir, settings.values
    due = values.get("push_to_hub") and (folder / ownership.UPLOAD_DUE_NAME).exists()
    if not (results := finished_results(settings) if due else None):
        return None
    if os.environ.get("RANK", "0") == "0":
        with ownership.locked(folder):
            name = values.get("hub_model_id") or folder.absolute().name
            push_run(folder, name, values.get("hub_private_repo"), values.get("hub_revision"), values.get("hub_token"))
            (folder / ownership.UPLOAD_DUE_NAME).unlink()
    return results


def _is_inside(checkpoint: Path, folder: Path) -> bool:
    return checkpoint.resolve().parent == folder.resolve()


def _then_and_now(settings: Settings) -> tuple[dict[str, Any], dict[str, Any]]:
    """The settings that the folder's run was begun with, and the present ones."""
    path = settings.output_dir / SETTINGS_NAME
    try:
        stored = dict(yaml.safe_load(path.read_bytes())) if path.exists() else {}
    except yaml.YAMLError, TypeError, ValueError:
        raise ValueError(f"{path} is damaged, so this run cannot be compared with that one. {ADVICE}") from None
    stored.pop("start_size", None)  # A run that 0.1.0 began with smaller crops goes on at the full size.
    now = settings.resolved()
    # An earlier release's file lacks the options that came later.
    defaults = {option.name: option.default for option in fields(settings.options) if option.name in now}
    return (defaults | stored if stored else {}), now


def _changes(settings: Settings) -> str:
    old, new = _then_and_now(settings)
    changed = [name for name in sorted(old | new) if old.get(name) != new.get(name) and not _HARMLESS.fullmatch(name)]
    return ", ".join(f"{name} was {old.get(name)} and is now {new.get(name)}" for name in changed)
