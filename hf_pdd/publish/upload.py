"""Uploading a chosen set of files to a model repository."""

import os
import shlex
import shutil
import tempfile
import warnings
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from pathlib import Path

import yaml
from huggingface_hub import CommitInfo, HfApi, ModelCard, get_token
from huggingface_hub.errors import EntryNotFoundError, HfHubHTTPError

from .card_file import is_edited, read_card, seal
from .manifest import CARD_NAME, SETTINGS_NAME, SPARE_CARD_NAME
from .secrets import find_token, redact, reproduces

_RUN_METADATA = ("model-index", "base_model", "datasets", "pipeline_tag")


class Stage:
    """A hidden folder that holds exactly what one upload sends, safe from checkpoint rotation."""

    def __init__(self, parent: Path) -> None:
        # Beside the files, so that they can be hard-linked. Removed when this object is, at the latest.
        where = parent if os.access(parent, os.W_OK) else None
        self._directory = tempfile.TemporaryDirectory(prefix=".pdd_upload-", dir=where)
        self.path = Path(self._directory.name)

    def add(self, files: dict[str, Path], copy: bool = False) -> "Stage":
        """`copy` is for files that may be rewritten in place before the upload ends."""
        for name, source in files.items():
            target = self.path / name
            target.parent.mkdir(parents=True, exist_ok=True)
            if name == SETTINGS_NAME:
                settings = redact(yaml.safe_load(source.read_text(encoding="utf-8")))
                settings = {key: value for key, value in settings.items() if reproduces(key)}
                target.write_text(yaml.safe_dump(settings, sort_keys=False), encoding="utf-8")
            elif copy or source.suffix == ".md" or not _link(source, target):
                shutil.copyfile(source, target)
        return self

    def remove(self) -> None:
        self._directory.cleanup()


def _link(source: Path, target: Path) -> bool:
    try:
        target.hardlink_to(source.resolve())
    except OSError:  # not every file system has hard links
        return False
    return True


@contextmanager
def _unless_absent() -> Iterator[None]:
    """Skip a step whose file or route is missing: mirrors of the Hub serve only part of its API."""
    try:
        yield
    except EntryNotFoundError:
        pass
    except HfHubHTTPError as error:
        if error.response.status_code not in (404, 405, 501):
            raise


@contextmanager
def retry_hint(folder: Path, repo_id: str) -> Iterator[None]:
    """Add to any error the command that tries the upload again."""
    try:
        yield
    except Exception as error:
        command = shlex.join(["hf-pdd", "push", str(folder), "--repo", repo_id])
        error.add_note(f"The upload failed, but the run is saved. Try again with: {command}")
        raise


class Repo:
    """A model repository that exists, and that the token may write to."""

    def __init__(self, name: str, token: str | None, private: bool | None, revision: str | None) -> None:
        self.token = token or get_token()
        if not self.token:
            raise PermissionError(
                f"Pushing to {name} needs a Hugging Face token, and none was found. "
                "Run `hf auth login` or set HF_TOKEN."
            )
        self.api = HfApi(token=self.token, library_name="hf_pdd")
        self.revision = revision
        try:
            self.id = self.api.create_repo(name, private=private, exist_ok=True).repo_id
            # `create_repo` passes with a bad or read-only token if the repository exists.
            with _unless_absent():
                self.api.auth_check(self.id, write=True)
        except HfHubHTTPError as error:
            if error.response.status_code in (401, 403):
                raise PermissionError(
                    f"The Hub answered {error.response.status_code}: this token may not write to {name}. "
                    "Check the repository's name, and run `hf auth login` with a token that has write access."
                ) from error
            raise
        if private:
            with _unless_absent():
                if self.api.model_info(self.id).private is False:
                    raise ValueError(
                        f"A private repository was asked for, but {self.id} exists and is public. "
                        "Make it private in its settings, or choose another name."
                    )
        if revision not in (None, "main") and not revision.startswith("refs/"):
            with _unless_absent():
                self.api.create_branch(self.id, branch=revision, exist_ok=True)

    def upload(self, stage: Stage, message: str | None) -> CommitInfo:
        """Send the stage's files, and remove it."""
        try:
            files = (path for path in stage.path.rglob("*") if path.is_file())
            if leak := find_token(files, [self.token, get_token()]):
                raise ValueError(
                    f"{leak.relative_to(stage.path)} holds your Hugging Face token, so nothing was uploaded. "
                    "Remove the token from that file."
                )
            self._respect_remote_card(stage.path / CARD_NAME)
            return self.api.upload_folder(
                repo_id=self.id, folder_path=stage.path, commit_message=message, revision=self.revision
            )
        finally:
            stage.remove()

    def _respect_remote_card(self, card: Path) -> None:
        """Keep what someone wrote on the Hub's own copy of the card."""
        local, remote = read_card(card), ""
        if local:
            with _unless_absent(), tempfile.TemporaryDirectory() as cache:
                if self.api.file_exists(self.id, CARD_NAME, revision=self.revision):
                    path = self.api.hf_hub_download(self.id, CARD_NAME, revision=self.revision, cache_dir=cache)
                    remote = read_card(Path(path))
        if not remote or remote == local:
            return
        if is_edited(local):
            if is_edited(remote):
                warnings.warn(f"Your edited {CARD_NAME} replaces another edited card on {self.id}.", stacklevel=2)
            return
        theirs, ours = ModelCard(remote, ignore_metadata_errors=True), ModelCard(local)
        if is_edited(remote) and theirs.text.strip():
            card.replace(card.with_name(SPARE_CARD_NAME))
            warnings.warn(
                f"The card on {self.id} has been edited, so it was kept and may be out of date. "
                f"The new card is {SPARE_CARD_NAME}.",
                stacklevel=2,
            )
            return
        # Metadata that a run cannot know, such as the licence chosen when the repository was made.
        for key, value in theirs.data.to_dict().items():
            if key not in _RUN_METADATA and not ours.data.get(key):
                ours.data[key] = value
        card.write_text(seal(str(ours)), encoding="utf-8", newline="\n")


def warn_on_failure(job: Future) -> None:
    """Nobody reads a background upload's result, so its error would pass unseen."""
    if not job.cancelled() and (error := job.exception()):
        warnings.warn("\n".join([str(error), *getattr(error, "__notes__", [])]), stacklevel=2)
