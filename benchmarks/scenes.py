"""A synthetic segmentation task: scenes composed from Fashion-MNIST items."""

from typing import Any

import numpy as np
import torch
from torch.nn import functional
from transformers import SegformerConfig, SegformerForSemanticSegmentation

from hf_pdd.vision.batches import TensorImages


def compose(items: TensorImages, count: int, crowded: bool) -> list[dict[str, torch.Tensor]]:
    """Scenes of one or two items on black. Class 0 is the background; an item's pixels have its class plus one.

    In a `crowded` scene the second item hides part of the first. Otherwise each has a half of the scene to itself.
    """
    rng, scenes = np.random.default_rng(0), []
    height, width = (48, 48) if crowded else (32, 64)
    for scene in range(count):
        image, mask = torch.zeros(1, height, width), torch.zeros(height, width, dtype=torch.long)
        for place, item in enumerate(rng.integers(len(items), size=rng.integers(1, 3)), scene):
            top, left = rng.integers(height - 28 + 1, size=2)
            left += place * height % width if not crowded else 0
            pixels = items.images[item, 0] / 255
            window, solid = (slice(top, top + 28), slice(left, left + 28)), pixels > 0.1
            image[0][window][solid], mask[window][solid] = pixels[solid], items.labels[item] + 1
        scenes.append({"pixel_values": image, "labels": mask})
    return scenes


def jitter(batch: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Shift a batch and its masks by up to 2 pixels, and mirror half of the batches."""
    x, y = torch.randint(-2, 3, (2,)).tolist()
    mirrored = [-1] if torch.rand(()) < 0.5 else []
    return {name: functional.pad(tensor, (x, -x, y, -y)).flip(mirrored) for name, tensor in batch.items()}


class JitterMixin:
    def training_step(self, model: torch.nn.Module, inputs: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
        return super().training_step(model, jitter(inputs), *args, **kwargs)


def segformer() -> SegformerForSemanticSegmentation:
    """Three small stages. Its logits are a quarter of the mask's width."""
    config = SegformerConfig(
        num_channels=1,
        num_labels=11,
        num_encoder_blocks=3,
        depths=[1, 1, 1],
        sr_ratios=[4, 2, 1],
        hidden_sizes=[32, 64, 96],
        patch_sizes=[7, 3, 3],
        strides=[4, 2, 2],
        num_attention_heads=[1, 2, 3],
        mlp_ratios=[2, 2, 2],
        decoder_hidden_size=48,
    )
    return SegformerForSemanticSegmentation(config)
