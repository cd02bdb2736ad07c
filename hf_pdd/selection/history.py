"""What a run did, round by round, and the file that stores it."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, overload

import numpy as np

from ..files import atomic_write

HISTORY_NAME = "pdd_history.json"
HISTORY_VERSION = 2
SCREEN_COST = 1 / 3
"""What a screened row counts for, beside one that is trained on: a forward pass without the backward one."""


def total_cost(datapoints: int, screened: int) -> float:
    return datapoints + SCREEN_COST * screened


@dataclass(frozen=True)
class RoundRecord:
    """One round. Lists are indexed by class id, but for `learned_classes`."""

    round: int
    """Counted from 1."""
    datapoints: int
    """Rows trained on, padding included."""
    scores: list[float]
    """Each class's score (F1 by default) at the end of the round; 0 for a class without rows."""
    learned_classes: list[int]
    """Ids of the classes that the rule counts as learned after this round."""
    class_rows: list[int]
    """Distinct rows of each class that were trained on in this round."""
    loss: float | None
    """The mean over all rows of each one's latest loss; `None` if none is finite."""
    screened: int = 0
    """Rows sent through a forward pass only."""

    @property
    def cost(self) -> float:
        """Datapoints, plus a third for each screened row."""
        return total_cost(self.datapoints, self.screened)


@dataclass
class History(Sequence[RoundRecord]):
    """A run's records, read like a list, with the facts needed to interpret them."""

    settings: dict[str, Any] = field(default_factory=dict)
    """The resolved `PDDConfig`, as JSON values."""
    task: str | None = None
    round_datapoints: int = 0
    """Datapoints in one round of a full run."""
    full_datapoints: int = 0
    """Datapoints in a full run with the same arguments, ended at the same point if a callback ended this one."""
    earlier_datapoints: int = 0
    """Datapoints that a plain Trainer had spent on the checkpoint which this run continued."""
    class_names: list[str] = field(default_factory=list)
    class_sizes: list[int] = field(default_factory=list)
    """Rows of each class, among the rows seen so far."""
    finished: bool = False
    records: list[RoundRecord] = field(default_factory=list)

    @overload
    def __getitem__(self, index: int) -> RoundRecord: ...
    @overload
    def __getitem__(self, index: slice) -> list[RoundRecord]: ...
    def __getitem__(self, index: int | slice) -> RoundRecord | list[RoundRecord]:
        return self.records[index]

    def __iter__(self) -> Iterator[RoundRecord]:
        return iter(self.records)

    def __len__(self) -> int:
        return len(self.records)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and self.records == list(other)

    @property
    def datapoints(self) -> int:
        """Rows trained on so far."""
        return self.earlier_datapoints + sum(record.datapoints for record in self.records)

    @property
    def screened(self) -> int:
        """Rows screened so far."""
        return sum(record.screened for record in self.records)

    @property
    def cost(self) -> float:
        """Datapoints, plus a third for each screened row. Set this against `full_datapoints`."""
        return total_cost(self.datapoints, self.screened)

    def hardest_first(self) -> np.ndarray:
        """Ids of the classes that have rows, by their latest score."""
        present = np.flatnonzero(self.class_sizes if self.records else ())
        return present[np.argsort([self.records[-1].scores[c] for c in present], kind="stable")]

    def hardest_classes(self, count: int = 5) -> list[tuple[str, float]]:
        """Names and latest scores of the weakest classes that have rows, weakest first.

        Args:
            count: The most classes to return.
        """
        return [(self.class_names[c], float(self.records[-1].scores[c])) for c in self.hardest_first()[:count]]

    def to_json(self) -> str:
        records = [vars(record) for record in self.records]
        return json.dumps({"version": HISTORY_VERSION, **vars(self), "records": records})

    @classmethod
    def from_json(cls, text: str) -> History:
        stored = json.loads(text)
        # Version 1 lacks only `screened`, which was always 0.
        if (version := stored.pop("version", None)) not in (1, HISTORY_VERSION):
            raise ValueError(
                f"This history has format version {version}, and this hf_pdd reads up to {HISTORY_VERSION}. "
                "Upgrade hf_pdd."
            )
        return cls(**{**stored, "records": [RoundRecord(**record) for record in stored["records"]]})

    def save(self, run_dir: str | Path) -> None:
        with atomic_write(Path(run_dir, HISTORY_NAME)) as file:
            file.write(self.to_json().encode())

    @classmethod
    def load(cls, run_dir: str | Path) -> History:
        """Read the history that a run wrote to its `output_dir`.

        Args:
            run_dir: That folder, or one of its checkpoints.
        """
        path = Path(run_dir, HISTORY_NAME)
        if not path.is_file():
            inside = min(Path(run_dir).glob(f"*/{HISTORY_NAME}"), default=None)
            hint = f", such as {inside.parent}" if inside else ""
            raise FileNotFoundError(f"{run_dir} has no {HISTORY_NAME}. Give the output_dir of a PDDTrainer run{hint}.")
        return cls.from_json(path.read_text(encoding="utf-8"))
