"""The part of an image file that the network sees: a random crop for training, or the model's fixed view."""

import random
from collections.abc import Callable
from dataclasses import dataclass

import timm.data
import torch
import torch.nn.functional as F
from PIL import Image
from timm.data.transforms import RandomResizedCropAndInterpolation
from torchvision.transforms.v2.functional import pil_to_tensor, to_pil_image

from .decode import decode_image, decode_part

View = Callable[[bytes], torch.Tensor]
"""From a file's content to uint8 pixels with the shape (1 or 3, height, width)."""


@dataclass(frozen=True)
class FixedView:
    """What the saved model's own preprocessing shows it, short of normalising."""

    fit: Callable[[Image.Image], torch.Tensor]
    """Resizes and crops an RGB image to uint8 pixels."""
    unchanged_size: tuple[int, int] | None = None
    """The size of the images that `fit` leaves as they are, if there is one."""

    def __call__(self, data: bytes) -> torch.Tensor:
        image = decode_image(data)
        return pil_to_tensor(image) if image.size == self.unchanged_size else self.fit(image.convert("RGB"))


@dataclass(frozen=True)
class RandomCrop:
    """A random resized crop and flip, in uint8 throughout."""

    size: int
    min_area: float = 0.08
    flip: bool = True
    probability: float = 1.0
    """How often the crop is random. Otherwise it is the largest central square."""

    def __call__(self, data: bytes) -> torch.Tensor:
        part = pil_to_tensor(decode_part(data, self._choose, self.size))
        # Several times faster than Pillow's resize.
        crop = F.interpolate(part[None], (self.size, self.size), mode="bilinear", antialias=True)[0]
        return crop.flip(-1) if self.flip and random.random() < 0.5 else crop

    def _choose(self, image: Image.Image) -> tuple[int, int, int, int]:
        # No draw when every image is cropped, so that a stored run resumes with the crops it would have had.
        if self.probability < 1 and random.random() >= self.probability:
            side = min(image.size)
            return (image.height - side) // 2, (image.width - side) // 2, side, side
        return RandomResizedCropAndInterpolation.get_params(image, (self.min_area, 1.0), (3 / 4, 4 / 3))


class AutoAugmented:
    """A view followed by one of timm's policies, such as `rand-m9-mstd0.5`, `augmix-m5` or `original`."""

    def __init__(self, view: View, policy: str, size: int, mean: tuple[float, ...]) -> None:
        self.view = view
        try:
            _, self.policy, _ = timm.data.create_transform(
                size, is_training=True, auto_augment=policy, mean=mean, separate=True
            )
        except AssertionError, ValueError, KeyError:
            raise ValueError(f"timm has no auto_augment policy {policy!r}. Try rand-m9-mstd0.5.") from None

    def __call__(self, data: bytes) -> torch.Tensor:
        return pil_to_tensor(self.policy(to_pil_image(self.view(data)).convert("RGB")))
