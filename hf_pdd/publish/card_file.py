"""Telling a generated card from an edited one, so that no edit is overwritten."""

import hashlib
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from .manifest import CARD_NAME, SPARE_CARD_NAME

_SEAL = re.compile(r"\n<!-- hf_pdd card, format 1, checksum (\w+) -->\n")
_generating: set[Path] = set()


def read_card(path: Path) -> str:
    return path.read_text(encoding="utf-8", errors="replace") if path.is_file() else ""


def seal(text: str) -> str:
    """`text` with a closing comment that holds its checksum."""
    text = _SEAL.sub("", text).rstrip() + "\n"
    return f"{text}\n<!-- hf_pdd card, format 1, checksum {hashlib.sha256(text.encode()).hexdigest()[:16]} -->\n"


def is_edited(text: str) -> bool:
    return bool(text.strip()) and seal(text).rstrip() != text.rstrip()


@contextmanager
def generating_card(folder: Path) -> Iterator[None]:
    """Seal the card that the block writes. If the user's own was there, keep it and give the new one another name."""
    card, aside = folder / CARD_NAME, folder / ".pdd_card_aside"
    if folder in _generating:  # an outer block will seal it
        card.unlink(missing_ok=True)
        yield
        return
    if aside.exists():
        aside.replace(card)  # A kill cut this block short, so the card in its place is ours and unsealed.
    if edited := is_edited(read_card(card)):
        card.replace(aside)
    else:
        card.unlink(missing_ok=True)
        aside.touch()
    _generating.add(folder)
    try:
        yield
    finally:
        _generating.remove(folder)
        if card.is_file():
            card.write_text(seal(read_card(card)), encoding="utf-8", newline="\n")
        if edited and card.is_file():
            card.replace(folder / SPARE_CARD_NAME)
        aside.replace(card) if edited else aside.unlink()
    if edited:
        warnings.warn(
            f"{card} has been edited, so it was kept and may be out of date. The new card is {SPARE_CARD_NAME}. "
            f"Delete {CARD_NAME} to have it generated again.",
            stacklevel=3,
        )
    else:
        (folder / SPARE_CARD_NAME).unlink(missing_ok=True)
