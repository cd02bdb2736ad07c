"""Images that are decoded when they are fetched, and what becomes of those that cannot be."""

import logging
from collections.abc import Sequence
from itertools import chain

import torch
from datasets import Dataset
from tqdm.auto import tqdm

from .batches import IGNORED, Batch, BatchedImages, TensorImages
from .decode import ImageFile, read_bytes
from .views import View

logger = logging.getLogger(__name__)


def read_files(column: Dataset, rows: Sequence[int]) -> list[ImageFile | None]:
    """Read cells of a one-column data set in Arrow format, without decoding them."""
    cells = column[list(rows)].column(0).to_pylist()
    return [ImageFile(bytes=cell, path=None) if isinstance(cell, bytes) else cell for cell in cells]


class EncodedImages(BatchedImages):
    """Serves a view of each image in `files`, a data set with one image column.

    An unreadable image keeps its row. It is named once, and served with the label `IGNORED` and the pixels of a
    readable one, so that neither the loss nor BatchNorm's statistics meet a blank.
    """

    def __init__(self, files: Dataset, labels: torch.Tensor, view: View) -> None:
        self.files, self.labels, self.view = files.with_format("arrow"), labels, view
        # Shared, so that all workers count together.
        self.unreadable = torch.zeros(len(labels), dtype=torch.bool).share_memory_()
        self.max_unreadable = min(max(10, len(labels) // 100), len(labels) // 2)

    def fetch(self, rows: Sequence[int]) -> Batch:
        images = [self._view(row, file) for row, file in zip(rows, read_files(self.files, rows), strict=True)]
        labels = self.labels[torch.as_tensor(rows)]
        labels[torch.tensor([image is None for image in images])] = IGNORED
        others = (self._view(row, *read_files(self.files, [row])) for row in range(len(self)))
        stand_in = next(image for image in chain(images, others) if image is not None)
        served = [stand_in if image is None else image for image in images]
        channels = max(len(image) for image in served)
        return {"pixel_values": torch.stack([image.expand(channels, -1, -1) for image in served]), "labels": labels}

    def decoded(self) -> TensorImages:
        """Decode every image once. They keep one channel if all are grey."""
        chunks = torch.arange(len(self)).split(1024)
        batches = [self.fetch(rows.tolist()) for rows in tqdm(chunks, "Decoding", disable=None, leave=False)]
        channels = max(batch["pixel_values"].shape[1] for batch in batches)
        images = torch.cat([batch["pixel_values"].expand(-1, channels, -1, -1) for batch in batches])
        return TensorImages(images, torch.cat([batch["labels"] for batch in batches]))

    def _view(self, row: int, file: ImageFile | None) -> torch.Tensor | None:
        try:
            return self.view(read_bytes(file))
        except Exception as error:  # decoders raise many types
            if not self.unreadable[row]:
                self._skip(row, (file and file["path"]) or f"the image in row {row}", error)
            return None

    def _skip(self, row: int, name: str, error: Exception) -> None:
        self.unreadable[row] = True
        count = int(self.unreadable.sum())
        logger.warning(f"Skipping {name}: {error} (unreadable so far: {count})")
        if count > self.max_unreadable:
            raise ValueError(
                f"{count} of {len(self):,} images are unreadable, and at most {self.max_unreadable} may be. The last "
                f"was {name}: {error}. Check that the download is complete, or remove the files named above."
            ) from error
