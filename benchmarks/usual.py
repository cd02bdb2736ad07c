"""The usual input path of a Trainer script: `with_transform`, and PIL transforms on one image at a time."""

import torch
from datasets import Dataset, Image
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from torchvision import transforms

LARGE = [transforms.RandomResizedCrop(224), transforms.RandomHorizontalFlip()]
SMALL = [transforms.RandomCrop(32, padding=4, padding_mode="reflect"), transforms.RandomHorizontalFlip()]
SMALL_SETTINGS = {"image_size": 32, "shift": 4}
"""The same work for a recipe."""


def per_image(rows: Dataset, labels, augmentation: list) -> Dataset:
    """`rows` has one image column."""
    normalise = transforms.Normalize(IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD)
    transform = transforms.Compose([*augmentation, transforms.ToTensor(), normalise])
    (column,) = (name for name in rows.column_names if name in ("image", "img"))

    def apply(batch: dict) -> dict:
        return {
            "pixel_values": [transform(image.convert("RGB")) for image in batch[column]],
            "labels": batch["labels"],
        }

    rows = rows.select_columns(column).cast_column(column, Image())
    return rows.add_column("labels", labels).with_transform(apply)


def collate(rows: list[dict]) -> dict[str, torch.Tensor]:
    labels = torch.tensor([row["labels"] for row in rows])
    return {"pixel_values": torch.stack([row["pixel_values"] for row in rows]), "labels": labels}
