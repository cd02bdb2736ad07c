"""How a recipe starts the processes that load its data."""

import os
import sys

START_METHOD = "fork" if sys.platform == "linux" else None
"""Python's default would import torch again in each worker, and run the user's script there unless it is guarded."""


def spare_cores(processes: int = 1) -> int:
    """Each process's share of the cores, less one for itself."""
    return max((os.process_cpu_count() or 1) // processes - 1, 0)
