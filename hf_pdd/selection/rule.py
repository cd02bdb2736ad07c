"""The interface between a rule and the loop that it steers."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np


@dataclass(frozen=True)
class Observations:
    """What a rule knows when a round ends. Arrays are read-only, and hold each row's latest value."""

    round: int
    """The round that just ended, from 1."""
    rounds: int
    """The most rounds that will run."""
    labels: np.ndarray | None
    """Each row's class; -1 if it has none or was never seen. `None` where a row can hold several classes."""
    predictions: np.ndarray | None
    """Each row's predicted class; -1 if unknown. `None` where `labels` is."""
    losses: np.ndarray
    """Each row's cross-entropy; NaN if unknown."""
    confidences: np.ndarray
    """The probability that the model gave its own prediction; 0 if unknown."""
    doubts: np.ndarray
    """A running mean of each row's doubt, from 0 (sure and right) to 1 (wrong, or unknown)."""
    members: tuple[np.ndarray, np.ndarray]
    """Rows and classes, in pairs: row `members[0][i]` holds class `members[1][i]`. For every task."""
    scores: np.ndarray
    """Each class's score, F1 by default."""
    class_sizes: np.ndarray
    """Rows of each class."""
    rng: np.random.Generator
    """Seeded by the run's seed and the round. Draw from it alone, and runs repeat and resume exactly."""
    memory: dict[str, np.ndarray]
    """The rule's own arrays. They last from round to round and are saved in checkpoints."""
    allowance: float | None = None
    """Under a budget, the share of all rows that the next round can afford. Any more are cut at random."""
    batch_norm: bool = False
    """Whether the model has BatchNorm, so that a row's output depends on the rest of its batch."""

    @property
    def num_rows(self) -> int:
        return len(self.doubts)


@dataclass(frozen=True)
class Selection:
    """A rule's decision about the next round."""

    rows: np.ndarray
    """The rows to train on, each once. No rows ends training: the remaining steps are idle."""
    weights: np.ndarray | None = None
    """A factor on each of those rows' gradients; `None` for 1."""
    learned_classes: Sequence[int] | np.ndarray = ()
    """Reported in the history and the logs."""

    @classmethod
    def stop(cls, learned_classes: Sequence[int] | np.ndarray = ()) -> Selection:
        return cls(np.empty(0, np.int64), learned_classes=learned_classes)


class Rule(ABC):
    """Chooses each round's rows. Keep state in `Observations.memory`, not on the instance."""

    weighted: ClassVar[bool] = False
    """Whether `select` returns weights. If so, the first step checks that they can reach the gradient."""
    fading: ClassVar[bool] = False
    """Whether weights fade to 1 as the model misses a row, in the step itself: `w / (1 + (w - 1) * miss)`."""
    ordered: ClassVar[bool] = False
    """Whether to train on the rows in the order selected, where the loader would only shuffle them."""
    scores_from_round: ClassVar[bool] = False
    """Score classes on the round's own rows, instead of on every row's latest prediction."""

    @property
    def full_rounds(self) -> int:
        """How many rounds pass before the rule can drop a row."""
        return 1

    @abstractmethod
    def select(self, seen: Observations) -> Selection:
        """Decide the next round. Also called after the last one, for `learned_classes`.

        Args:
            seen: What is known now that a round has ended.
        """


@dataclass(frozen=True)
class Candidates:
    """The rows that a full run would train on in one window of steps, and what is known about them."""

    round: int
    """The current round, from 1."""
    rounds: int
    """The most rounds that will run."""
    rows: np.ndarray
    """Indices into the data set. The arrays below that describe rows are aligned with it."""
    processes: np.ndarray
    """The process that each row belongs to."""
    seen: np.ndarray
    """Whether the row has been through the model."""
    fresh: np.ndarray
    """Whether the row was screened for this window."""
    members: tuple[np.ndarray, np.ndarray]
    """Positions in `rows` and classes, in pairs."""
    scores: np.ndarray
    """Each class's score over the latest windows."""
    class_sizes: np.ndarray
    """An estimate of each class's rows in the whole data set."""
    rng: np.random.Generator
    """Seeded by the run's seed and the step."""
    memory: dict[str, np.ndarray]
    """As `Observations.memory`."""
    floor: float = 0.0
    """The least keep probability that is safe for this model and task."""
    needed: np.ndarray | None = None
    """For a task without classes, the rows that the model did not get right, which must be kept."""
    batch_norm: bool = False
    """As `Observations.batch_norm`."""


class WindowRule(Rule):
    """A rule that decides every few steps, and may have rows screened first. `select` returns all rows."""

    @abstractmethod
    def update(
        self, memory: dict[str, np.ndarray], num_rows: int, rows: np.ndarray, difficulty: np.ndarray, fresh: np.ndarray
    ) -> None:
        """Take in new per-sample gradient norms. `fresh` marks rows that were screened just before this step."""

    @abstractmethod
    def worth_screening(self, window: Candidates, cost: float) -> np.ndarray:
        """A mask of the rows whose forward pass, at `cost` times a training pass, should pay for itself."""

    @abstractmethod
    def keep_probabilities(self, window: Candidates) -> np.ndarray:
        """For each candidate, above 0 and at most 1."""

    @abstractmethod
    def sample(self, window: Candidates, keep: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray, float]:
        """Choose `count` candidates for each process.

        Returns their positions in the window, their importance weights, and how many of the full run's steps a step
        on them stands for.
        """


class KeepAll(Rule):
    """`rule="none"`: train on every row, and only observe."""

    def select(self, seen: Observations) -> Selection:
        return Selection(np.arange(seen.num_rows))
