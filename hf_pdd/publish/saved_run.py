"""Publishing a saved folder, with no trainer at hand."""

import re
import warnings
from pathlib import Path

from huggingface_hub import CommitInfo

from ..checkpoints import saved_checkpoints
from ..selection.history import HISTORY_NAME, History
from .card import CardFacts, write_card
from .card_file import generating_card, is_edited, read_card, seal
from .manifest import CARD_NAME, Manifest, run_files
from .upload import Repo, Stage, retry_hint

_EXAMPLE_REPO = re.compile(r'(model="|from_pretrained\((?:base_model, )?"|hf_hub_download\("|"hf-hub:)[^"\n]+')


def push_run(folder: Path, repo_id: str, private: bool | None = None, revision: str | None = None) -> CommitInfo:
    """Upload what a trainer saved in `folder`, as privately as the run asked, unless `private` says otherwise."""
    folder = _folder_with_model(folder)
    stored = Manifest.load(folder)
    repo = Repo(repo_id, None, stored.private if private is None else private, revision or stored.revision)
    write_pending_card(folder, folder)
    stage = Stage(folder).add(run_files(folder))
    _point_card_at(stage.path / CARD_NAME, repo.id)
    with retry_hint(folder, repo_id):
        return repo.upload(stage, "Upload with hf-pdd")


def write_pending_card(saved: Path, target: Path) -> None:
    """Write the card of weights that were saved without one, or they would lie under other weights' results."""
    if facts := Manifest.load(saved).card_facts:
        history = History.load(saved) if (saved / HISTORY_NAME).is_file() else History()
        with generating_card(target):
            # A card in mid-run goes without figures, which would hold up training.
            write_card(target, CardFacts(**facts), history, figures=history.finished)


def _folder_with_model(folder: Path) -> Path:
    if Manifest.load(folder).files:
        return folder
    saved = saved_checkpoints(folder)
    if not saved or not Manifest.load(saved[0]).files:
        raise FileNotFoundError(f"{folder} holds no model that PDDTrainer saved. Call trainer.save_model() first.")
    warnings.warn(f"{folder} holds no final model, so {saved[0].name} is pushed.", stacklevel=3)
    return saved[0]


def _point_card_at(card: Path, repo_id: str) -> None:
    """Make a generated card's examples load the repository that it goes to, whichever it was written for."""
    text = read_card(card)
    if text and not is_edited(text):
        text = seal(_EXAMPLE_REPO.sub(lambda found: found[1] + repo_id, text))
        card.write_text(text, encoding="utf-8", newline="\n")
