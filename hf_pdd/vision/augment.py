"""Augmenting and normalising a batch of uint8 images on the device that holds it."""

from dataclasses import dataclass
from functools import lru_cache

import torch
import torch.nn.functional as F
from timm.data.random_erasing import RandomErasing
from torchvision.transforms import v2

from .batches import IGNORED


@dataclass(frozen=True)
class BatchTransform:
    """Turns a uint8 batch into a network's input."""

    mean: tuple[float, ...] = (0.5, 0.5, 0.5)
    """One value for each input channel of the network. Grey images are repeated to fill them."""
    std: tuple[float, ...] = (0.5, 0.5, 0.5)
    shift: int = 0
    """Move each training image by up to this many pixels each way, mirroring its border."""
    flip: bool = False
    """Mirror half of the training images."""
    erase: float = 0.0
    """The probability that a training image has a random rectangle erased."""
    mixup: float = 0.0
    """Mixup's alpha; 0 turns it off."""
    cutmix: float = 0.0
    """CutMix's alpha; 0 turns it off."""
    channels_last: bool = False

    def __call__(self, images: torch.Tensor, training: bool = False) -> torch.Tensor:
        if training and (self.shift or self.flip):
            images = shift_and_flip(images, self.shift, self.flip)
        scale, offset = _scale_and_offset(self.mean, self.std, images.device)
        layout = torch.channels_last if self.channels_last else torch.contiguous_format
        images = images.expand(-1, len(scale), -1, -1).to(torch.float32, memory_format=layout).mul_(scale).add_(offset)
        if training and self.erase:
            images = RandomErasing(self.erase, mode="pixel", device=images.device)(images)
        return images

    def mix(self, images: torch.Tensor, labels: torch.Tensor, classes: int) -> tuple[torch.Tensor, torch.Tensor]:
        """Blend each row with its neighbour, by Mixup or CutMix. Return the images and their soft targets."""
        ignored = (labels == IGNORED).unsqueeze(1)
        targets = F.one_hot(labels.clamp(min=0), classes).float().masked_fill(ignored, 0)
        blends = [blend(alpha=alpha) for blend, alpha in ((v2.MixUp, self.mixup), (v2.CutMix, self.cutmix)) if alpha]
        images, targets = v2.RandomChoice(blends)(images, targets)
        return images, targets.masked_fill(ignored, 0)


def shift_and_flip(images: torch.Tensor, shift: int, flip: bool) -> torch.Tensor:
    """Give each image its own random shift and flip, in one gather."""
    count, channels, height, width = images.shape
    ys = _draw_positions(count, height, shift, False, images.device)
    xs = _draw_positions(count, width, shift, flip, images.device)
    index = ((ys * width).unsqueeze(2) + xs.unsqueeze(1)).view(count, 1, -1)
    return images.flatten(2).gather(2, index.expand(-1, channels, -1)).view(images.shape)


def _draw_positions(count: int, length: int, shift: int, flip: bool, device: torch.device) -> torch.Tensor:
    """For each image, where each position along one axis is read from."""
    choices = _positions(length, shift, flip, device)
    return choices.index_select(0, torch.randint(len(choices), (count,), device=device))


@lru_cache(maxsize=4)
def _positions(length: int, shift: int, flip: bool, device: torch.device) -> torch.Tensor:
    shifted = F.pad(torch.arange(length).unsqueeze(0), (shift, shift), mode="reflect")[0].unfold(0, length, 1)
    return (torch.cat([shifted, shifted.flip(1)]) if flip else shifted).contiguous().to(device)


@lru_cache(maxsize=4)
def _scale_and_offset(
    mean: tuple[float, ...], std: tuple[float, ...], device: torch.device
) -> tuple[torch.Tensor, torch.Tensor]:
    centre, spread = (torch.tensor(values, device=device).view(-1, 1, 1) for values in (mean, std))
    return 1 / (255 * spread), -centre / spread
