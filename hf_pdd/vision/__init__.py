"""Image sources, decoding, augmentation and timm models."""
