"""PDD's part of a checkpoint: arrays and JSON in one file, without pickle."""

import json
import logging
import re
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import TrainerState
from transformers.trainer import TRAINER_STATE_NAME

from ..files import atomic_write
from ..selection.history import History
from ..selection.rule import Selection
from .batches import Geometry, Round
from .fetch import Ticket
from .labels import find_labels, label_digest
from .observer import Readings
from .run import Run
from .tasks import TASK_TYPES

STATE_NAME = "pdd_state.npz"
STATE_VERSION = 1

_SPOT_CHECK_ROWS = 64
_START_AFRESH = "or start a new run from the checkpoint's weights"

logger = logging.getLogger(__name__)


def is_whole(folder: Path) -> bool:
    """Trainer writes its own state last, so a checkpoint is whole once that file reads."""
    try:
        json.loads((folder / TRAINER_STATE_NAME).read_bytes())
    except (FileNotFoundError, ValueError):
        return False
    return True


def last_whole(asked: Path) -> str | None:
    """`asked`, or the last whole checkpoint before it if a kill cut it short. `None` means start again."""
    steps = {
        path: int(match[1])
        for path in asked.parent.glob("checkpoint-*")
        if (match := re.fullmatch(r"checkpoint-(\d+)", path.name))
    }
    if asked not in steps or is_whole(asked):
        return str(asked)
    earlier = sorted((path for path in steps if steps[path] < steps[asked]), key=steps.__getitem__, reverse=True)
    found = next((str(path) for path in earlier if is_whole(path)), None)
    logger.warning("%s was not saved whole. Resuming from %s.", asked, found or "the start")
    return found


def save(run: Run, readings: Readings, digest: str | None, folder: Path) -> None:
    # Until Trainer has written it again, the folder must not pass for whole.
    (folder / TRAINER_STATE_NAME).unlink(missing_ok=True)
    task = run.observer.findings.task
    facts = {
        "version": STATE_VERSION,
        "history": run.history.to_json(),
        "task": task and asdict(task),
        "label_digest": digest,
        "geometry": asdict(run.feed.geometry),
        **{name: getattr(run, name) for name in ("num_rows", "round_steps", "number", "position", "stopped")},
    }
    parts: dict[str, dict[str, Any]] = {
        "selector": run.selector.state_dict() if run.selector else {},
        "selection": {"rows": run.selection.rows, "weights": run.selection.weights} if run.selection else {},
        "round": vars(run.round) if run.round else {},
        "readings": readings,
        "generators": {str(i): generator.get_state().numpy() for i, generator in enumerate(run.feed.generators)},
    }
    arrays = {f"{part}.{key}": value for part in parts for key, value in parts[part].items() if value is not None}
    with atomic_write(folder / STATE_NAME) as file:
        np.savez(file, facts=np.frombuffer(json.dumps(facts).encode(), np.uint8), **arrays)
    run.history.save(folder)


@dataclass
class Saved:
    """A checkpoint, read back. A plain Trainer's has no `arrays`, and only says how far it got."""

    facts: dict[str, Any]
    arrays: dict[str, np.ndarray]
    position: int
    """In the steps of today's full run."""
    rescaled: bool
    """Those steps are of another size than the checkpoint's."""

    @classmethod
    def load(cls, folder: Path, state: TrainerState, round_steps: int) -> "Saved":
        if not (folder / STATE_NAME).is_file():
            if any("pdd/round" in entry for entry in state.log_history):
                raise ValueError(f"{folder} is from a PDD run but has lost its {STATE_NAME}. Restore that file.")
            position = (state.epoch or 0) * round_steps
            rescaled = abs(position - state.global_step) >= 1
            return cls({}, {}, int(position + 1e-6) if rescaled else state.global_step, rescaled)

        with np.load(folder / STATE_NAME, allow_pickle=False) as file:
            arrays = dict(file)
        facts = json.loads(arrays.pop("facts").tobytes())
        if facts["version"] != STATE_VERSION:
            raise ValueError(
                f"{folder} has PDD state of version {facts['version']}, and this hf_pdd reads version "
                f"{STATE_VERSION}. Upgrade hf_pdd."
            )
        position = facts["position"] * round_steps // facts["round_steps"]
        return cls(facts, arrays, position, round_steps != facts["round_steps"])

    def restore(self, run: Run) -> None:
        run.position = self.position
        if not self.facts:
            run.number = self.position // run.round_steps + 1
            return
        facts, history = self.facts, History.from_json(self.facts["history"])
        self._check_same(run, history)
        run.number, run.stopped = facts["number"], facts["stopped"]
        run.history, history.finished = history, False
        if history.task is not None:
            run.observer.findings.task = TASK_TYPES[history.task](**facts["task"])
            run.begin_selecting().load_state_dict(self._part("selector"))
            self._spot_check(run)
        if selection := self._part("selection"):
            run.selection = Selection(selection["rows"], selection.get("weights"))
        for generator, state in zip(run.feed.generators, self._part("generators").values(), strict=False):
            generator.set_state(torch.from_numpy(state))

        if stored := self._part("round"):
            values: dict[str, Any] = {key: value if value.ndim else value.item() for key, value in stored.items()}
            run.round = Round(weights=values.pop("weights", None), **values)
            # They are every process's readings, so one process takes them.
            run.observer.readings = [self._part("readings")] if run.feed.accelerator.is_main_process else []
            if (geometry := Geometry(**facts["geometry"])) != run.feed.geometry:
                run.round.end = run.round.end * run.round_steps // facts["round_steps"]
                run.reshape_round(run.round.cursor(geometry))

    def _part(self, part: str) -> dict[str, np.ndarray]:
        return {key.partition(".")[2]: value for key, value in self.arrays.items() if key.startswith(f"{part}.")}

    def _check_same(self, run: Run, history: History) -> None:
        before = {**history.settings, "task": history.task}
        now = {**run.history.settings, "task": run.config.task or history.task}
        names = ["rule"] if before["rule"] != now["rule"] else sorted(before.keys() | now.keys())
        if changes := [f"{n} from {before.get(n)!r} to {now.get(n)!r}" for n in names if before.get(n) != now.get(n)]:
            raise ValueError(
                f"PDDConfig has changed since the checkpoint: {', '.join(changes)}. Change it back, {_START_AFRESH}."
            )
        if run.num_rows != self.facts["num_rows"]:
            raise _changed_data(f"it had {self.facts['num_rows']} rows and has {run.num_rows}")
        digest = label_digest(run.feed.fetcher.dataset, run.feed.fetcher.keys)
        if None not in (digest, self.facts["label_digest"]) and digest != self.facts["label_digest"]:
            raise _changed_data("its labels or their order differ")

    def _spot_check(self, run: Run) -> None:
        """Where the labels cannot be read without fetching rows, fetch a few."""
        stored, readings = self.arrays.get("selector.tally.labels"), self._part("readings")
        if self.facts["label_digest"] is not None or stored is None:
            return
        stored = stored.copy()
        if readings:
            stored[readings["row"]] = readings["label"]
        known = np.flatnonzero(stored >= 0)
        rows = known[:: max(1, len(known) // _SPOT_CHECK_ROWS)][:_SPOT_CHECK_ROWS]
        if len(rows) < 2:
            return
        fetched = run.feed.fetcher[Ticket(rows.tolist(), 0, 0, 0)]
        labels = find_labels(fetched.batch, run.feed.fetcher.keys)
        now = labels.reshape(-1).numpy() if labels.numel() == len(fetched.slots) else fetched.classes
        # A few may differ in a data set that adds label noise as it is read.
        if now is not None and (stored[rows[fetched.slots]] != now).mean() > 0.25:
            raise _changed_data("its labels or their order differ")


def _changed_data(how: str) -> ValueError:
    return ValueError(
        f"The train data set has changed since the checkpoint: {how}. PDD remembers rows by number, so restore the "
        f"data set, {_START_AFRESH}."
    )
