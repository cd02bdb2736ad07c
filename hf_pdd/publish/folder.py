"""A saved folder: which of its files a save wrote, and so may be uploaded."""

import json
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from ..checkpoints import STATE_NAME, TRAINER_STATE_NAME
from ..files import atomic_write
from ..report import CONFUSION_NAME, FIGURE_NAMES, FIGURES_DIR
from ..selection.history import HISTORY_NAME

MANIFEST_NAME, MANIFEST_VERSION = ".pdd_files.json", 1
CARD_NAME, SPARE_CARD_NAME, SETTINGS_NAME = "README.md", "README.generated.md", "settings.yaml"
FIGURE_FILES = tuple(f"{FIGURES_DIR}/{name}" for name in (*FIGURE_NAMES, CONFUSION_NAME))
RESULTS = (TRAINER_STATE_NAME, *(f"{split}_results.json" for split in ("all", "train", "eval", "test")))
RESUME_STATE = (STATE_NAME, TRAINER_STATE_NAME, "optimizer.pt", "scheduler.pt", "scaler.pt", "rng_state*.pth")
# What `from_pretrained` reads beside the weights. Users often save these themselves, not through the trainer.
COMPANIONS = (
    *("config.json", "preprocessor_config.json", "processor_config.json", "added_tokens.json", "merges.txt"),
    *("sentencepiece.bpe.model", "special_tokens_map.json", "spiece.model", "spm.model", "tokenizer.json"),
    *("tokenizer.model", "tokenizer_config.json", "vocab.json", "vocab.txt", HISTORY_NAME),
)


@dataclass
class Manifest:
    """What the latest save wrote, and how the run asked to be published. Never uploaded itself."""

    files: list[str] = field(default_factory=list)
    private: bool | None = None
    revision: str | None = None
    card_facts: dict[str, Any] | None = None
    """What a card would say about the saved weights; `None` once their card has been written."""

    @classmethod
    def load(cls, folder: Path) -> Manifest:
        if not (path := folder / MANIFEST_NAME).is_file():
            return cls()
        try:
            stored = json.loads(path.read_bytes())
        except ValueError:
            raise ValueError(f"{path} is damaged. Delete it, and save the model again.") from None
        if (version := stored.pop("version", None)) != MANIFEST_VERSION:
            raise ValueError(f"{path} has format version {version}, not {MANIFEST_VERSION}. Upgrade hf_pdd.")
        return cls(**stored)

    def save(self, folder: Path) -> None:
        with atomic_write(folder / MANIFEST_NAME) as file:
            file.write(json.dumps({"version": MANIFEST_VERSION, **asdict(self)}, indent=2, default=str).encode())


def matching(folder: Path, patterns: Iterable[str] = ("**/*",)) -> set[str]:
    """The names of the files that match, but for hidden ones."""
    names = (path.relative_to(folder).as_posix() for one in patterns for path in folder.glob(one) if path.is_file())
    return {name for name in names if "/." not in f"/{name}"}


def model_files(folder: Path) -> set[str]:
    return {name for name in (*Manifest.load(folder).files, *COMPANIONS) if (folder / name).is_file()}


def run_files(folder: Path) -> set[str]:
    """The model, the card and the results."""
    return model_files(folder) | matching(folder, (*RESULTS, CARD_NAME, SPARE_CARD_NAME, *FIGURE_FILES))


@contextmanager
def saving(folder: Path, in_place: bool) -> Iterator[Path]:
    """Yield an empty folder, so that all in it is the save's. It then moves into `folder`, its manifest last."""
    scratch = folder / ".pdd_saving"
    shutil.rmtree(scratch, ignore_errors=True)
    empty = folder if in_place else scratch / folder.absolute().name
    empty.mkdir(parents=True, exist_ok=True)
    try:
        yield empty
        if not in_place:
            (folder / MANIFEST_NAME).unlink(missing_ok=True)
            for path in sorted(empty.rglob("*"), key=lambda path: (path.name == MANIFEST_NAME, path)):
                target = folder / path.relative_to(empty)
                target.mkdir(exist_ok=True) if path.is_dir() else path.replace(target)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
