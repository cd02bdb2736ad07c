"""A recipe: a name and default settings."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from .options import Options


@dataclass(frozen=True)
class Recipe:
    """Keys are fields of `options`, of `PDDConfig` or of `TrainingArguments`."""

    name: str
    options: type[Options]
    defaults: Mapping[str, Any]
    protocols: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    """Named sets of settings that `--protocol` lays over the defaults."""

    def derive(self, name: str, **defaults: Any) -> Recipe:
        """The same recipe, with other defaults."""
        return replace(self, name=name, defaults={**self.defaults, **defaults})
