"""From an image file, in whatever state it is, to upright 8-bit pixels."""

import io
import math
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import TypedDict

import numpy as np
from PIL import ExifTags, Image

# What undoes each EXIF orientation. ImageOps.exif_transpose also rewrites the metadata, and fails if that is broken.
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


class ImageFile(TypedDict):
    """One cell of a `datasets.Image` column: the file's content, its path, or both."""

    bytes: bytes | None
    path: str | None


def read_bytes(file: ImageFile | None) -> bytes:
    if file and file["bytes"] is not None:
        return file["bytes"]
    if file and file["path"]:
        return Path(file["path"]).read_bytes()
    raise ValueError("the cell is empty")


def decode_image(data: bytes) -> Image.Image:
    """Decode to a greyscale or an RGB image."""
    return _normalise(*_open(data))


def decode_part(data: bytes, choose: Callable[[Image.Image], tuple[int, int, int, int]], size: int) -> Image.Image:
    """Decode the part (top, left, height, width) that `choose` picks from the image's size alone.

    A JPEG is decoded at a half, a quarter or an eighth of its size, if the part's sides keep `size` pixels.
    """
    image, turn = _open(data)
    top, left, height, width = choose(image)
    box = left, top, left + width, top + height
    if (spare := min(height, width) / size) >= 2:
        full_width = image.width
        image.draft(None, (math.ceil(image.width / spare), math.ceil(image.height / spare)))
        scale = round(full_width / image.width)
        box = box[0] // scale, box[1] // scale, box[2] // scale, box[3] // scale
    return _normalise(image.crop(box), turn)


def _open(data: bytes) -> tuple[Image.Image, Image.Transpose | None]:
    """Read the header, and the turn that makes the image upright."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about broken metadata, once for each file in each round
        warnings.simplefilter("error", Image.DecompressionBombWarning)
        try:
            image = Image.open(io.BytesIO(data))
        except Image.UnidentifiedImageError:
            raise ValueError("it is not an image") from None
        if image.format == "TIFF":  # Pillow turns these itself
            return image, None
        try:
            return image, _UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1))
        except Exception:  # broken metadata raises many types, and says nothing about the pixels
            return image, None


def _normalise(image: Image.Image, turn: Image.Transpose | None) -> Image.Image:
    image.load()
    if image.mode.startswith("I"):  # 16 bits, which `convert` would clip to white
        image = Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
    elif image.mode not in ("L", "RGB"):
        image = image.convert("RGBA").convert("RGB") if image.mode == "P" else image.convert("RGB")
    return image if turn is None else image.transpose(turn)
