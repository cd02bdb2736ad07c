"""Saving and publishing for one trainer: no token is saved, and only what a save wrote is uploaded."""

import inspect
import warnings
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

from transformers import Trainer
from transformers.utils import PushInProgress, logging

from ..overrides import overridden
from ..selection.history import HISTORY_NAME
from . import loadable
from .card import write_card, write_pending_card
from .card_file import generating_card, is_edited, read_card, write_sealed
from .facts import card_facts
from .folder import CARD_NAME, RESUME_STATE, SETTINGS_NAME, Manifest, matching, model_files, saving
from .secrets import is_secret
from .upload import Export, Repo, export_run, retry_hint

logger = logging.get_logger("transformers.hf_pdd")


class Publisher:
    def __init__(self, trainer: Any) -> None:
        self.trainer = trainer
        self.options: dict[str, Any] = {}
        self._repo: Repo | None = None
        self._strays: set[str] = set()
        self._skipped: tuple[Path, set[str]] | None = None

    @property
    def model(self) -> Any:
        return self.trainer.accelerator.unwrap_model(self.trainer.model, keep_torch_compile=False)

    def tokens_hidden(self) -> Any:
        args = self.trainer.args
        return overridden(args, **{name: None for name, value in vars(args).items() if is_secret(name, value)})

    def save(self, save_model: Callable[..., Any], output_dir: str | None = None, *args: Any, **kwargs: Any) -> Any:
        """Run the trainer's `save_model`, whichever class it comes from, on an empty folder."""
        trainer, settings = self.trainer, self.trainer.args
        folder, history = Path(output_dir or settings.output_dir), trainer.pdd_history
        push = settings.push_to_hub and not kwargs.get("_internal_call", args and args[0])
        loadable.complete_config(self.model, history.class_names, trainer.processing_class)
        self._strays = {path.name for path in folder.glob("*")} - matching(folder, (HISTORY_NAME, *RESUME_STATE))
        card, in_place = read_card(folder / CARD_NAME), not self._strays and folder != Path(settings.output_dir)
        with saving(folder, in_place) if settings.should_save else nullcontext(folder) as empty:
            with self.tokens_hidden(), overridden(settings, push_to_hub=False):
                result = save_model(str(empty), *args, **kwargs)
            if settings.should_save:
                self._complete(folder, empty, card)
        if push:
            trainer.push_to_hub(commit_message="Model save", revision=settings.hub_revision)
        return result

    def _complete(self, folder: Path, saved: Path, card: str) -> None:
        trainer, history = self.trainer, self.trainer.pdd_history
        # Some models write a card as they are saved. It is no edit, and PEFT's names a local path as the base.
        if (theirs := read_card(saved / CARD_NAME) or read_card(folder / CARD_NAME)) != card:
            (saved / CARD_NAME).unlink(missing_ok=True)
            if is_edited(card):
                (saved / CARD_NAME).write_text(card, encoding="utf-8")
            elif not loadable.is_peft(self.model):
                write_sealed(saved / CARD_NAME, theirs)
        # Other processes may already be adding their state to a checkpoint.
        files = matching(saved) - matching(saved, (CARD_NAME, HISTORY_NAME, *RESUME_STATE))
        if history:  # The last checkpoint is saved just before the run is marked finished.
            last = 0 < trainer.state.max_steps <= trainer.state.global_step
            replace(history, finished=history.finished or last).save(saved)
        facts = card_facts(trainer, self.model, self.options)
        Manifest(sorted(files), trainer.args.hub_private_repo, trainer.args.hub_revision, facts).save(saved)

    def write_card(self, theirs: Callable[..., Any] | None, *args: Any, **kwargs: Any) -> None:
        """`theirs` is another base class's `create_model_card`, whose card is then extended."""
        folder = Path(self.trainer.args.output_dir)
        added = {name: kwargs.pop(name, None) for name in ("command", "class_scores", "prompt_end")}
        stock = inspect.signature(Trainer.create_model_card)
        ours = {name: value for name, value in kwargs.items() if not theirs or name in stock.parameters}
        given = stock.bind(None, *args, **ours).arguments | added
        self.options |= {name: value for name, value in given.items() if value is not None}
        with generating_card(folder):
            if theirs:
                theirs(*args, **kwargs)
            write_card(folder, card_facts(self.trainer, self.model, self.options), self.trainer.pdd_history)
        if (saved := Manifest.load(folder)).files and "command" in self.options:
            replace(saved, files=sorted({*saved.files, SETTINGS_NAME}), card_facts=None).save(folder)

    def connect(self, token: str | None = None, private: bool | None = None, revision: str | None = None) -> Repo:
        args = self.trainer.args
        private = args.hub_private_repo if private is None else private
        self._repo = Repo(self._repo_name(), token or args.hub_token, private, revision or args.hub_revision)
        self.trainer.hub_model_id = self._repo.id
        return self._repo

    def push(
        self,
        commit_message: str | None = "End of training",
        blocking: bool = True,
        token: str | None = None,
        revision: str | None = None,
        private: bool | None = None,
        **card: Any,
    ) -> Any:
        trainer, folder = self.trainer, Path(self.trainer.args.output_dir)
        trainer.callback_handler.on_push_begin(trainer.args, trainer.state, trainer.control)
        trainer.save_model(_internal_call=True)
        if not trainer.is_world_process_zero():
            return None
        self.finish()
        asked = {name: value for name, value in (("private", private), ("revision", revision)) if value is not None}
        replace(Manifest.load(folder), **asked).save(folder)  # type: ignore[arg-type]
        try:
            with retry_hint(folder, self._repo_name()):
                repo = self.connect(token, private, revision)
        finally:  # the card needs the repository's full name, and a later retry needs the card
            with generating_card(folder):
                trainer.create_model_card(**card)
        export = export_run(folder)
        if left_out := sorted(matching(folder, ["*"]) - matching(export.path)):
            logger.warning(f"Not uploaded, since the trainer did not write them: {', '.join(left_out[:10])}")
        return (repo.upload if blocking else self._upload_later)(export, commit_message, folder)

    def push_checkpoint(self, folder: Path, files: set[str] | None = None) -> None:
        trainer, strategy, running = self.trainer, self.trainer.args.hub_strategy, self._running()
        files = files or {name for name in matching(folder) if name.partition("/")[0] not in self._strays}
        self._skipped = (folder, files) if running and not trainer.args.hub_always_push else None
        if self._skipped or strategy == "end":
            return
        trainer.callback_handler.on_push_begin(trainer.args, trainer.state, trainer.control)
        export = Export(folder.parent).add(folder, model_files(folder))
        if prefix := {"checkpoint": "last-checkpoint", "all_checkpoints": folder.name}.get(strategy):
            export.add(folder, files | model_files(folder), prefix)
        write_pending_card(folder, export.path)
        self._upload_later(export, f"Training in progress, {folder.name}", folder)

    def finish(self) -> None:
        """Wait for the uploads. Trainer skips a checkpoint while one is running, even the last."""
        wait(self._running())
        if self._skipped and self._skipped[0].is_dir():
            self.push_checkpoint(*self._skipped)
            wait(self._running())

    def _repo_name(self) -> str:
        args = self.trainer.args
        return self.trainer.hub_model_id or args.hub_model_id or Path(args.output_dir).absolute().name

    def _running(self) -> list[Future]:
        jobs = getattr(getattr(self.trainer, "push_in_progress", None), "jobs", [])
        return [job for job in jobs if not job.done()]

    def _upload_later(self, export: Export, message: str | None, source: Path) -> Future:
        repo = self._repo or self.connect()

        def upload() -> Any:
            try:
                return repo.upload(export, message, source)
            except Exception as error:  # as a rule, nobody reads the result
                warnings.warn("\n".join([str(error), *getattr(error, "__notes__", [])]), stacklevel=1)
                raise

        job = repo.api.run_as_future(upload)
        self.trainer.push_in_progress = PushInProgress([*self._running(), job])
        return job
