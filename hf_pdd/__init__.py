"""Progressive Data Dropout for the Hugging Face Trainer."""

# Lazy, so that the rules and the command line load without torch.
lazy from .config import PDDConfig
lazy from .engine.engine import Engine
lazy from .selection.history import History, RoundRecord
lazy from .selection.rule import Observations, Rule, Selection
lazy from .trainer import PDDTrainer

__all__ = ["Engine", "History", "Observations", "PDDConfig", "PDDTrainer", "RoundRecord", "Rule", "Selection"]
