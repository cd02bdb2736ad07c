"""The part of the trainer that saves and publishes."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import wraps
from pathlib import Path
from typing import Any

from transformers import Trainer
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR, HubStrategy
from transformers.utils import PushInProgress, logging

from ..overrides import overridden
from ..selection.history import History
from . import loadable, manifest
from .card import CardOptions, write_card
from .card_file import generating_card, is_edited, read_card, seal
from .facts import card_facts
from .manifest import CARD_NAME, SETTINGS_NAME
from .saved_run import write_pending_card
from .secrets import is_secret
from .upload import Repo, Stage, retry_hint, warn_on_failure

logger = logging.get_logger("transformers.hf_pdd")


def _recorded(save_model: Callable[..., Any]) -> Callable[..., Any]:
    """Have a `save_model` save no token, note what it writes, and push only afterwards."""

    @wraps(save_model)
    def recorded(self: "PublishingTrainer", *args: Any, **kwargs: Any) -> Any:
        given = dict(zip(("output_dir", "_internal_call"), args, strict=False)) | kwargs
        push = self.args.push_to_hub and not given.get("_internal_call")
        # The push waits until the save is over: it needs the token, and the list of what was written.
        held_back = {"push_to_hub": False} if push else {}
        with self._saving(given.get("output_dir")), overridden(self.args, **held_back):
            result = save_model(self, *args, **kwargs)
        if push:
            self.push_to_hub(commit_message="Model save", revision=self.args.hub_revision)
        return result

    vars(recorded)["is_recorded"] = True
    return recorded


class PublishingTrainer(Trainer):
    """A `Trainer` that saves no token, uploads only its own files, and describes PDD in its model card."""

    pdd_history: History

    # Class-level defaults, since `Trainer.__init__` already calls `init_hf_repo`.
    push_in_progress: PushInProgress | None = None
    _repo: Repo | None = None
    _card_options = CardOptions()
    _skipped_checkpoint: str | None = None
    _checkpoint_listing: manifest.Listing | None = None

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        # A subclass's own `save_model` may never call ours, or may write more files after it.
        if not hasattr(cls.save_model, "is_recorded"):
            cls.save_model = _recorded(cls.save_model)  # type: ignore[method-assign]

    @_recorded
    def save_model(self, output_dir: str | None = None, _internal_call: bool = False, **kwargs: Any) -> None:
        """Save the model as `Trainer` does, but without any token, and with the run's history beside it."""
        super().save_model(output_dir, _internal_call=_internal_call, **kwargs)

    def _save(self, output_dir: str | None = None, state_dict: dict | None = None, **kwargs: Any) -> None:
        model = self._bare_model()
        if loadable.is_timm(model):
            state_dict = loadable.timm_state_dict(model.state_dict() if state_dict is None else state_dict)
        with self._tokens_hidden():
            super()._save(output_dir, **kwargs, **({} if state_dict is None else {"state_dict": state_dict}))

    def _tokens_hidden(self) -> Any:
        return overridden(
            self.args, **{name: None for name, value in vars(self.args).items() if is_secret(name, value)}
        )

    @contextmanager
    def _saving(self, output_dir: str | None) -> Iterator[None]:
        """Hide the tokens, since the arguments get pickled, and note which files the block writes."""
        folder, model = Path(output_dir or self.args.output_dir), self._bare_model()
        loadable.name_classes(model, self.pdd_history.class_names)
        if loadable.is_timm(model):
            loadable.complete_timm_config(model, self.processing_class)
        writes = self.args.should_save
        before, card = (manifest.list_folder(folder), read_card(folder / CARD_NAME)) if writes else ({}, "")
        with self._tokens_hidden():
            yield
        if not writes or not folder.is_dir():
            return
        if (saved_card := read_card(folder / CARD_NAME)) != card:
            # Some models write a card as they are saved. It is no edit, and PEFT's names a local path as the base.
            kept = card if loadable.is_peft(model) or is_edited(card) else seal(saved_card)
            (folder / CARD_NAME).unlink(missing_ok=True)
            if kept:
                (folder / CARD_NAME).write_text(kept, encoding="utf-8", newline="\n")
        if history := self.pdd_history:
            # The last checkpoint is saved just before the run is marked finished.
            last = 0 < self.state.max_steps <= self.state.global_step
            replace(history, finished=history.finished or last).save(folder)
        written = manifest.saved_since(folder, before)
        facts = vars(card_facts(self, model, self._card_options))
        private, revision = self.args.hub_private_repo, self.args.hub_revision
        manifest.record(folder, written, private=private, revision=revision, card_facts=facts)

    def _bare_model(self) -> Any:
        return self.accelerator.unwrap_model(self.model, keep_torch_compile=False)

    def _overridden_below(self, method: str) -> bool:
        """Whether a class between this one and `Trainer` has its own `method`."""
        return getattr(super(), method).__func__ is not getattr(Trainer, method)

    def create_model_card(self, *args: Any, command: list[str] | None = None, **kwargs: Any) -> None:
        """Write `README.md` and its figures to `output_dir`.

        Takes the arguments of `Trainer.create_model_card`, and `command`, the argument list that reproduces the run.
        They are remembered for later cards. An edited `README.md` is kept.
        """
        if not self.is_world_process_zero():
            return
        folder = Path(self.args.output_dir)
        folder.mkdir(parents=True, exist_ok=True)
        theirs = self._overridden_below("create_model_card")
        ours = {name: value for name, value in kwargs.items() if not theirs or hasattr(CardOptions, name)}
        given = vars(CardOptions(*args, command=command, **ours))  # type: ignore[misc]
        self._card_options = replace(self._card_options, **{k: v for k, v in given.items() if v is not None})
        if self._card_options.command and (folder / SETTINGS_NAME).is_file():
            manifest.record(folder, {SETTINGS_NAME})
        with generating_card(folder):
            if theirs:
                super().create_model_card(*args, **kwargs)
            write_card(folder, card_facts(self, self._bare_model(), self._card_options), self.pdd_history)
        manifest.record(folder, set(), card_facts=None)

    def _repo_name(self) -> str:
        return self.hub_model_id or self.args.hub_model_id or Path(self.args.output_dir).absolute().name

    def init_hf_repo(self, token: str | None = None, private: bool | None = None) -> None:
        """Create the repository, and fail now if the token may not write to it."""
        if self.is_world_process_zero():
            self._connect(token, private, None)

    def _connect(self, token: str | None, private: bool | None, revision: str | None) -> Repo:
        private = self.args.hub_private_repo if private is None else private
        repo = Repo(self._repo_name(), token or self.args.hub_token, private, revision or self.args.hub_revision)
        self._repo, self.hub_model_id = repo, repo.id
        return repo

    def push_to_hub(self, *args: Any, **kwargs: Any) -> Any:
        """Save the model, write its card, and upload the run's own files.

        Takes Trainer's `commit_message`, `blocking`, `token` and `revision`, and `private`. Other keywords go to
        `create_model_card`. Returns the commit, or a future of it if `blocking` is false; `None` on all processes but
        the main one.
        """
        if not self._overridden_below("push_to_hub"):
            return self._push_run(*args, **kwargs)
        # Another base class decides. Its `super()` leads to Trainer's method, which would upload all of output_dir.
        stock = Trainer.push_to_hub
        Trainer.push_to_hub = lambda trainer, *a, **k: (
            self._push_run(*a, **k) if trainer is self else stock(trainer, *a, **k)
        )
        try:
            return super().push_to_hub(*args, **kwargs)
        finally:
            Trainer.push_to_hub = stock

    def _push_run(
        self,
        commit_message: str | None = "End of training",
        blocking: bool = True,
        token: str | None = None,
        revision: str | None = None,
        private: bool | None = None,
        **kwargs: Any,
    ) -> Any:
        self.callback_handler.on_push_begin(self.args, self.state, self.control)
        self.save_model(_internal_call=True)
        if not self.is_world_process_zero():
            return None
        folder = Path(self.args.output_dir)
        asked = {name: value for name, value in (("private", private), ("revision", revision)) if value is not None}
        manifest.record(folder, set(), **asked)
        self._finish_current_push()
        try:
            with retry_hint(folder, self._repo_name()):
                repo = self._connect(token, private, revision)
        finally:  # the card needs the repository's full name, and a later retry needs the card
            with generating_card(folder):
                self.create_model_card(**kwargs)
            manifest.record(folder, set(), card_facts=None)  # a subclass may have written it without us
        files = manifest.run_files(folder)
        if left_out := sorted(set(manifest.list_folder(folder)) - {name.split("/")[0] for name in files}):
            logger.warning(f"Not uploaded, since the trainer did not write them: {', '.join(left_out[:10])}")
        stage = Stage(folder).add(files, copy=not blocking)
        return self._upload(repo, stage, commit_message, folder, blocking)

    def _upload(self, repo: Repo, stage: Stage, message: str | None, source: Path, blocking: bool) -> Any:
        earlier = self.push_in_progress.jobs if self.push_in_progress else []
        running = [job for job in earlier if not job.done()]

        def send() -> Any:
            with retry_hint(source, repo.id):
                return repo.upload(stage, message)

        if blocking:
            return send()
        job = repo.api.run_as_future(send)
        job.add_done_callback(warn_on_failure)
        self.push_in_progress = PushInProgress([*running, job])
        return job

    def _save_checkpoint(self, model: Any, trial: Any, *args: Any, **kwargs: Any) -> None:
        if self.args.push_to_hub:
            folder = Path(self._get_output_dir(trial=trial), f"{PREFIX_CHECKPOINT_DIR}-{self.state.global_step}")
            self._checkpoint_listing = manifest.list_folder(folder)
        super()._save_checkpoint(model, trial, *args, **kwargs)

    def _push_from_checkpoint(self, checkpoint_folder: str) -> None:
        if not self.is_world_process_zero() or self.args.hub_strategy == HubStrategy.END:
            return
        if not self.args.hub_always_push and self.push_in_progress and not self.push_in_progress.is_done():
            self._skipped_checkpoint = checkpoint_folder
            return
        self._skipped_checkpoint = None
        self.callback_handler.on_push_begin(self.args, self.state, self.control)
        repo, folder = self._repo or self._connect(None, None, None), Path(checkpoint_folder)
        stage = Stage(folder.parent).add(manifest.model_files(folder))
        if self.args.hub_strategy in (HubStrategy.CHECKPOINT, HubStrategy.ALL_CHECKPOINTS):
            prefix = "last-checkpoint" if self.args.hub_strategy == HubStrategy.CHECKPOINT else folder.name
            files = manifest.checkpoint_files(folder, self._checkpoint_listing or {})
            stage.add({f"{prefix}/{name}": path for name, path in files.items()})
        write_pending_card(folder, stage.path)
        self._upload(repo, stage, f"Training in progress, {folder.name}", folder, blocking=False)

    def _finish_current_push(self) -> None:
        super()._finish_current_push()
        # Trainer skips a checkpoint while an upload is running, even the last one.
        skipped, self._skipped_checkpoint = self._skipped_checkpoint, None
        if skipped and Path(skipped).is_dir():
            self._push_from_checkpoint(skipped)
            super()._finish_current_push()
