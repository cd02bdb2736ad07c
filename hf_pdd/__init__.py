"""Progressive Data Dropout for the Hugging Face Trainer."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .config import PDDConfig
    from .engine.engine import Engine
    from .selection.history import History, RoundRecord
    from .selection.rule import Observations, Rule, Selection
    from .trainer import PDDTrainer

__all__ = ["Engine", "History", "Observations", "PDDConfig", "PDDTrainer", "RoundRecord", "Rule", "Selection"]

# Lazy, so that the rules and the command line load without torch.
_MODULES = {
    "Engine": "engine.engine",
    "History": "selection.history",
    "Observations": "selection.rule",
    "PDDConfig": "config",
    "PDDTrainer": "trainer",
    "RoundRecord": "selection.history",
    "Rule": "selection.rule",
    "Selection": "selection.rule",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f".{_MODULES[name]}", __name__), name)


def __dir__() -> list[str]:
    return __all__
