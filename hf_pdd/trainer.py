"""`PDDTrainer`: a `Trainer` that runs on PDD's engine, and publishes what it did."""

from functools import partial, update_wrapper
from pathlib import Path
from typing import Any

import pandas as pd
from transformers import Trainer
from transformers.trainer_utils import TrainOutput

from .config import PDDConfig, or_default
from .hf.hooks import LoopHooks
from .hf.resume import last_whole
from .hf.upstream import check_hooks
from .publish import loadable
from .publish.publisher import Publisher
from .selection.history import History


class PDDTrainer(LoopHooks):
    """A `Trainer` that stops feeding the model what it has learned. One round is one epoch.

    Takes Trainer's own arguments, and:

    Args:
        pdd_config: How rows are chosen. The default is the adaptive rule.

    Attributes:
        pdd_history: One `RoundRecord` for each round of the latest run.
    """

    def __init__(self, *args: Any, pdd_config: PDDConfig | None = None, **kwargs: Any) -> None:
        check_hooks(type(self))
        self.pdd_config = or_default(pdd_config, "pdd_config")
        self.pdd_history = History(settings=self.pdd_config.resolved())
        self._publisher = Publisher(self)
        # On the instance, since a subclass's `save_model` may never call `super()`, or may write more after it.
        self.save_model: Any = update_wrapper(partial(self._publisher.save, self.save_model), self.save_model)
        super().__init__(*args, **kwargs)

    def pdd_hardest_classes(self, count: int = 5) -> list[tuple[str, float]]:
        """Names and scores of the classes that ended weakest, weakest first.

        Args:
            count: The most classes to return.
        """
        return self.pdd_history.hardest_classes(count)

    def pdd_doubtful_rows(self, count: int = 100) -> list[int]:
        """The training rows whose labels the model believed least, worst first. Wrong labels gather here.

        Args:
            count: The most row indices to return.
        """
        return self.pdd_doubtful_table(count)["row"].tolist()

    def pdd_doubtful_table(self, count: int = 100) -> pd.DataFrame:
        """`pdd_doubtful_rows` as a table: each `row` with its `label`, the model's `prediction`, and a `score`.

        Args:
            count: The most rows to return.
        """
        run, names = self._pdd_run, self.pdd_history.class_names
        rows = run.selector.doubtful_table(count, names) if run and run.selector else []
        return pd.DataFrame(rows, columns=["row", "label", "prediction", "score"]).astype({"row": int})

    def train(
        self,
        resume_from_checkpoint: str | Path | bool | None = None,
        trial: Any = None,
        ignore_keys_for_eval: list[str] | None = None,
        **kwargs: Any,
    ) -> TrainOutput:
        """As `Trainer.train`. A checkpoint that a kill cut short gives way to the last whole one."""
        given = {
            "resume_from_checkpoint": last_whole(resume_from_checkpoint, Path(self.args.output_dir)),
            "trial": trial,
            "ignore_keys_for_eval": ignore_keys_for_eval,
        }
        with self._pdd_training() as adapter:
            # Only what was given, since another base class's `train` may not take the rest.
            output = super().train(**{name: value for name, value in given.items() if value is not None}, **kwargs)
            totals = adapter.reporting.totals(self.args, getattr(output, "metrics", {})) if self._pdd else {}
        getattr(output, "metrics", {}).update(totals)
        return output

    def create_model_card(self, *args: Any, **kwargs: Any) -> None:
        """Write `README.md` and its figures to `output_dir`. An edited `README.md` is kept.

        Takes Trainer's arguments, and `command`, the argument list that reproduces the run. All are remembered.
        """
        if self.is_world_process_zero():
            theirs = super().create_model_card
            self._publisher.write_card(
                None if theirs.__func__ is Trainer.create_model_card else theirs, *args, **kwargs
            )

    def init_hf_repo(self, token: str | None = None, private: bool | None = None) -> None:
        """Create the repository, and fail now if the token may not write to it."""
        if self.is_world_process_zero():
            self._publisher.connect(token, private)

    def push_to_hub(self, *args: Any, **kwargs: Any) -> Any:
        """Save the model, write its card, and upload the run's own files.

        Takes Trainer's `commit_message`, `blocking`, `token` and `revision`, and `private`. Other keywords go to
        `create_model_card`. Returns the commit, or a future of it if `blocking` is false; `None` on all processes but
        the main one.
        """
        if super().push_to_hub.__func__ is Trainer.push_to_hub:
            return self._publisher.push(*args, **kwargs)
        # Another base class decides, and its `super()` must not reach Trainer's, which uploads all of output_dir.
        own = type(self)
        self.__class__ = type(own.__name__, (own, _OwnFilesOnly), {})
        try:
            return super().push_to_hub(*args, **kwargs)
        finally:
            self.__class__ = own

    def _save(self, output_dir: str | None = None, state_dict: dict | None = None, **kwargs: Any) -> None:
        state_dict = loadable.state_to_save(self._publisher.model, state_dict)
        with self._publisher.tokens_hidden():
            super()._save(output_dir, **kwargs, **({} if state_dict is None else {"state_dict": state_dict}))

    def _push_from_checkpoint(self, checkpoint_folder: str) -> None:
        if self.is_world_process_zero():
            self._publisher.push_checkpoint(Path(checkpoint_folder))

    def _finish_current_push(self) -> None:
        self._publisher.finish()


class _OwnFilesOnly(Trainer):
    def push_to_hub(self, *args: Any, **kwargs: Any) -> Any:
        return self._publisher.push(*args, **kwargs)
