"""A recipe's settings, command line and run."""

from .commands import train
from .options import AudioOptions, ImageOptions, MultiLabelOptions, TextOptions, TokenOptions
from .recipe import Recipe
from .run import Run
from .settings import Settings

__all__ = [
    "AudioOptions",
    "ImageOptions",
    "MultiLabelOptions",
    "Recipe",
    "Run",
    "Settings",
    "TextOptions",
    "TokenOptions",
    "train",
]
