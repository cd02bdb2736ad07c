"""Images a second from one core: the recipes' loader against the usual per-image PIL transforms."""

import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
from hf_pdd.recipes import cifar10, imagenet
from PIL import Image
from torch.utils.data import DataLoader

from hf_pdd.data.folders import IMAGES
from hf_pdd.data.splits import load_splits
from hf_pdd.report import tables
from hf_pdd.runner import Settings
from hf_pdd.runner.run import prepare
from hf_pdd.vision.batches import collate_images
from hf_pdd.vision.cache import QUALITY

from . import usual
from .markdown import parser_for, write_page
from .photos import write_photos

CACHE_SIZE = 256
BATCH = 64

Pass = Callable[[], int]
"""Reads every row once, and returns how many there were."""


def one_pass(dataset, collate, finish=lambda pixels: pixels) -> Pass:
    loader = DataLoader(dataset, BATCH, shuffle=True, collate_fn=collate)
    return lambda: sum(len(finish(batch["pixel_values"])) for batch in loader)


def usual_pass(settings: Settings, augmentation: list) -> Pass:
    train = load_splits(media=IMAGES, options=settings.options).train
    return one_pass(usual.per_image(train.rows, train.labels, augmentation), usual.collate)


def our_pass(settings: Settings, device_work: bool = True) -> Pass:
    workload = prepare(settings)
    transform = workload.trainer_keywords["batch_transform"]
    return one_pass(workload.train, collate_images, lambda x: transform(x, training=True) if device_work else x)


def speed_table(passes: dict[str, Pass], repeats: int) -> str:
    """The paths take turns, so that a slow spell of the machine falls on all of them."""
    speeds: dict[str, list[float]] = {name: [] for name in passes}
    for _ in range(repeats + 1):
        for name, read in passes.items():
            start = time.perf_counter()
            speeds[name].append(read() / (time.perf_counter() - start))
    medians = {name: statistics.median(values[1:]) for name, values in speeds.items()}  # the first pass warms up
    first = next(iter(medians.values()))
    rows = [[name, f"{speed:,.0f}", f"{speed / first:.2f}×"] for name, speed in medians.items()]
    return tables.table(["Path", "Images a second", "Against the first"], rows)


def main() -> None:
    parser = parser_for(__doc__, "input_speed")
    parser.add_argument("--photos", type=Path, help="class folders of real photographs, in place of generated ones")
    parser.add_argument("--images", type=int, default=640)
    parser.add_argument("--repeats", type=int, default=5)
    args = parser.parse_args()
    torch.set_num_threads(1)

    with tempfile.TemporaryDirectory() as scratch:
        photos = args.photos or write_photos(Path(scratch, "photos"), args.images)
        common = {"max_train_samples": args.images, "max_eval_samples": 1}
        large = Settings(imagenet.RECIPE, dataset=str(photos), eval_dataset=str(photos), **common)
        cached = large.but(cache_size=CACHE_SIZE, cache_dir=scratch)
        files = [Path(cell["path"]) for cell in prepare(large).train.files[:].column(0).to_pylist()]
        for index, file in enumerate(files):
            (folder := Path(scratch, "small", str(index % 2))).mkdir(parents=True, exist_ok=True)
            Image.open(file).convert("RGB").resize((32, 32)).save(folder / f"{index}.png")
        small = Settings(cifar10.RECIPE, dataset=str(folder.parent), eval_dataset=str(folder.parent), **common)
        small = small.but(**usual.SMALL_SETTINGS)

        large_passes = {
            "Usual PIL transforms": usual_pass(large, usual.LARGE),
            "Our loader": our_pass(large, device_work=False),
            "Our loader, and normalising on the same core": our_pass(large),
            "Our loader, from the cache": our_pass(cached, device_work=False),
            "From the cache, and normalising on the same core": our_pass(cached),
        }
        small_passes = {
            "Usual PIL transforms": usual_pass(small, usual.SMALL),
            "Ours, augmenting and normalising on the same core": our_pass(small),
        }
        kilobytes = statistics.fmean(file.stat().st_size for file in files) / 1000
        origin = "" if args.photos else ", cut from three photographs in ImageNet's mix of sizes (mostly 500×375)"
        write_page(
            args.out,
            "Input speed on one core",
            f"The median of {args.repeats} shuffled passes, in batches of {BATCH}, with the files in the page cache.",
            "## Photographs",
            f"{len(files):,} JPEGs of {kilobytes:.0f} kB on average{origin}. A random resized crop to 224 px, and a "
            f"flip. The cache has a shorter side of {CACHE_SIZE} px and quality {QUALITY}. Our loader delivers uint8, "
            "which the training device normalises.",
            speed_table(large_passes, args.repeats),
            "## 32×32 images",
            "The same pictures as PNG files, with a shift of up to 4 px and a flip. Ours decodes them beforehand.",
            speed_table(small_passes, args.repeats),
        )


if __name__ == "__main__":
    main()
