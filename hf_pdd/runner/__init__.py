"""A recipe's settings, command line and run."""

from .commands import train
from .options import ImageOptions, TextOptions
from .recipe import Recipe
from .run import Run
from .settings import Settings

__all__ = ["ImageOptions", "Recipe", "Run", "Settings", "TextOptions", "train"]
