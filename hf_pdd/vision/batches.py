"""Image data sets that serve whole batches of uint8 pixels."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch
from torch.utils.data import Dataset, default_collate

Batch = dict[str, torch.Tensor]

IGNORED = -100
"""The label of a row that is neither trained on nor scored."""


class BatchedImages(Dataset[Batch], ABC):
    """A map-style data set that a `DataLoader` reads a batch at a time. Collate it with `collate_images`."""

    labels: torch.Tensor

    @abstractmethod
    def fetch(self, rows: Sequence[int]) -> Batch:
        """Return `pixel_values` (uint8; rows, channels, height, width) and `labels`."""

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, row: int) -> Batch:
        return {key: value[0] for key, value in self.fetch([row]).items()}

    def __getitems__(self, rows: Sequence[int]) -> list[Batch]:
        # In a list, because Trainer's column filter iterates over whatever the data set returns.
        return [self.fetch(rows)]


def collate_images(items: list[Batch]) -> Batch:
    """Pass a whole batch through, or stack single rows."""
    return items[0] if items[0]["pixel_values"].ndim == 4 else default_collate(items)


class TensorImages(BatchedImages):
    """Small images held in memory, decoded."""

    def __init__(self, images: torch.Tensor, labels: torch.Tensor) -> None:
        if images.dtype != torch.uint8 or images.ndim != 4 or images.shape[1] not in (1, 3):
            raise ValueError(
                "`images` must be uint8 with the shape (rows, 1 or 3 channels, height, width), "
                f"not {images.dtype} with the shape {tuple(images.shape)}."
            )
        if len(images) != len(labels):
            raise ValueError(f"There are {len(images)} images but {len(labels)} labels.")
        self.images, self.labels = images.contiguous(), labels.long()

    def fetch(self, rows: Sequence[int]) -> Batch:
        index = torch.as_tensor(rows)
        return {"pixel_values": self.images.index_select(0, index), "labels": self.labels.index_select(0, index)}
