"""Reading settings from a command line and a YAML file, both with the same names and types."""

import argparse
import json
from collections.abc import Sequence
from dataclasses import field, fields, make_dataclass
from pathlib import Path
from textwrap import fill
from typing import Any, NoReturn

import yaml
from transformers import HfArgumentParser, TrainingArguments

from ..config import PDDConfig
from ..suggest import did_you_mean
from .recipe import Recipe

# From a command line, a rule or a metric can only be a name.
_PDDFlags = make_dataclass(
    "PDDFlags",
    [
        (f.name, str if f.name in ("rule", "metric") else f.type, field(default=f.default, metadata=f.metadata))
        for f in fields(PDDConfig)
    ],
)


# Trainer's flags that most runs need. The rest are behind --help_trainer.
_USUAL = ("output_dir", "num_train_epochs", "learning_rate", "per_device_train_batch_size", "seed", "push_to_hub")


class FlagParser(HfArgumentParser):
    """Returns only what the user set, so that it can be laid over a recipe."""

    def __init__(self, recipe: Recipe, command: str = "train") -> None:
        super().__init__(
            [recipe.options, _PDDFlags, TrainingArguments],
            prog=f"hf-pdd {command} {recipe.name}",
            usage="%(prog)s [--config FILE.yaml] [--SETTING VALUE ...]",
            description="Flags beat the YAML file, which beats the recipe.",
            allow_abbrev=False,
        )
        self.add_argument("--config", help="A YAML file of settings, such as a run's settings.yaml.")
        self.add_argument("--protocol", choices=["default", *recipe.protocols], help="A named set of settings.")
        self.add_argument("--help_trainer", action="store_true", help="List all of Trainer's flags too.")
        self.recipe = recipe

    def format_help(self) -> str:
        hidden = {setting.name for setting in fields(TrainingArguments)} | {
            "help",
            *getattr(self.recipe.options, "unused", ()),
        }
        shown = {action.dest: action for action in reversed(self._actions) if action.dest not in hidden}
        lines = [f"  --{name:<24}{action.help}" for name, action in reversed(shown.items())]
        usual = f"Trainer's, among others: {', '.join(f'--{name}' for name in _USUAL)}."
        defaults = f"This recipe's defaults: {'  '.join(f'{k}={v}' for k, v in self.recipe.defaults.items())}"
        parts = [
            self.format_usage() + self.description,
            "\n".join(lines),
            *(fill(each, 100) for each in (usual, defaults)),
        ]
        return "\n\n".join(parts) + "\n"

    def error(self, message: str) -> NoReturn:
        raise ValueError(message)

    def read(self, argv: Sequence[str]) -> dict[str, Any]:
        if "--help_trainer" in argv:
            print(super().format_help())
            raise SystemExit(0)
        for action in self._actions:
            action.default = argparse.SUPPRESS
        namespace, unknown = self.parse_known_args(list(argv))
        if unknown:
            flag = unknown[0].partition("=")[0]
            known = (f"--{action.dest}" for action in self._actions)
            raise ValueError(f"Unknown argument {flag}.{did_you_mean('--' + flag.lstrip('-'), known)}")
        flags = vars(namespace)
        return (self._read_yaml(Path(flags.pop("config"))) if "config" in flags else {}) | flags

    def _read_yaml(self, path: Path) -> dict[str, Any]:
        try:
            # Scalars are read as typed, then converted as flags are: to YAML, 1e-4 is a string and `no` is false.
            typed, raw = (yaml.load(path.read_bytes(), loader) or {} for loader in (yaml.SafeLoader, yaml.BaseLoader))
        except yaml.YAMLError as error:
            raise ValueError(f"{path} is not valid YAML: {error}") from None
        if not isinstance(typed, dict):
            raise ValueError(f"{path} must hold lines of the form `name: value`.")
        actions = {
            action.dest: action
            for action in reversed(self._actions)
            if action.dest not in ("help", "help_trainer", "config")
        }
        if typed.get("start_size") is None:  # every settings.yaml that 0.1.0 wrote for images has it
            raw.pop("start_size", None)
        values = {}
        for key, text in raw.items():
            if key not in actions:
                raise ValueError(f"{path} has the unknown key {key}.{did_you_mean(key, actions)}")
            try:
                values[key] = _convert(actions[key], text, typed[key])
            except (ValueError, TypeError, argparse.ArgumentTypeError) as error:
                raise ValueError(f"{path} has an invalid {key}: {error}") from None
        return values


def _convert(action: argparse.Action, text: Any, typed: Any) -> Any:
    convert = action.type if callable(action.type) else str
    if typed is None:
        return None
    if action.nargs == "+":
        return [convert(item) for item in (text if isinstance(text, list) else [text])]
    if isinstance(typed, dict):
        return convert(json.dumps(typed))
    if isinstance(typed, list) and convert is str:
        return typed
    value = convert(text)
    if action.choices and value not in action.choices:
        raise ValueError(f"{value!r} is not one of {', '.join(map(str, action.choices))}")
    return value
