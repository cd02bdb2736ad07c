"""Image files as users have them."""

import io
import os
import random

import datasets
import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader

from hf_pdd.vision import cache
from hf_pdd.vision.batches import collate_images
from hf_pdd.vision.decode import decode_image, decode_part
from hf_pdd.vision.encoded import EncodedImages
from hf_pdd.vision.views import AutoAugmented, RandomCrop

ORANGE = (200, 100, 50)


def encode(image, format="JPEG", **options):
    image.save(buffer := io.BytesIO(), format, **options)
    return buffer.getvalue()


def flat(colour=ORANGE, size=(24, 16)):
    return Image.new("RGB", size, colour)


def column(*cells):
    cells = [cell if isinstance(cell, dict) else {"bytes": cell, "path": None} for cell in cells]
    return datasets.Dataset.from_dict({"image": cells}, datasets.Features({"image": datasets.Image()}))


def both_decoders(data):
    images = decode_image(data), decode_part(data, lambda image: (0, 0, image.height, image.width), 16)
    return [np.asarray(image.convert("RGB")) for image in images]


FILES = {
    "jpeg": (encode(flat()), ORANGE),
    "progressive": (encode(flat(), progressive=True), ORANGE),
    "grey": (encode(Image.new("L", (24, 16), 90)), (90, 90, 90)),
    "cmyk": (encode(flat().convert("CMYK")), ORANGE),
    "rgba": (encode(flat().convert("RGBA"), "PNG"), ORANGE),
    "palette": (encode(flat().quantize(), "PNG", transparency=b"\x80"), ORANGE),
    "one bit": (encode(Image.new("1", (24, 16), 1), "PNG"), (255, 255, 255)),
    "16-bit png": (encode(Image.fromarray(np.full((16, 24), 90 * 257, np.uint16)), "PNG"), (90, 90, 90)),
    "16-bit tiff": (encode(Image.fromarray(np.full((16, 24), 90 * 257, ">u2")), "TIFF"), (90, 90, 90)),
    "cut exif": (encode(flat(), exif=b"Exif\0\0II*\0\x08\0\0\0\xff\xff\x12\x01"), ORANGE),
    "junk exif": (encode(flat(), "PNG", exif=b"Exif\0\0not a TIFF header"), ORANGE),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("kind", FILES)
def test_every_kind_of_file_decodes_to_its_colour(kind):
    data, colour = FILES[kind]
    for pixels in both_decoders(data):
        np.testing.assert_allclose(pixels, np.broadcast_to(colour, (16, 24, 3)), atol=3)


@pytest.mark.parametrize("format", ["JPEG", "PNG", "TIFF"])
def test_exif_rotation_is_undone_once(format):
    upright = flat((0, 0, 0), (16, 48))
    upright.paste((255, 255, 255), (0, 0, 16, 16))
    exif = Image.Exif()
    exif[0x0112] = 6

    for pixels in both_decoders(encode(upright.transpose(Image.Transpose.ROTATE_90), format, exif=exif)):
        np.testing.assert_allclose(pixels, np.asarray(upright), atol=8)


def test_a_large_jpeg_is_decoded_smaller_but_shows_the_same_part():
    image = flat((0, 0, 0), (803, 601))
    image.paste(ORANGE, (400, 96, 720, 352))

    part = decode_part(encode(image, quality=95), lambda image: (96, 400, 256, 320), 60)

    np.testing.assert_allclose(part, np.broadcast_to(ORANGE, (64, 80, 3)), atol=12)


def test_unreadable_images_keep_their_rows_and_are_counted_across_workers(tmp_path, monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 5000)
    noisy = encode(Image.effect_noise((64, 64), 60))
    cells = [encode(flat((10 + 10 * row,) * 3), "PNG") for row in range(12)]
    cells[0], cells[1] = b"", noisy[: len(noisy) // 2]  # a whole batch
    cells[5], cells[8] = encode(flat(size=(80, 80))), {"bytes": None, "path": str(tmp_path / "gone.jpg")}
    data = EncodedImages(column(*cells), torch.arange(12), RandomCrop(8))

    batches = list(DataLoader(data, 2, collate_fn=collate_images, num_workers=1, multiprocessing_context="fork"))

    labels, pixels = (torch.cat([batch[key] for batch in batches]) for key in ("labels", "pixel_values"))
    assert labels.tolist() == [-100, -100, 2, 3, 4, -100, 6, 7, -100, 9, 10, 11]
    assert pixels[:, 0, 0, 0].tolist() == [30, 30, 30, 40, 50, 50, 70, 80, 100, 100, 110, 120]
    assert data.unreadable.nonzero().flatten().tolist() == [0, 1, 5, 8]


def test_an_unreadable_image_is_named_once(caplog):
    data = EncodedImages(column({"bytes": b"text", "path": "a.jpg"}, encode(flat())), torch.arange(2), RandomCrop(8))
    for _ in range(3):
        data.fetch([0, 1])
    assert caplog.text.count("Skipping a.jpg: it is not an image") == 1


def test_many_unreadable_images_are_an_error():
    data = EncodedImages(column(*[encode(flat())] * 30, *[b"text"] * 11), torch.zeros(41).long(), RandomCrop(8))
    data.fetch(range(40))
    with pytest.raises(ValueError, match="11 of 41 images are unreadable"):
        data.fetch([40])


def test_each_image_gets_its_own_crop_and_policy():
    image = encode(Image.effect_noise((64, 48), 60).convert("RGB"))
    random.seed(0)
    for view in (RandomCrop(16), AutoAugmented(RandomCrop(16), "rand-m9-mstd0.5", 16, (0.5, 0.5, 0.5))):
        pixels = EncodedImages(column(image), torch.zeros(1).long(), view).fetch([0] * 8)["pixel_values"]
        assert pixels.dtype == torch.uint8
        assert pixels.unique(dim=0).shape == (8, 3, 16, 16)


@pytest.mark.parametrize("probability", [0, 0.25, 1])
@pytest.mark.parametrize("size", [(48, 32), (32, 48)])
def test_images_that_are_not_cropped_at_random_give_their_central_square(probability, size):
    pixels = np.random.default_rng(0).integers(256, size=(*size, 3), dtype=np.uint8)
    square = torch.tensor(pixels[8:40] if size[0] == 48 else pixels[:, 8:40]).permute(2, 0, 1)
    image, view = encode(Image.fromarray(pixels), "PNG"), RandomCrop(32, flip=False, probability=probability)
    random.seed(0)

    cropped = [not torch.equal(view(image), square) for _ in range(400)]

    assert np.mean(cropped) == pytest.approx(probability, abs=0.05)


def test_the_resized_copy_survives_an_interruption(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "SHARD_ROWS", 2)
    small = encode(flat(size=(9, 7)), "PNG")
    files = column(*(encode(flat((40 * row,) * 3, (60, 40))) for row in range(3)), b"text", small)
    resize, calls = cache._resized, []

    def interrupted_once(file, size):
        calls.append(file)
        if len(calls) == 4:
            raise KeyboardInterrupt
        return resize(file, size)

    monkeypatch.setattr(cache, "_resized", interrupted_once)
    with pytest.raises(KeyboardInterrupt):
        cache.resized_copy(files, 20, tmp_path)
    copy = [cell["bytes"] for cell in cache.resized_copy(files, 20, tmp_path)["image"]]

    assert len(calls) == 4 + 3  # the first shard was not made again
    assert [(image.size, image.getpixel((5, 5))[0]) for image in map(decode_image, copy[:3])] == [
        ((30, 20), 40 * row) for row in range(3)
    ]
    assert copy[3:] == [b"text", small]


def test_the_resized_copy_follows_an_edited_file(tmp_path):
    path = tmp_path / "photo.png"
    files = column({"bytes": None, "path": str(path)})
    for time, value in enumerate((40, 200)):
        flat((value,) * 3).save(path)
        os.utime(path, (time, time))
        assert decode_image(cache.resized_copy(files, 8, tmp_path)[0]["image"]["bytes"]).getpixel((0, 0))[0] == value
