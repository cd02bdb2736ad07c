"""Telling a generated card from an edited one, so that no edit is overwritten."""

import hashlib
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from ..files import atomic_write
from .folder import CARD_NAME, SPARE_CARD_NAME, Manifest

_SEAL = re.compile(r"\n<!-- hf_pdd card, format 1, checksum (\w+) -->\n")
_generating: set[Path] = set()


def read_card(path: Path | str) -> str:
    return Path(path).read_text(encoding="utf-8", errors="replace") if Path(path).is_file() else ""


def _sealed(text: str) -> str:
    text = _SEAL.sub("", text).rstrip() + "\n"
    return f"{text}\n<!-- hf_pdd card, format 1, checksum {hashlib.sha256(text.encode()).hexdigest()[:16]} -->\n"


def write_sealed(path: Path, text: str) -> None:
    """Write `text` with a closing comment that holds its checksum."""
    with atomic_write(path) as file:
        file.write(_sealed(text).encode())


def is_edited(text: str) -> bool:
    return bool(text.strip()) and _sealed(text).rstrip() != text.rstrip()


def warn_of_edit(card: object) -> None:
    new = f"The new card is {SPARE_CARD_NAME}. Delete {CARD_NAME} to have it generated again."
    warnings.warn(f"{card} has been edited, so it was kept and may be out of date. {new}", stacklevel=3)


@contextmanager
def generating_card(folder: Path) -> Iterator[None]:
    """Seal the card that the block writes. If the user's own was there, keep it and give the new one another name."""
    card, aside = folder / CARD_NAME, folder / ".pdd_card_aside"
    if folder in _generating:  # an outer block will seal it
        yield
        return
    folder.mkdir(parents=True, exist_ok=True)
    if aside.exists():
        aside.replace(card)  # A kill cut this block short, so the card in its place is ours and unsealed.
    card.replace(aside) if (edited := is_edited(read_card(card))) else aside.touch()
    card.unlink(missing_ok=True)
    if not is_edited(read_card(spare := folder / SPARE_CARD_NAME)):
        spare.unlink(missing_ok=True)
    _generating.add(folder)
    try:
        yield
    finally:
        _generating.remove(folder)
        if card.is_file() and not (edited and spare.exists()):
            write_sealed(spare if edited else card, read_card(card))
        aside.replace(card) if edited else aside.unlink()
    if (saved := Manifest.load(folder)).card_facts:
        replace(saved, card_facts=None).save(folder)
    if edited:
        warn_of_edit(card)
