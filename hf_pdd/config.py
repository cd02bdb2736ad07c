"""PDD's settings."""

from collections.abc import Callable
from dataclasses import asdict, dataclass, field, fields, is_dataclass
from numbers import Integral, Real
from typing import Any

import numpy as np

from .selection.adaptive import AdaptiveRule
from .selection.paper import PaperRule
from .selection.rule import KeepAll, Rule, WindowRule
from .selection.scores import METRICS

RULES: dict[str, type[Rule]] = {"adaptive": AdaptiveRule, "paper": PaperRule, "none": KeepAll}
TASKS = ("single_label", "multi_label", "token", "segmentation", "regression")

_SHARE = "a number from 0 to 1", lambda value: isinstance(value, Real) and 0 <= float(value) <= 1
_COUNT = "a whole number of at least 0", lambda value: isinstance(value, Integral) and int(value) >= 0
_RULE_FIELDS = {"threshold": _SHARE, "residue": _SHARE, "swapout_rounds": _COUNT, "warmup_rounds": _COUNT}
_BUDGET = "a share above 0 and at most 1, such as 0.25", lambda value: _SHARE[1](value) and value > 0


def _setting(help: str, default: Any = None) -> Any:
    return field(default=default, metadata={"help": help})


@dataclass(frozen=True)
class PDDConfig:
    """How rows are chosen. A field left at `None` takes the rule's own default: see docs/settings.md.

    Args:
        rule: `"adaptive"`, `"paper"`, `"none"` to only observe, or an instance of your own `Rule`.
        threshold: The score that a class must pass before any of its rows is dropped.
        residue: The least share of a learned class that is still trained on.
        swapout_rounds: For the paper's rule, rounds between fresh draws of the residue; 0 keeps the first.
        warmup_rounds: Rounds before the rule acts, on all rows unless a budget forbids. The paper's takes one more.
        metric: The per-class score: `"f1"`, `"precision"`, `"recall"`, an `evaluate` module or a function.
        budget: The most to spend, as a share of a full run's datapoints. A screened row counts a third.
        task: `"single_label"`, `"multi_label"`, `"token"`, `"segmentation"` or `"regression"`. Inferred by default.
        screen: Whether rows get a forward pass before the decision: `None` where that pays, `False` never, and
            `True` always, as far as a budget allows.
    """

    rule: str | Rule = _setting("adaptive, paper, or none to only observe.", "adaptive")
    threshold: float | None = _setting("The score above which a class counts as learned.")
    residue: float | None = _setting("The share of a learned class that stays in each round.")
    swapout_rounds: int | None = _setting("Rounds between fresh draws of the residue; 0 keeps the first.")
    warmup_rounds: int | None = _setting("Rounds on all rows before the rule first acts.")
    metric: str | Callable[..., Any] | Any | None = _setting("The per-class score: f1, precision or recall.")
    budget: float | None = _setting("Spend at most this share of a full run. A screened row counts a third.")
    task: str | None = _setting("The kind of labels. Recognised from the model by default.")
    screen: bool | None = _setting("Give rows a forward pass before deciding on them. By default, where that pays.")

    @classmethod
    def paper(cls, **settings: Any) -> PDDConfig:
        """The paper's rule, exactly, with its defaults for whatever `settings` leaves out.

        Args:
            **settings: Any other fields of `PDDConfig`.
        """
        return cls(rule="paper", **{**asdict(PaperRule()), **settings})

    def __post_init__(self) -> None:
        if not isinstance(self.rule, Rule) and not (isinstance(self.rule, str) and self.rule in RULES):
            raise ValueError(f"rule must be one of {list(RULES)} or an instance of hf_pdd.Rule, not {self.rule!r}.")
        for name, (expected, valid) in {**_RULE_FIELDS, "budget": _BUDGET}.items():
            value = getattr(self, name)
            if value is not None and (isinstance(value, bool) or not valid(value)):
                raise ValueError(f"{name} must be {expected}, not {value!r}.")
        accepted = _fields_of(RULES[self.rule]) if isinstance(self.rule, str) else []
        if ignored := [name for name in self._rule_settings() if name not in accepted]:
            raise ValueError(
                f"The rule {self.rule_name!r} ignores {' and '.join(ignored)}. Remove it, or use PDDConfig.paper()."
            )
        if self.budget is not None and isinstance(self.build_rule(), PaperRule):
            raise ValueError("The paper's rule decides its own cost and its own stop. Remove budget, or the rule.")
        if not isinstance(self.screen, bool | None):
            raise ValueError(f"screen must be True, False or None, not {self.screen!r}.")
        if self.screen and not isinstance(self.build_rule(), WindowRule):
            raise ValueError(f"The rule {self.rule_name!r} never screens. Remove screen, or use the default rule.")
        if not (self.metric in (None, *METRICS) or callable(self.metric) or hasattr(self.metric, "compute")):
            raise ValueError(f"metric must be one of {METRICS}, an evaluate module or a function: {self.metric!r}.")
        if self.task not in (None, *TASKS):
            raise ValueError(f"task must be one of {TASKS}, not {self.task!r}.")

    @property
    def rule_name(self) -> str:
        return self.rule if isinstance(self.rule, str) else type(self.rule).__name__

    @property
    def may_train_all(self) -> bool:
        """Whether training on every row gives what was asked for, where rows cannot be chosen."""
        return self.rule in ("adaptive", "none") and self.budget is None and not self.screen and self.task is None

    def build_rule(self) -> Rule:
        return RULES[self.rule](**self._rule_settings()) if isinstance(self.rule, str) else self.rule

    def resolved(self) -> dict[str, Any]:
        """Every setting in force, as JSON values. A checkpoint resumes only under the same ones."""
        rule, metric = self.build_rule(), self.metric or METRICS[0]
        values = {name: getattr(rule, name) for name in _fields_of(type(rule))} | {"budget": self.budget}
        if isinstance(rule, WindowRule):
            values["screen"] = self.screen
        plain = {name: value.item() if isinstance(value, np.generic) else value for name, value in values.items()}
        return {
            **{name: value for name, value in plain.items() if isinstance(value, int | float | str | None)},
            "rule": self.rule_name,
            "metric": metric if isinstance(metric, str) else getattr(metric, "__name__", type(metric).__name__),
        }

    def _rule_settings(self) -> dict[str, Any]:
        return {name: value for name in _RULE_FIELDS if (value := getattr(self, name)) is not None}


def or_default(config: object, name: str) -> PDDConfig:
    """`name` is the argument that `config` was given as."""
    if not isinstance(config, PDDConfig | None):
        raise TypeError(f"{name} must be a PDDConfig, not a {type(config).__name__}.")
    return config or PDDConfig()


def _fields_of(rule: type[Rule]) -> list[str]:
    return [setting.name for setting in fields(rule)] if is_dataclass(rule) else []
