"""`Engine`: PDD for any PyTorch training loop. `PDDTrainer` is one of its clients."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from accelerate.utils import extract_model_from_parallel
from torch import Tensor, nn
from tqdm.auto import tqdm

from ..config import PDDConfig
from ..introspect.labels import label_keys
from ..introspect.model import check_model
from ..introspect.rows import has_fixed_rows
from .clock import Clock
from .probe import ModelInfo
from .screen import LossFunction
from .source import Source
from .state import RunState
from .stepper import Stepper


class Engine(Clock):
    """Serves every step of a full run over `loader`, with the batches that are worth training on, or with none.

    Args:
        model: The model to train, wrapped for DDP or not.
        loader: A map-style `DataLoader`. Its data set, sampler, collator and workers are all used.
        loss_fn: Takes a model and a batch, calls the one on the other, and returns the mean loss.
        epochs: The length of the run.
        config: How rows are chosen. The default is the adaptive rule.
        accumulation: Batches for each optimizer step.
        max_steps: Replaces `epochs`, if given.
        seed: Seeds the rule and the fetching of screened rows.
        accelerator: The `Accelerator` that prepared the model, the optimizer and the loader, if any.
        label_names: The key of the labels in a batch, if it is not `labels`, `label` or the last entry of a tuple.
        batch_size: For a batch sampler without a fixed size, the size to plan with.
        can_screen: False where the model cannot run outside its wrapper, as under FSDP.
        log: Gets the run's lines, in the main process.
    """

    def __init__(
        self,
        model: nn.Module,
        loader: Any,
        loss_fn: LossFunction,
        epochs: int = 1,
        config: PDDConfig | None = None,
        *,
        accumulation: int = 1,
        max_steps: int | None = None,
        seed: int = 0,
        accelerator: Any = None,
        label_names: Sequence[str] = (),
        batch_size: int | None = None,
        can_screen: bool = True,
        log: Callable[[str], None] = tqdm.write,
    ) -> None:
        config, keys = config or PDDConfig(), label_keys(list(label_names))
        self.model, self.loss_fn, self.accelerator = model, loss_fn, accelerator
        info = ModelInfo(extract_model_from_parallel(model, keep_torch_compile=False), keys, config.task)
        check_model(info.model)
        source = Source(loader, keys, accumulation, batch_size)
        screens = can_screen and source.uniform and loader.batch_sampler is not None and config.screen is not False
        if config.screen and not screens:
            raise ValueError(
                "screen=True needs a DataLoader with a batch_size, and a model that is not sharded or replicated "
                "within a process. Remove screen."
            )
        round_steps = max(-(-len(loader) // accumulation), 1)
        steps, fixed_rows = max_steps or epochs * round_steps, has_fixed_rows(loader.dataset)
        state = RunState(config, source.num_rows, source.layout, round_steps, steps, seed, fixed_rows)
        super().__init__(source, Stepper(info, state, accelerator), loss_fn if screens else None, log)

    def steps(self) -> Iterator[list[Any]]:
        """What remains of this epoch: for each step of the full run, its batches. An idle step has none."""
        self.end_step()
        state, epoch = self.state, self.epoch
        while self.epoch == epoch and state.progress.position < state.full_steps:
            yield self.next_step()
            self.end_step()
        if state.progress.position >= state.full_steps:
            self.finish()

    def backward(self, batch: Any) -> Tensor:
        """Run `loss_fn` and the backward pass on the step's next batch, with its rows weighted. Return the loss.

        Args:
            batch: As `steps` gave it.
        """
        # Under DDP, only the step's last batch exchanges gradients.
        local = getattr(self.model, "no_sync", nullcontext) if len(self._batches) > 1 else nullcontext
        with local(), self.watching(self.model, batch) as losses:
            losses.append(self.loss_fn(self.model, batch))
            scaled = self.stepper.before_backward(losses[0] / self._step_size)
            self.accelerator.backward(scaled) if self.accelerator else scaled.backward()
        return losses[0].detach()

    def step(self, optimizer: Any) -> None:
        """Call `optimizer.step()`, making up for the idle steps that this one replaces.

        Args:
            optimizer: Its settings change for the length of the call only.
        """
        with self.updating(optimizer):
            optimizer.step()

    def save(self, folder: str | Path) -> None:
        """Write PDD's state and history, between two steps. Every process must call it.

        Args:
            folder: Where the files go.
        """
        self.end_step()
        self.write(Path(folder), self.source.rank == 0)

    def load(self, folder: str | Path) -> None:
        """Go on from where `save` left off. Every process must call it, before the first step.

        Args:
            folder: As given to `save`.
        """
        self.read(Path(folder))
