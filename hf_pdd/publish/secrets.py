"""Keeping tokens and local paths out of what a run saves and publishes."""

import os
import re
from collections.abc import Sequence
from pathlib import PureWindowsPath
from typing import Any

# Not every `*_token` is a secret: `pad_token` and `eos_token` are settings.
_SECRET_NAME = re.compile(r"(^|(hub|hf|auth|access|api)_)token$|api_?key$|secret(_\w*key)?$|password$", re.IGNORECASE)
_PATH_NAME = re.compile(r"(^|_)(dir|path|file|files|config|checkpoint|dataset|model|deepspeed)$")


def is_secret(name: str, value: object) -> bool:
    return isinstance(value, str) and bool(_SECRET_NAME.search(name) or re.search(r"\bhf_[A-Za-z0-9]{30,}", value))


def is_hub_id(value: str | None) -> bool:
    return bool(value and re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", value) and not os.path.exists(value))


def public(value: Any, name: str = "path") -> Any:
    """A setting as others may see it: numbers, plain words and Hub ids stay; all else becomes a placeholder."""
    if isinstance(value, dict):
        return {key: public(item, key) for key, item in value.items() if _is_shared(str(key), item)}
    if isinstance(value, list | tuple):
        return [public(item, name) for item in value]
    if not isinstance(value, str) or not value:
        return value
    local = str(name).endswith("_dir") or (_PATH_NAME.search(str(name)) and os.path.exists(value))
    plain = not re.search(r"[/\\~]", value) or is_hub_id(value)
    return value if plain and not local and not is_secret("", value) else f"path/to/{name}"


def public_command(argv: Sequence[str]) -> list[str]:
    program, *flags = "\0".join(map(str, argv)).split("\0--")
    words = [public(PureWindowsPath(word).name, "file") for word in program.split("\0") if word]
    for flag, *values in (each.split("\0") for each in flags):
        flag, equals, attached = flag.partition("=")
        name, values = flag.replace("-", "_"), [attached, *values] if equals else values
        if all(_is_shared(name, value) for value in values or [""]):
            words += [f"--{flag}", *public(values, name)]
    return words


def _is_shared(name: str, value: object) -> bool:
    """Where a run was pushed is no part of repeating it."""
    private = name.startswith("hub_") or name in ("push_to_hub", "resume_from_checkpoint")
    return not private and not is_secret(name, value)
