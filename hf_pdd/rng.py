"""The random state of Python, NumPy and torch together."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


@contextmanager
def preserved_rng(device: torch.device | None = None) -> Iterator[None]:
    """Whatever the block draws, training's random sequence goes on as if it had not run."""
    python, numpy = random.getstate(), np.random.get_state()
    accelerators = [device] if device is not None and device.type != "cpu" else []
    try:
        with torch.random.fork_rng(accelerators, device_type=accelerators[0].type if accelerators else "cuda"):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


def seed_all(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)
