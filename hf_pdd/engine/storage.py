"""`pdd_state.npz`: nested arrays and JSON in one file, without pickle."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np

from ..checkpoints import STATE_NAME
from ..files import atomic_write

STATE_VERSION = 2


def write(folder: Path, state: dict[str, Any]) -> None:
    facts = np.frombuffer(json.dumps({"version": STATE_VERSION, **state["facts"]}).encode(), np.uint8)
    with atomic_write(folder / STATE_NAME) as file:
        np.savez(file, **dict(_flattened({**state, "facts": facts})))


def read(folder: Path) -> dict[str, Any]:
    state: dict[str, Any] = {}
    try:
        with np.load(folder / STATE_NAME, allow_pickle=False) as file:
            arrays = dict(file)
    except BadZipFile, EOFError, ValueError:
        raise ValueError(f"{folder / STATE_NAME} is damaged. Restore it, or resume from another checkpoint.") from None
    for key, array in arrays.items():
        # A rule's own names, at the third level, may hold dots.
        *parents, name = key.split(".", 2)
        holder = state
        for parent in parents:
            holder = holder.setdefault(parent, {})
        holder[name] = array
    state["facts"] = json.loads(state["facts"].tobytes())
    if (version := state["facts"]["version"]) not in (1, STATE_VERSION):
        raise ValueError(
            f"{folder} has PDD state of version {version}; this hf_pdd reads up to {STATE_VERSION}. Upgrade hf_pdd."
        )
    return _from_version_1(state) if version == 1 else state


def _flattened(state: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in state.items():
        if isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{name}.")
        elif value is not None:
            yield prefix + name, value


def _from_version_1(state: dict[str, Any]) -> dict[str, Any]:
    """Version 1 decided whole rounds. Its open round becomes one window, and its doubts stand in for difficulty."""
    facts, selector, stats = state["facts"], state.get("selector"), state.get("readings")
    facts["layout"] = facts["geometry"]
    facts["progress"] = {name: facts[name] for name in ("position", "number", "stopped")}
    adaptive = json.loads(facts["history"])["settings"]["rule"] == "adaptive"

    def difficulty(losses: np.ndarray, doubts: np.ndarray) -> np.ndarray:
        return np.where(np.isnan(losses), np.nan, 2**0.5 * doubts).astype(doubts.dtype)

    if selector and adaptive:
        memory, table = selector.setdefault("memory", {}), selector["table"]
        memory.pop("errors", None)
        memory["difficulty"] = difficulty(table["losses"], table["doubts"])
    if stats:
        unknown = np.zeros(len(stats["row"]), np.uint8)
        state["stats"] = stats | {"fingerprint": unknown, "length": unknown}
        if adaptive:
            state["stats"]["difficulty"] = difficulty(stats["loss"], stats["doubt"])
    if window := state.get("round"):
        position, processes = facts["position"], facts["layout"]["processes"]
        end = (position // facts["round_steps"] + 1) * facts["round_steps"]
        if window["end"] > end:
            # Under a budget, a last round stretched over all remaining epochs. Keep this epoch's share of it.
            bounds = window["bounds"][window["done"] * processes :]
            batches = (len(bounds) - 1) // processes * (end - position) // (window["end"] - position)
            first, last = bounds[0], bounds[batches * processes]
            window |= {name: window[name][first:last] for name in ("rows", "weights") if name in window}
            window |= {"bounds": bounds[: batches * processes + 1] - first, "real": min(window["real"], last) - first}
            window |= {"start": position, "end": end, "done": 0, "offset": window["offset"] + first}
        state["windows"], state["queue"] = {"0": window | {"decided": True}}, {"start": window["end"], "end": end}
    return state
