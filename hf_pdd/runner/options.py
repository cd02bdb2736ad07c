"""A recipe's own settings, beside those of `PDDConfig` and `TrainingArguments`."""

import json
from dataclasses import dataclass
from typing import Any, ClassVar

from ..data.labels import Kind
from ..data.options import DataOptions, option


@dataclass(frozen=True)
class Options(DataOptions):
    """What every recipe takes."""

    model: str | None = option("A Hub id or a folder; for images also a timm name.")
    base_batch_size: int | None = option("Multiply the learning rate by the global batch size over this.")
    lr_stages: int | None = option("Split the run into equal stages, each at a tenth of the last one's rate.")
    decay_norms: bool = option("Apply weight decay to norms and biases too.", False)
    lora_r: int | None = option("Train a LoRA adapter of this rank, and merge it in at the end.")
    lora_alpha: int | None = option("By default twice lora_r.")
    class_weights: bool = option("Weight the loss so that every class counts the same.", False)
    early_stopping_patience: int | None = option("Stop after this many evaluations without gain; keep the best.")
    overwrite_output_dir: bool = option("Start again, replacing the run in output_dir.", False)

    def __post_init__(self) -> None:
        for name in ("dataset", "model"):
            if not getattr(self, name):
                raise ValueError(f"This recipe needs --{name}.")
        if not 0 < self.train_fraction <= 1:
            raise ValueError(f"train_fraction must be above 0 and at most 1, not {self.train_fraction}.")
        self._require(
            1, None, "max_train_samples", "max_eval_samples", "lora_r", "lora_alpha", "early_stopping_patience"
        )
        if self.lora_alpha and not self.lora_r:
            raise ValueError("lora_alpha needs --lora_r.")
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

    image_column: str | None = option("The column with the images, if there are several.")
    pretrained: bool | None = option("By default, true for all but a bare timm name.", nargs="?", const=True)
    model_args: str | None = option('JSON keyword arguments for a timm model, such as {"drop_path_rate": 0.1}.')
    image_size: int | None = option("The side of the network's input; by default the model's own.")
    crop_area: float = option("Train on random resized crops of at least this share of the image.", 0.0)
    crop_probability: float = option("The share of images, from 0 to 1, that get such a crop.", 1.0)
    shift: int = option("Move each image by up to this many pixels.", 0)
    flip: bool = option("Mirror half of the images.", False)
    auto_augment: str | None = option("One of timm's policies, such as rand-m9-mstd0.5.")
    erase: float = option("The probability of random erasing.", 0.0)
    mixup: float = option("Mixup's alpha.", 0.0)
    cutmix: float = option("CutMix's alpha.", 0.0)
    cache_size: int | None = option("Train from a one-time copy whose shorter sides are at most this long.")
    cache_dir: str | None = option("Where that copy goes; by default into the cache of `datasets`.")
    channels_last: bool | None = option("By default, true on a GPU.", nargs="?", const=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require(0, 1, "crop_area", "crop_probability", "erase")
        self._require(0, None, "shift", "mixup", "cutmix", "cache_size")
        self._require(1, None, "image_size")
        if self.crop_probability < 1 and not self.crop_area:
            raise ValueError("crop_probability needs --crop_area.")
        if self.class_weights and (self.mixup or self.cutmix):
            raise ValueError("class_weights needs one label a row, which mixup and cutmix do not leave. Remove one.")
        self.timm_arguments()

    def timm_arguments(self) -> dict[str, Any]:
        try:
            return dict(json.loads(self.model_args or "{}"))
        except ValueError, TypeError:
            raise ValueError(f'model_args must be JSON such as {{"drop_rate": 0.1}}, not {self.model_args}.') from None


@dataclass(frozen=True)
class TextOptions(Options):
    """What text recipes take."""

    text_column: str | None = option("The column with the text, if there are several.")
    text_columns: list[str] | None = option("Several columns, joined into one text.")
    text_pair_column: str | None = option("A second text, for tasks on pairs.")
    max_length: int = option("The most tokens in a row.", 256)

    kind: ClassVar[Kind] = "single_label"

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require(3, None, "max_length")
        if self.text_columns and self.text_column:
            raise ValueError("Give text_column or text_columns, not both.")
        if self.kind == "token" and (self.text_columns or self.text_pair_column):
            raise ValueError("Token classification takes one column of words. Name it in text_column.")


class MultiLabelOptions(TextOptions):
    kind = "multi_label"


class TokenOptions(TextOptions):
    kind = "token"


class CompletionOptions(TextOptions):
    kind = "completion"
    unused = "class_weights", "text_pair_column", "exact_labels"

    def __post_init__(self) -> None:
        super().__post_init__()
        if given := [name for name in self.unused if getattr(self, name)]:
            raise ValueError(f"Completions have no classes and no pairs. Remove --{given[0]}.")


@dataclass(frozen=True)
class AudioOptions(Options):
    """What the audio recipe takes."""

    audio_column: str | None = option("The column with the recordings, if there are several.")
    max_seconds: float = option("Cut each recording to this length.", 10.0)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require(0.25, None, "max_seconds")
