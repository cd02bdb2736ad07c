"""Reading settings from a command line and a YAML file, both with the same names and types."""

import argparse
import difflib
import json
from collections.abc import Iterable, Sequence
from dataclasses import field, fields, make_dataclass
from pathlib import Path
from typing import Any, NoReturn

import yaml
from transformers import HfArgumentParser, TrainingArguments

from ..config import PDDConfig
from .recipe import Recipe

# From a command line, a rule or a metric can only be a name.
_PDDFlags = make_dataclass(
    "PDDFlags",
    [
        (f.name, str if f.name in ("rule", "metric") else f.type, field(default=f.default, metadata=f.metadata))
        for f in fields(PDDConfig)
    ],
)


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """A sentence, with a space before it, that offers the closest known name; empty if none is close."""
    known = list(known)
    close = difflib.get_close_matches(name, known, 1, 0.75) or [other for other in known if name in other]
    close = close or difflib.get_close_matches(name, known, 1)
    return f" Did you mean {close[0]}?" if close else ""


class FlagParser(HfArgumentParser):
    """Returns only what the user set, so that it can be laid over a recipe."""

    def __init__(self, recipe: Recipe, command: str = "train") -> None:
        super().__init__(
            [recipe.options, _PDDFlags, TrainingArguments],
            prog=f"hf-pdd {command} {recipe.name}",
            usage="%(prog)s [--config FILE.yaml] [--SETTING VALUE ...]",
            description="Flags beat the YAML file, which beats the recipe.",
            epilog=f"This recipe's defaults:\n\n{yaml.safe_dump(dict(recipe.defaults), sort_keys=False)}",
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
        )
        self.add_argument("--config", help="A YAML file of settings, such as a run's settings.yaml.")
        self.add_argument("--protocol", choices=["default", *recipe.protocols], help="A named set of settings.")

    def error(self, message: str) -> NoReturn:
        raise ValueError(message)

    def read(self, argv: Sequence[str]) -> dict[str, Any]:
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
        actions = {action.dest: action for action in reversed(self._actions) if action.dest not in ("help", "config")}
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
