"""Keeping tokens and local paths out of what a run saves and publishes."""

import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path, PureWindowsPath
from typing import Any

# Not every `*_token` is a secret: `pad_token` and `eos_token` are settings.
_SECRET_NAME = re.compile(r"(^|(hub|hf|auth|access|api)_)token$|api_?key$|secret(_\w*key)?$|password$", re.IGNORECASE)
_HUB_TOKEN = re.compile(r"\bhf_[A-Za-z0-9]{30,}")
_PATH_NAME = re.compile(r"(^|_)(dir|path|file|files|config|checkpoint|dataset|model|deepspeed)$")
_ROOTED = r"(?:file://|~|\.{1,2})?/|[A-Za-z]:[\\/]|\\\\"
_EMBEDDED_PATH = re.compile(rf"""(?<=["'=,\s])(?:{_ROOTED})[^"',\s]+""")
_URL = re.compile(r"(\w+://)(?:[^/@\s]*@)?([^?\s\"']*)(?:\?[^\s\"']*)?")
_SHORTEST_TOKEN = 10  # shorter strings occur in any file by chance


def is_secret(name: str, value: object) -> bool:
    """Whether a setting holds a credential, going by its name or its shape."""
    return isinstance(value, str) and bool(_SECRET_NAME.search(name) or _HUB_TOKEN.search(value))


def is_local_path(value: str, name: str = "path") -> bool:
    """Whether the value of the setting `name` points into this machine."""
    if re.match(_ROOTED, value) or (name.endswith("_dir") and value):
        return True
    # A bare word such as "train" is no path just because a folder has that name.
    return bool("/" in value or _PATH_NAME.search(name)) and os.path.exists(value)


def redact(value: Any, name: str = "") -> Any:
    """A copy of a setting, or of nested settings, without credentials and with placeholders for local paths."""
    if isinstance(value, dict):
        return {key: redact(item, str(key)) for key, item in value.items() if not is_secret(str(key), item)}
    if isinstance(value, list | tuple):
        return [redact(item, name) for item in value]
    if not isinstance(value, str):
        return value
    placeholder = f"path/to/{name or 'file'}"
    if is_local_path(value, name):
        return placeholder
    value = _EMBEDDED_PATH.sub(lambda _: placeholder, value)
    return _HUB_TOKEN.sub("TOKEN", _URL.sub(r"\1\2", value))


def redact_argv(argv: Sequence[str]) -> list[str]:
    """A command that is safe to publish: flags that carry credentials are dropped, local paths are replaced."""
    words: list[str] = []
    name = ""
    for word in map(str, argv):
        if word.startswith("--"):
            flag, equals, value = word.partition("=")
            name = flag[2:].replace("-", "_")
            if not equals:
                words.append(flag)
            elif not is_secret(name, value):
                words.append(f"{flag}={redact(value, name)}")
        elif not name:  # the program and its positional arguments
            words.append(PureWindowsPath(word).name if re.match(_ROOTED, word) else _HUB_TOKEN.sub("TOKEN", word))
        elif not is_secret(name, word):
            words.append(redact(word, name))
        elif words and words[-1].replace("-", "_") == f"__{name}":
            words.pop()
    return words


def reproduces(name: str) -> bool:
    """Whether a reader who repeats the run should use this setting. Where it was pushed is no part of it."""
    return not name.startswith("hub_") and name not in ("push_to_hub", "resume_from_checkpoint")


def find_token(files: Iterable[Path], tokens: Iterable[str | None]) -> Path | None:
    """The first file that holds one of `tokens`. Tensor files are not read."""
    needles = [token.encode() for token in tokens if token and len(token) >= _SHORTEST_TOKEN]
    for path in files:
        if path.suffix != ".safetensors" and path.stat().st_size < 2**26:
            content = path.read_bytes()
            if any(needle in content for needle in needles):
                return path
    return None
