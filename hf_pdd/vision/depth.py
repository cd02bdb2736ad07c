"""Refusing images whose values 8 bits would lose."""

import io

import numpy as np
from datasets import Dataset
from PIL import Image

from .decode import read_bytes
from .encoded import read_files

_SAMPLE = 128


def check_depth(files: Dataset) -> None:
    """Deep images are read as `decode_image` reads them: integers on a scale to 65,535, and floats to 255."""
    rows = np.unique(np.linspace(0, len(files) - 1, _SAMPLE).astype(int)).tolist()
    ranges: dict[bool, list[tuple[float, float, str]]] = {True: [], False: []}
    for row, file in zip(rows, read_files(files.with_format("arrow"), rows), strict=True):
        try:
            with Image.open(io.BytesIO(read_bytes(file))) as image:
                if image.mode.startswith(("I", "F")):
                    values, name = np.nan_to_num(np.asarray(image)), (file and file["path"]) or f"row {row + 1}"
                    ranges[image.mode == "F"].append((values.min(), values.max(), name))
        except Exception:  # decoders raise many types; the file is named when it is fetched
            continue
    for floats, found in ranges.items():
        low, high = min((each[0] for each in found), default=0), max((each[1] for each in found), default=None)
        top = 255 if floats else 65535
        if high is not None and not (low >= 0 and top / 4 <= high <= top):
            raise ValueError(
                f"Images such as {found[0][2]} hold {'floats' if floats else 'deep integers'} from {low:g} to "
                f"{high:g}. Read on a scale from 0 to {top:,}, they would lose their contrast, in training and in "
                "`pipeline`. Convert them to 8 bits, with one scale for the whole data set."
            )
