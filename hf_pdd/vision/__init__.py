"""Image sources, decoding, augmentation and timm models."""

from .augment import BatchTransform
from .batches import TensorImages
from .mixin import ImageBatchMixin

__all__ = ["BatchTransform", "ImageBatchMixin", "TensorImages"]
