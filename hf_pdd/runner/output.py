"""A run's folder: whether to start, resume or refuse."""

import json
import re
import shutil
from pathlib import Path
from typing import Any

import yaml

from ..files import atomic_write
from ..publish.manifest import SETTINGS_NAME
from ..selection.history import HISTORY_NAME
from .settings import Settings

RESULTS_NAME = "all_results.json"
MEND = "Choose another --output_dir, or add --overwrite_output_dir to start again."

# These leave the weights as they are, so they may change when a run resumes.
_HARMLESS = re.compile(
    r"(hub|log|logging|save|ddp)_.*|dataloader_(?!drop_last).*|output_dir|push_to_hub|report_to|run_name|disable_tqdm"
    r"|cache_dir|eval_strategy|eval_steps|per_device_eval_batch_size"
)


def finished_results(settings: Settings) -> dict[str, Any] | None:
    """The results of this very run, if its folder holds them and the user has not asked to start again."""
    path = settings.output_dir / RESULTS_NAME
    if settings.options.overwrite_output_dir or not path.exists() or _changes(settings):
        return None
    return json.loads(path.read_text(encoding="utf-8"))


def checkpoint_to_resume(settings: Settings) -> str | None:
    """Raise if the run would replace another's work unasked."""
    folder, chosen = settings.output_dir, settings.values.get("resume_from_checkpoint")
    # Trainer writes this file last.
    states = sorted(folder.glob("checkpoint-*[0-9]/trainer_state.json"), key=lambda state: _step(state.parent))
    if chosen and str(chosen).lower() not in ("true", "false"):
        return chosen
    if settings.options.overwrite_output_dir:
        return None
    if (folder / RESULTS_NAME).exists():
        raise FileExistsError(f"{folder} holds a finished run. {MEND}")
    if not (folder / SETTINGS_NAME).exists() and (states or any(folder.glob("*.safetensors"))):
        raise FileExistsError(f"{folder} holds a model that no recipe wrote. {MEND}")
    if states and (changes := _changes(settings)):
        raise FileExistsError(f"{folder} holds an unfinished run with other settings: {changes}. {MEND}")
    if states and str(chosen).lower() == "false":
        raise FileExistsError(f"{folder} holds an unfinished run. {MEND}")
    return str(states[-1].parent) if states else None


def start(settings: Settings, resuming: bool) -> None:
    """Write the settings, and remove whatever would make an earlier run look like this one."""
    folder = settings.output_dir
    (folder / RESULTS_NAME).unlink(missing_ok=True)
    if not resuming:
        (folder / HISTORY_NAME).unlink(missing_ok=True)
        for checkpoint in folder.glob("checkpoint-*[0-9]"):
            shutil.rmtree(checkpoint)
    with atomic_write(folder / SETTINGS_NAME) as file:
        file.write(f"# hf-pdd train {settings.recipe.name} --config {SETTINGS_NAME} --output_dir DIR\n".encode())
        yaml.safe_dump(settings.resolved(), file, encoding="utf-8", allow_unicode=True)


def finish(folder: Path, results: dict[str, Any]) -> None:
    with atomic_write(folder / RESULTS_NAME) as file:
        file.write(json.dumps(results, indent=2, sort_keys=True).encode())


def _step(checkpoint: Path) -> int:
    return int(re.split(r"\D", checkpoint.name)[-1])


def _changes(settings: Settings) -> str:
    path = settings.output_dir / SETTINGS_NAME
    old, new = yaml.safe_load(path.read_bytes()) if path.exists() else {}, settings.resolved()
    changed = [name for name in sorted(old | new) if old.get(name) != new.get(name) and not _HARMLESS.fullmatch(name)]
    return ", ".join(f"{name} was {old.get(name)} and is now {new.get(name)}" for name in changed)
