"""Which files in a folder belong to the run, and so may be uploaded."""

import json
from dataclasses import asdict, dataclass, field
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from ..files import atomic_write
from ..selection.history import HISTORY_NAME

MANIFEST_NAME = ".pdd_files.json"
MANIFEST_VERSION = 1
CARD_NAME = "README.md"
SPARE_CARD_NAME = "README.generated.md"
SETTINGS_NAME = "settings.yaml"
FIGURES_DIR = "figures"
FIGURE_NAMES = ("datapoints.png", "class_scores.png", "class_share.png")

# What `from_pretrained` reads beside the weights. Users often save these themselves, not through the trainer.
_COMPANIONS = (
    "config.json",
    "added_tokens.json",
    "merges.txt",
    "preprocessor_config.json",
    "processor_config.json",
    "sentencepiece.bpe.model",
    "special_tokens_map.json",
    "spiece.model",
    "spm.model",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "vocab.json",
    "vocab.txt",
)
_RESULTS = (
    HISTORY_NAME,
    "trainer_state.json",
    *(f"{split}_results.json" for split in ("all", "train", "eval", "test")),
)
FIGURE_FILES = tuple(f"{FIGURES_DIR}/{name}" for name in FIGURE_NAMES)
_CARD = (CARD_NAME, SPARE_CARD_NAME, *FIGURE_FILES)
_RESUME_STATE = ("pdd_state.npz", "trainer_state.json", "optimizer.pt", "scheduler.pt", "scaler.pt", "rng_state*.pth")
_WEIGHTS = ("model*.safetensors*", "pytorch_model*.bin*", "adapter_*")
RUN_FILES = (*_COMPANIONS, *_RESULTS, *_WEIGHTS, *FIGURE_FILES)
"""Patterns for what a run saves and uploads under a standard name, but for its card."""
_WRITTEN_WHOLE = ("*.safetensors", "*.bin", "*.json", "*.pt", "*.pth", "*.npz")
_NEVER = (".*", "checkpoint-*", "*.log", "*.out", "runs", "wandb")

Listing = dict[str, tuple[int, int]]


def _matches(name: str, patterns: tuple[str, ...]) -> bool:
    return any(fnmatch(name, pattern) for pattern in patterns)


def list_folder(folder: Path) -> Listing:
    """The size and modification time of each entry, to tell later what a save wrote."""
    listing = {}
    for path in folder.glob("*"):
        if not _matches(path.name, _NEVER):
            try:
                stat = path.stat()
            except FileNotFoundError:  # a broken link, or another process's temporary file
                continue
            listing[path.name] = (stat.st_size, stat.st_mtime_ns)
    return listing


def _written_since(folder: Path, before: Listing) -> set[str]:
    """Files that were made or rewritten since `before` was taken."""
    names = set()
    for name, (size, modified) in list_folder(folder).items():
        path = folder / name
        if name not in before:
            names.add(name)
            inside = (file.relative_to(folder) for file in path.rglob("*"))
            names.update(file.as_posix() for file in inside if not any(part[0] == "." for part in file.parts))
        # Any other kind of file that grew meanwhile is somebody's log.
        elif modified != before[name][1] and (size <= before[name][0] or _matches(name, _WRITTEN_WHOLE)):
            names.add(name)
    return {name for name in names if (folder / name).is_file()}


def saved_since(folder: Path, before: Listing) -> set[str]:
    """The model's files among those written. Other processes may already be adding their state to a checkpoint."""
    return {name for name in _written_since(folder, before) if not _matches(name, (CARD_NAME, *_RESUME_STATE))}


@dataclass
class Manifest:
    """What the trainer saved in a folder, and how it was asked to publish it. Never uploaded itself."""

    files: list[str] = field(default_factory=list)
    private: bool | None = None
    revision: str | None = None
    card_facts: dict[str, Any] | None = None
    """What a card would say about the saved weights; `None` once their card has been written."""

    @classmethod
    def load(cls, folder: Path) -> "Manifest":
        path = folder / MANIFEST_NAME
        if not path.is_file():
            return cls()
        stored = json.loads(path.read_text(encoding="utf-8"))
        if (version := stored.pop("version", None)) != MANIFEST_VERSION:
            raise ValueError(
                f"{path} has format version {version}, and this hf_pdd reads version {MANIFEST_VERSION}. "
                "Upgrade hf_pdd."
            )
        return cls(**stored)

    def save(self, folder: Path) -> None:
        with atomic_write(folder / MANIFEST_NAME) as file:
            file.write(json.dumps({"version": MANIFEST_VERSION, **asdict(self)}, indent=2, default=str).encode())


def record(folder: Path, files: set[str], **settings: Any) -> None:
    """Add `files` to the folder's manifest, and update its other fields."""
    stored = asdict(Manifest.load(folder))
    kept = {name for name in stored["files"] if (folder / name).is_file()}
    if any(name.endswith(".safetensors") for name in files):  # an earlier run's weights would shadow the new ones
        kept = {name for name in kept if not _matches(name, _WEIGHTS)}
    Manifest(**{**stored, **settings, "files": sorted(kept | files)}).save(folder)


def existing(folder: Path, names: set[str]) -> dict[str, Path]:
    return {name: folder / name for name in sorted(names) if (folder / name).is_file()}


def model_files(folder: Path) -> dict[str, Path]:
    """The saved model and its preprocessing, by their names in the repository."""
    return existing(folder, {*Manifest.load(folder).files, *_COMPANIONS, HISTORY_NAME})


def run_files(folder: Path) -> dict[str, Path]:
    """The model, the card and the results."""
    return model_files(folder) | existing(folder, {*_RESULTS, *_CARD})


def checkpoint_files(folder: Path, before: Listing) -> dict[str, Path]:
    """All that resuming needs. `before` lists the folder ahead of the save, which an earlier run may have filled."""
    state = {path.name for pattern in _RESUME_STATE for path in folder.glob(pattern)}
    return model_files(folder) | existing(folder, state | _written_since(folder, before))
