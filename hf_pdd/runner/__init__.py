"""A recipe's settings, command line and run."""

from .commands import train
from .options import AudioOptions, CompletionOptions, ImageOptions, MultiLabelOptions, TextOptions, TokenOptions
from .recipe import Recipe
from .run import Run
from .settings import Settings

__all__ = [
    "AudioOptions",
    "CompletionOptions",
    "ImageOptions",
    "MultiLabelOptions",
    "Recipe",
    "Run",
    "Settings",
    "TextOptions",
    "TokenOptions",
    "train",
]
