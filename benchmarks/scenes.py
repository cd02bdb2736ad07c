"""A synthetic segmentation task: scenes composed from Fashion-MNIST items."""

import numpy as np
import torch
from transformers import SegformerConfig, SegformerForSemanticSegmentation

from hf_pdd.vision.batches import TensorImages

SIZE = 48


def compose(items: TensorImages, count: int) -> list[dict[str, torch.Tensor]]:
    """Scenes of one or two items on black. Class 0 is the background; an item's pixels have its class plus one."""
    rng, scenes = np.random.default_rng(0), []
    for _ in range(count):
        image, mask = torch.zeros(1, SIZE, SIZE), torch.zeros(SIZE, SIZE, dtype=torch.long)
        for item in rng.integers(len(items), size=rng.integers(1, 3)):
            top, left = rng.integers(SIZE - 28 + 1, size=2)
            pixels = items.images[item, 0] / 255
            window, solid = (slice(top, top + 28), slice(left, left + 28)), pixels > 0.1
            image[0][window][solid], mask[window][solid] = pixels[solid], items.labels[item] + 1
        scenes.append({"pixel_values": image, "labels": mask})
    return scenes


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
