"""`PDDTrainer`: a `Trainer` that runs on PDD's engine, and publishes what it did."""

from pathlib import Path
from typing import Any

from transformers.trainer_utils import TrainOutput, get_last_checkpoint

from .config import PDDConfig
from .engine.source import refuse_streams
from .hf.hooks import LoopHooks
from .hf.resume import last_whole
from .hf.upstream import check_hooks
from .publish.hub import PublishingTrainer
from .selection.history import History


class PDDTrainer(LoopHooks, PublishingTrainer):
    """A `Trainer` that stops feeding the model what it has learned. One round is one epoch.

    Takes Trainer's own arguments, and:

    Args:
        pdd_config: How rows are chosen. The default is the adaptive rule.

    Attributes:
        pdd_history: One `RoundRecord` for each round of the latest run.
    """

    def __init__(self, *args: Any, pdd_config: PDDConfig | None = None, **kwargs: Any) -> None:
        check_hooks(type(self))
        if not isinstance(pdd_config, PDDConfig | None):
            raise TypeError(f"pdd_config must be a PDDConfig, not a {type(pdd_config).__name__}.")
        self.pdd_config = pdd_config or PDDConfig()
        self.pdd_history = History(settings=self.pdd_config.resolved())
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
        return [] if self._pdd_run is None else self._pdd_run.doubtful_rows(count)

    def train(
        self,
        resume_from_checkpoint: str | Path | bool | None = None,
        trial: Any = None,
        ignore_keys_for_eval: list[str] | None = None,
        **kwargs: Any,
    ) -> TrainOutput:
        """As `Trainer.train`. A checkpoint that a kill cut short gives way to the last whole one."""
        refuse_streams(self.train_dataset)
        if resume_from_checkpoint is True:
            resume_from_checkpoint = get_last_checkpoint(self.args.output_dir) or True
        if isinstance(resume_from_checkpoint, str | Path):
            resume_from_checkpoint = last_whole(Path(resume_from_checkpoint))
        given = {
            "resume_from_checkpoint": resume_from_checkpoint,
            "trial": trial,
            "ignore_keys_for_eval": ignore_keys_for_eval,
        }
        with self._pdd_training() as adapter:
            # Only what was given, since another base class's `train` may not take the rest.
            output = super().train(**{name: value for name, value in given.items() if value is not None}, **kwargs)
            totals = adapter.reporting.totals(self.args, getattr(output, "metrics", {}))
        getattr(output, "metrics", {}).update(totals)
        return output
