"""Uploading one folder to a model repository."""

import os
import re
import shlex
import shutil
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import yaml
from huggingface_hub import CommitInfo, HfApi, ModelCard, get_token
from huggingface_hub.errors import HfHubHTTPError

from ..checkpoints import saved_checkpoints
from ..files import link_or_copy
from .card import write_pending_card
from .card_file import is_edited, read_card, warn_of_edit, write_sealed
from .folder import CARD_NAME, SETTINGS_NAME, SPARE_CARD_NAME, Manifest, run_files
from .secrets import public

# In the template's examples, but not in the line that builds a base model.
_EXAMPLE_REPO = re.compile(r'(model="|pretrained\((?:base_model, )?"|download\("|"hf-hub:)[^"\n]+(?="(?!, num_))')


class Export(TemporaryDirectory[str]):
    """A hidden folder that holds exactly what one upload sends, safe from later saves and checkpoint rotation."""

    def __init__(self, parent: Path) -> None:
        super().__init__(prefix=".pdd_upload-", dir=parent if os.access(parent, os.W_OK) else None)
        self.path = Path(self.name)

    def add(self, folder: Path, names: Iterable[str], prefix: str = "") -> Export:
        for name in names:
            source, target = folder / name, self.path / prefix / name
            if name == SETTINGS_NAME:
                target.write_text(yaml.safe_dump(public(yaml.safe_load(source.read_bytes()))), encoding="utf-8")
            else:  # Cards and results are rewritten in place, so they cannot share a link.
                target.parent.mkdir(parents=True, exist_ok=True)
                (shutil.copyfile if source.suffix in (".md", ".json") else link_or_copy)(source, target)
        return self


@contextmanager
def retry_hint(folder: Path, repo_id: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        command = shlex.join(["hf-pdd", "push", str(folder), "--repo", repo_id])
        error.add_note(f"The upload failed, but the run is saved. Try again with: {command}")
        raise


class Repo:
    """A model repository that exists, and that the token may write to."""

    def __init__(self, name: str, token: str | None, private: bool | None, revision: str | None) -> None:
        self.token, self.revision, self.id = token or get_token(), revision, ""
        if not self.token:
            raise PermissionError(f"Pushing to {name} needs a token, and none was found. Run `hf auth login`.")
        self.api = HfApi(token=self.token, library_name="hf_pdd")
        try:
            self.id = self.api.create_repo(name, private=private, exist_ok=True).repo_id
            if private and self.api.model_info(self.id).private is False:
                raise ValueError(f"{self.id} exists and is public. Make it private in its settings, or rename yours.")
            if revision not in (None, "main") and not revision.startswith("refs/"):
                self.api.create_branch(self.id, branch=revision, exist_ok=True)
            self.api.auth_check(self.id, write=True)  # `create_repo` passes with any token if the repository exists
        except HfHubHTTPError as error:
            if (status := error.response.status_code) in (401, 403):
                fix = "Check the name, and run `hf auth login` with a write token."
                raise PermissionError(f"The Hub answered {status}: no write access to {name}. {fix}") from error
            if not self.id or status not in (404, 405, 501):  # mirrors of the Hub serve only part of its API
                raise

    def upload(self, export: Export, message: str | None, source: Path) -> CommitInfo:
        """Send `export`, which was made from `source`, and remove it."""
        # Shorter strings occur in any file by chance.
        tokens = [token.encode() for token in (self.token, get_token()) if token and len(token) >= 10]
        with export, retry_hint(source, self.id):
            for path in export.path.rglob("*"):
                small = path.is_file() and path.suffix != ".safetensors" and path.stat().st_size < 2**26
                if small and any(token in path.read_bytes() for token in tokens):
                    raise ValueError(f"{path.relative_to(export.path)} holds your Hugging Face token. Remove it.")
            self._fit_card(export.path / CARD_NAME)
            # An earlier upload's adapter would be loaded on top of whole weights.
            stale = None if any(export.path.glob("adapter_*")) else ["adapter_config.json", "adapter_model.*"]
            upload = partial(self.api.upload_folder, repo_id=self.id, revision=self.revision)
            return upload(folder_path=export.path, commit_message=message, delete_patterns=stale)

    def _fit_card(self, card: Path) -> None:
        """Keep what someone wrote on the Hub's own copy, and make a generated card's examples load this repository."""
        local, remote = read_card(card), ""
        if local and self.api.file_exists(self.id, CARD_NAME, revision=self.revision):
            with TemporaryDirectory() as to:
                remote = read_card(self.api.hf_hub_download(self.id, CARD_NAME, revision=self.revision, cache_dir=to))
        if not local or is_edited(local):
            if is_edited(remote) and remote != local:
                warnings.warn(f"Your edited {CARD_NAME} replaces another edited card on {self.id}.", stacklevel=2)
            return
        whole = "with Progressive Data Dropout (PDD), which" in local  # not another trainer's card
        ours = ModelCard(_EXAMPLE_REPO.sub(lambda found: found[1] + self.id, local) if whole else local, True)
        theirs = ModelCard(remote or "---\n{}\n---\n", ignore_metadata_errors=True)
        for key, value in theirs.data.to_dict().items():  # such as the licence chosen when the repository was made
            if key not in ("model-index", "base_model", "datasets", "pipeline_tag") and not ours.data.get(key):
                ours.data[key] = value
        write_sealed(card, str(ours))
        if is_edited(remote) and theirs.text.strip():
            card.replace(card.with_name(SPARE_CARD_NAME))
            warn_of_edit(f"The card on {self.id}")


def export_run(folder: Path) -> Export:
    """All that a push of `folder` sends."""
    if not Manifest.load(folder).files:
        raise FileNotFoundError(f"{folder} holds no model of PDDTrainer's. Check the path, or call save_model().")
    write_pending_card(folder, folder)
    theirs = {SPARE_CARD_NAME} if is_edited(read_card(folder / SPARE_CARD_NAME)) else set()
    return Export(folder).add(folder, run_files(folder) - theirs)


def push_run(folder: Path, name: str, private: bool | None, revision: str | None, token: str | None) -> CommitInfo:
    """Upload what a trainer saved in `folder`, as privately as the run asked, unless `private` says otherwise."""
    if not Manifest.load(folder).files and (saved := saved_checkpoints(folder)):
        warnings.warn(f"{folder} holds no final model, so {saved[0].name} is pushed.", stacklevel=2)
        folder = saved[0]
    asked, export = Manifest.load(folder), export_run(folder)
    repo = Repo(name, token, asked.private if private is None else private, revision or asked.revision)
    return repo.upload(export, "Upload with hf-pdd", folder)
