"""Offering a name in an error message."""

import difflib
from collections.abc import Iterable


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """A sentence, with a space before it, that offers the closest known name; empty if none is close."""
    known, bare = list(known), name.lstrip("-")
    close = difflib.get_close_matches(name, known, 1, 0.8)
    close = close or [other for other in known if other.endswith(f"_{bare}") or (len(bare) > 3 and bare in other)]
    return f" Did you mean {close[0]}?" if close else ""
