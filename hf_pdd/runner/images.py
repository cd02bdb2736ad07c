"""Preparing an image classification run."""

import os
from pathlib import Path

import torch
from timm.data import ImageNetInfo

from ..data.columns import file_column
from ..data.folders import IMAGES
from ..data.labels import distinct
from ..data.splits import Splits, load_splits
from ..vision.augment import BatchTransform
from ..vision.batches import BatchedImages
from ..vision.cache import resized_copy
from ..vision.depth import check_depth
from ..vision.encoded import EncodedImages
from ..vision.mixin import ImageBatchMixin
from ..vision.models import ImageModel, find_model
from ..vision.views import AutoAugmented, RandomCrop, View
from ..workers import spare_cores
from .options import ImageOptions
from .scoring import Scoring
from .workload import Workload

IN_MEMORY_BYTES = 2 * 2**30
"""A split whose view is fixed is decoded once, if it takes no more than this."""

ImageData = tuple[BatchedImages, BatchedImages, list[str]]
"""Training rows, evaluation rows and class names."""


def prepare_images(options: ImageOptions, model: ImageModel | None = None, data: ImageData | None = None) -> Workload:
    """`model` and `data` replace those that `options` name."""
    model = model or find_model(str(options.model), options.pretrained, options.image_size, options.timm_arguments())
    if options.shift >= model.size:
        raise ValueError(f"shift must be smaller than the images, and it is {options.shift}.")
    crop = None
    if options.crop_area and not data:
        crop = RandomCrop(model.size, options.crop_area, options.flip, options.crop_probability)

    unreadable: tuple[torch.Tensor, ...] = ()
    splits, inputs = None, []
    if data is None:
        if options.auto_augment:  # for its check, before the data is read
            AutoAugmented(model.view, options.auto_augment, model.size, model.mean)
        splits = load_splits(options, IMAGES)
        inputs = file_column(splits.train.rows, options.image_column, "image").column_names
        data, unreadable = _load(splits, options, model, crop)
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
        Scoring(class_names),
        model.build,
        model.finetuned_from,
        mixins=(ImageBatchMixin,),
        trainer_keywords={"batch_transform": transform, "processing_class": model.processor},
        fallbacks={"dataloader_num_workers": loader_workers() if isinstance(train, EncodedImages) else 0},
        unreadable=unreadable,
        splits=splits,
        inputs=inputs,
    )


def _load(
    splits: Splits, options: ImageOptions, model: ImageModel, crop: RandomCrop | None
) -> tuple[ImageData, tuple[torch.Tensor, ...]]:
    view: View = crop or model.view
    if options.auto_augment:
        view = AutoAugmented(view, options.auto_augment, model.size, model.mean)
    train_files, eval_files = (file_column(s.rows, options.image_column, "image") for s in (splits.train, splits.eval))
    check_depth(train_files)
    if options.cache_size:
        cache_dir = Path(options.cache_dir).expanduser() if options.cache_dir else None
        train_files = resized_copy(train_files, options.cache_size, cache_dir, spare_cores())
    train = EncodedImages(train_files, torch.tensor(splits.train.labels), view)
    evaluation = EncodedImages(eval_files, torch.tensor(splits.eval.labels), model.view)

    def fastest(images: EncodedImages) -> BatchedImages:
        fits = len(images) * 3 * model.size**2 <= IN_MEMORY_BYTES
        return images.decoded() if fits and view is model.view else images

    data = fastest(train), fastest(evaluation), _describe_synsets(splits.class_names)
    return data, (train.unreadable, evaluation.unreadable)


def _describe_synsets(names: list[str]) -> list[str]:
    """Turn ImageNet's folder names, such as n01440764, into words."""
    if not all(name[:1] == "n" and name[1:].isdecimal() for name in names):
        return names
    words = ImageNetInfo().label_descriptions(as_dict=True)
    return distinct([words.get(name, name) for name in names])


def loader_workers() -> int:
    return min(spare_cores(int(os.environ.get("LOCAL_WORLD_SIZE", "1"))), 16)
