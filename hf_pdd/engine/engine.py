"""`Engine`: PDD for any PyTorch training loop. `PDDTrainer` is one of its clients."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from numbers import Integral
from pathlib import Path
from typing import Any

from accelerate.utils import extract_model_from_parallel
from torch import Tensor, nn
from torch.utils.data import IterableDataset
from tqdm.auto import tqdm

from ..config import PDDConfig, or_default
from ..errors import Unsupported
from ..introspect.labels import label_keys
from ..introspect.model import has_batch_norm, takes_any_shape
from ..introspect.rows import has_fixed_rows
from ..selection.rule import KeepAll, WindowRule
from .clock import Clock
from .dry_run import LossFunction
from .probe import ModelInfo
from .source import Source, check_loader
from .state import RunState
from .stepper import Stepper
from .stream import numbered


class Engine(Clock):
    """Serves every step of a full run over `loader`, with the batches that are worth training on, or with none.

    Args:
        model: The model to train, wrapped for DDP or not.
        loader: Its data set, sampler, collator and workers are all used. A stream needs `max_steps`.
        loss_fn: Takes a model and a batch, calls the one on the other, and returns the mean loss.
        epochs: The length of the run. Give this or `max_steps`.
        config: How rows are chosen. The default is the adaptive rule.
        accumulation: Batches for each optimizer step.
        max_steps: Replaces `epochs`, if given.
        seed: Seeds the rule and the fetching of screened rows.
        accelerator: The `Accelerator` that prepared the model, the optimizer and the loader, if any.
        label_names: A list with the labels' key or index in a batch, if not `labels`, `label` or a tuple's last.
        batch_size: For a batch sampler without a fixed size, the size to plan with.
        no_screen: A reason not to screen, such as a model that cannot run outside its FSDP wrapper.
        trim: Whether the loop and `loss_fn` can train on text that is cut to less padding than the collator gave it.
        log: Gets the run's lines, in the main process.
    """

    def __init__(
        self,
        model: nn.Module,
        loader: Any,
        loss_fn: LossFunction,
        epochs: int | None = None,
        config: PDDConfig | None = None,
        *,
        accumulation: int = 1,
        max_steps: int | None = None,
        seed: int = 0,
        accelerator: Any = None,
        label_names: Sequence[str | int] | str = (),
        batch_size: int | None = None,
        no_screen: str | None = None,
        trim: bool = False,
        log: Callable[[str], None] = tqdm.write,
    ) -> None:
        for name, value in {"epochs": epochs, "accumulation": accumulation, "max_steps": max_steps}.items():
            if value is not None and not (isinstance(value, Integral) and value > 0):
                raise ValueError(f"{name} must be a whole number above 0, not {value!r}.")
        names = [label_names] if isinstance(label_names, str) else list(label_names)
        config, keys = or_default(config, "config"), label_keys(names)
        self.model, self.loss_fn, self.accelerator = model, loss_fn, accelerator
        bare = extract_model_from_parallel(model, keep_torch_compile=False)
        info = ModelInfo(bare, keys, config.task, None, names)
        check_loader(loader)
        if isinstance(loader.dataset, IterableDataset):
            if not isinstance(config.build_rule(), WindowRule | KeepAll):
                raise Unsupported("A stream's rows come only once, so only the default rule can choose among them.")
            loader = numbered(loader, max_steps and max_steps * accumulation, seed, accelerator)
        source = Source(loader, keys, accumulation, batch_size)
        if not source.uniform or loader.batch_sampler is None:
            no_screen = "the DataLoader has no batch_size"
        if config.screen and no_screen:
            raise ValueError(f"screen=True cannot be met: {no_screen}. Remove screen.")
        round_steps = max(-(-source.epoch_batches // accumulation), 1)
        if not (steps := max_steps or (epochs or 0) * round_steps):
            raise ValueError("Give the run's length, as epochs or as max_steps.")
        fixed_rows, batch_norm = has_fixed_rows(loader.dataset), has_batch_norm(model)
        state = RunState(config, source.num_rows, source.layout, round_steps, steps, seed, fixed_rows, batch_norm)
        any_width = trim and takes_any_shape(model, accelerator)
        super().__init__(source, Stepper(info, state, accelerator), no_screen or loss_fn, any_width, log)
        self._uncalled = {"backward": "loss.backward()", "step": "optimizer.step()"}

    @property
    def total_steps(self) -> int:
        """The run's optimizer steps, idle ones included: the length for a scheduler."""
        return self.state.full_steps

    def epochs(self) -> range:
        """The indices of the epochs that remain. Call `steps` once for each."""
        return range(self.epoch, self.state.rounds if self.state.progress.position < self.total_steps else 0)

    def steps(self) -> Iterator[list[Any]]:
        """What remains of this epoch: for each step of the full run, its batches. An idle step has none."""
        self.end_step()
        state, epoch = self.state, self.epoch
        if not self.epochs():
            raise RuntimeError(
                f"All {self.total_steps:,} steps have been taken. Loop over Engine.epochs(), or give it more epochs."
            )
        while self.epoch == epoch and state.progress.position < state.full_steps:
            yield (batches := self.next_step())
            if batches and self._uncalled:
                ours, theirs = next(iter(self._uncalled.items()))
                raise RuntimeError(f"The first step never called Engine.{ours}. Call it in place of {theirs}.")
            self.end_step()
        if state.progress.position >= state.full_steps:
            self.finish()

    def backward(self, batch: Any) -> Tensor:
        """Run `loss_fn` and the backward pass on the step's next batch, with its rows weighted. Return the loss.

        Args:
            batch: As `steps` gave it.
        """
        if not self._batches:
            raise RuntimeError("This step has no batch left. Call Engine.backward once for each batch of `steps`.")
        self._uncalled.pop("backward", None)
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
            optimizer: One of any number. Its settings change for the length of the call only.
        """
        self._uncalled.pop("step", None)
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
