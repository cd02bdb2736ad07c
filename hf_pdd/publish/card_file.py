"""Telling a generated card from an edited one, so that no edit is overwritten."""

import hashlib
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from .manifest import CARD_NAME, SPARE_CARD_NAME

_SEAL = re.compile(r"\n<!-- hf_pdd card, format 1, checksum (\w+) -->\n")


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
    card, aside = folder / CARD_NAME, folder / "README.edited.md"
    edited = is_edited(read_card(card))
    if edited:
        card.replace(aside)
    card.unlink(missing_ok=True)
    try:
        yield
    finally:
        if card.is_file():
            card.write_text(seal(read_card(card)), encoding="utf-8", newline="\n")
        if edited:
            if card.is_file():
                card.replace(folder / SPARE_CARD_NAME)
            aside.replace(card)
    if edited:
        warnings.warn(
            f"{card} has been edited, so it was kept and may be out of date. The new card is {SPARE_CARD_NAME}. "
            f"Delete {CARD_NAME} to have it generated again.",
            stacklevel=3,
        )
    else:
        (folder / SPARE_CARD_NAME).unlink(missing_ok=True)
