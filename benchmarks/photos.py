"""Photographic JPEGs in ImageNet's mix of sizes, cut from the photographs that ship with other packages."""

from pathlib import Path

import numpy as np
from matplotlib.cbook import get_sample_data
from PIL import Image
from sklearn.datasets import load_sample_images

SIZES = {(500, 375): 0.5, (375, 500): 0.15, (500, 333): 0.2, (320, 240): 0.08, (640, 480): 0.05, (1280, 960): 0.02}
QUALITY = 94


def write_photos(root: Path, count: int, classes: int = 2) -> Path:
    """Write `root/CLASS/*.JPEG`."""
    sources = [Image.fromarray(pixels) for pixels in load_sample_images().images]
    sources.append(Image.open(get_sample_data("grace_hopper.jpg", asfileobj=False)))
    rng = np.random.default_rng(0)
    for index, choice in enumerate(rng.choice(len(SIZES), count, p=list(SIZES.values()))):
        source, (width, height) = sources[index % len(sources)], list(SIZES)[choice]
        scale = rng.uniform(0.8, 1) * min(source.width / width, source.height / height)
        left, top = rng.uniform(0, source.width - scale * width), rng.uniform(0, source.height - scale * height)
        image = source.resize((width, height), box=(left, top, left + scale * width, top + scale * height))
        (folder := root / str(index % classes)).mkdir(parents=True, exist_ok=True)
        image.save(folder / f"{index}.JPEG", quality=QUALITY)
    return root
