"""Preparing an image classification run."""

import os
from functools import partial
from pathlib import Path

import torch
from datasets import Dataset
from timm.data import ImageNetInfo

from ..vision.augment import BatchTransform
from ..vision.batches import BatchedImages
from ..vision.cache import resized_copy
from ..vision.encoded import EncodedImages
from ..vision.folders import folder_splits
from ..vision.mixin import ImageBatchMixin
from ..vision.models import ImageModel, find_model
from ..vision.views import AutoAugmented, ProgressiveResize, RandomCrop, View
from .options import ImageOptions, Options
from .sources import split_of
from .splits import Split, Splits, distinct, find_column, load_splits
from .workload import Workload

IN_MEMORY_BYTES = 2 * 2**30
"""A split whose view is fixed is decoded once, if it takes no more than this."""

ImageData = tuple[BatchedImages, BatchedImages, list[str]]
"""Training rows, evaluation rows and class names."""


def prepare_images(options: ImageOptions, model: ImageModel | None = None, data: ImageData | None = None) -> Workload:
    """`model` and `data` replace those that `options` name."""
    model = model or find_model(str(options.model), options.pretrained, options.image_size, options.timm_arguments())
    if options.shift >= (options.start_size or model.size):
        raise ValueError(f"shift must be smaller than the images, and it is {options.shift}.")
    crop = RandomCrop(model.size, options.crop_area, options.flip) if options.crop_area and not data else None
    callbacks = []
    if crop and options.start_size:
        if not model.any_size or options.start_size > model.size:
            raise ValueError(f"{options.model} takes {model.size} px, and cannot start at {options.start_size}.")
        callbacks.append(ProgressiveResize(crop, options.start_size, model.size))

    unreadable: tuple[torch.Tensor, ...] = ()
    if data is None:
        data, unreadable = _load(options, model, crop)
    train, evaluation, class_names = data
    transform = BatchTransform(
        model.mean,
        model.std,
        shift=options.shift,
        flip=options.flip and not crop,
        erase=options.erase,
        mixup=options.mixup,
        cutmix=options.cutmix,
        channels_last=torch.cuda.is_available() if options.channels_last is None else options.channels_last,
    )
    return Workload(
        "image-classification",
        train,
        evaluation,
        class_names,
        model.build,
        model.finetuned_from,
        mixins=(ImageBatchMixin,),
        trainer_keywords={"batch_transform": transform, "callbacks": callbacks, "processing_class": model.processor},
        fallbacks={"dataloader_num_workers": loader_workers() if isinstance(train, EncodedImages) else 0},
        unreadable=unreadable,
    )


def load_image_splits(options: Options) -> Splits:
    return load_splits(options, partial(folder_splits, split_of=split_of))


def _load(
    options: ImageOptions, model: ImageModel, crop: RandomCrop | None
) -> tuple[ImageData, tuple[torch.Tensor, ...]]:
    view: View = crop or model.view
    if options.auto_augment:
        view = AutoAugmented(view, options.auto_augment, model.size, model.mean)
    splits = load_image_splits(options)
    train_files = _image_column(splits.train, options)
    if options.cache_size:
        cache_dir = Path(options.cache_dir).expanduser() if options.cache_dir else None
        train_files = resized_copy(train_files, options.cache_size, cache_dir, _cores() - 1)
    train = EncodedImages(train_files, torch.tensor(splits.train.labels), view)
    evaluation = EncodedImages(_image_column(splits.eval, options), torch.tensor(splits.eval.labels), model.view)

    def fastest(images: EncodedImages) -> BatchedImages:
        fits = len(images) * 3 * model.size**2 <= IN_MEMORY_BYTES
        return images.decoded() if fits and view is model.view else images

    data = fastest(train), fastest(evaluation), _describe_synsets(splits.class_names)
    return data, (train.unreadable, evaluation.unreadable)


def _image_column(split: Split, options: ImageOptions) -> Dataset:
    schema = split.rows.data.schema
    fitting = [field.name for field in schema if str(field.type).startswith(("struct<bytes", "binary"))]
    if not fitting:
        raise ValueError(f"None of the columns {schema.names} holds images. For text, use text_classification.")
    column = find_column(split.rows, options.image_column, "image_column", ("image", "img"), fitting)
    if column not in fitting:
        raise ValueError(f"The column {column!r} holds no images. Choose from {fitting} with --image_column.")
    return split.rows.select_columns(column)


def _describe_synsets(names: list[str]) -> list[str]:
    """Turn ImageNet's folder names, such as n01440764, into words."""
    if not all(name[:1] == "n" and name[1:].isdecimal() for name in names):
        return names
    words = ImageNetInfo().label_descriptions(as_dict=True)
    return distinct([words.get(name, name) for name in names])


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def loader_workers() -> int:
    """Each process gets its share of the cores, less one for itself."""
    return min(max(_cores() // int(os.environ.get("LOCAL_WORLD_SIZE", "1")) - 1, 0), 16)
