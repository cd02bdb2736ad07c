"""A recipe's own settings, beside those of `PDDConfig` and `TrainingArguments`."""

import json
from dataclasses import dataclass, field
from typing import Any


def _option(help: str, default: Any = None, **argparse: Any) -> Any:
    return field(default=default, metadata={"help": help, **argparse})


@dataclass(frozen=True)
class Options:
    """What every recipe takes."""

    dataset: str | None = _option("A Hub id, a folder or a file.")
    dataset_config: str | None = _option("The data set's configuration, if it has several.")
    eval_dataset: str | None = _option("A second folder or file to evaluate on.")
    eval_split: str | None = _option("By default validation, else test, else a tenth of train that is held out.")
    label_column: str | None = _option("The column with the labels, if it has an unusual name.")
    train_fraction: float = _option("Train on this share of the train split.", 1.0)
    max_train_samples: int | None = _option("Train on at most this many random rows.")
    max_eval_samples: int | None = _option("Evaluate on at most this many random rows.")
    model: str | None = _option("A Hub id or a folder; for images also a timm name.")
    base_batch_size: int | None = _option("Multiply the learning rate by the global batch size over this.")
    lr_stages: int | None = _option("Split the run into equal stages, each at a tenth of the last one's rate.")
    decay_norms: bool = _option("Apply weight decay to norms and biases too.", False)
    overwrite_output_dir: bool = _option("Start again, replacing the run in output_dir.", False)

    def __post_init__(self) -> None:
        for name in ("dataset", "model"):
            if not getattr(self, name):
                raise ValueError(f"This recipe needs --{name}.")
        if not 0 < self.train_fraction <= 1:
            raise ValueError(f"train_fraction must be above 0 and at most 1, not {self.train_fraction}.")
        self._require(1, None, "max_train_samples", "max_eval_samples")
        self._require(0, None, "base_batch_size", "lr_stages")

    def _require(self, low: float, high: float | None, *names: str) -> None:
        for name in names:
            value = getattr(self, name)
            if value is not None and not (value >= low and (high is None or value <= high)):
                allowed = f"at least {low}" if high is None else f"from {low} to {high}"
                raise ValueError(f"{name} must be {allowed}, not {value}.")


@dataclass(frozen=True)
class ImageOptions(Options):
    """What image recipes take. 0 turns an augmentation off."""

    image_column: str | None = _option("The column with the images, if there are several.")
    pretrained: bool | None = _option("By default, true for all but a bare timm name.", nargs="?", const=True)
    model_args: str | None = _option('JSON keyword arguments for a timm model, such as {"drop_path_rate": 0.1}.')
    image_size: int | None = _option("The side of the network's input; by default the model's own.")
    crop_area: float = _option("Train on random resized crops of at least this share of the image.", 0.0)
    shift: int = _option("Move each image by up to this many pixels.", 0)
    flip: bool = _option("Mirror half of the images.", False)
    auto_augment: str | None = _option("One of timm's policies, such as rand-m9-mstd0.5.")
    erase: float = _option("The probability of random erasing.", 0.0)
    mixup: float = _option("Mixup's alpha.", 0.0)
    cutmix: float = _option("CutMix's alpha.", 0.0)
    start_size: int | None = _option("Progressive resizing: grow the crops from this size to image_size.")
    cache_size: int | None = _option("Train from a one-time copy whose shorter sides are at most this long.")
    cache_dir: str | None = _option("Where that copy goes; by default into the cache of `datasets`.")
    channels_last: bool | None = _option("By default, true on a GPU.", nargs="?", const=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require(0, 1, "crop_area", "erase")
        self._require(0, None, "shift", "mixup", "cutmix", "start_size", "cache_size")
        self._require(1, None, "image_size")
        if self.start_size and not self.crop_area:
            raise ValueError("start_size resizes random crops. Set crop_area too, for instance to 0.08.")
        self.timm_arguments()

    def timm_arguments(self) -> dict[str, Any]:
        try:
            return dict(json.loads(self.model_args or "{}"))
        except (ValueError, TypeError):
            raise ValueError(f'model_args must be JSON such as {{"drop_rate": 0.1}}, not {self.model_args}.') from None


@dataclass(frozen=True)
class TextOptions(Options):
    """What the text recipe takes."""

    text_column: str | None = _option("The column with the text, if there are several.")
    text_pair_column: str | None = _option("A second text, for tasks on pairs.")
    max_length: int = _option("Cut each row to this many tokens.", 256)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require(3, None, "max_length")
