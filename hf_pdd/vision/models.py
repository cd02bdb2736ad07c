"""Image classifiers from timm or the Hub, with the preprocessing that is saved beside them."""

import difflib
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import timm
import timm.data
import torch
from PIL import Image
from transformers import (
    AutoConfig,
    AutoImageProcessor,
    AutoModelForImageClassification,
    TimmWrapperConfig,
    TimmWrapperForImageClassification,
)

from ..data.labels import label_settings
from .views import FixedView

SMALL = 64
"""Images up to this size are shown whole, not cropped to their centre."""


@dataclass(frozen=True)
class ImageModel:
    """How to build a classifier, and what it expects to be shown."""

    build: Callable[[list[str]], torch.nn.Module]
    """Builds a fresh network for the given class names."""
    view: FixedView
    size: int
    mean: tuple[float, ...]
    std: tuple[float, ...]
    processor: Any = None
    """To be saved with the model. timm's preprocessing is part of the model's config."""
    finetuned_from: str | None = None

    @classmethod
    def of_network(cls, build: Callable[[list[str]], torch.nn.Module], size: int, channels: int = 3) -> ImageModel:
        """Describe a network of your own, which takes `pixel_values` from -1 to 1 and `labels`."""
        view = _timm_view({"input_size": (3, size, size), "crop_pct": 1.0})
        return cls(build, view, size, (0.5,) * channels, (0.5,) * channels)


def find_model(name: str, pretrained: bool | None, size: int | None, model_args: dict[str, Any]) -> ImageModel:
    """Resolve a timm name, a Hub id or a folder. All but a bare timm name are pretrained by default."""
    if "/" not in name and timm.is_model(name):
        architecture, _, tag = name.partition(".")
        try:
            cfg = timm.get_pretrained_cfg(name, allow_unregistered=False).to_dict()
        except RuntimeError:
            raise ValueError(f"timm has no weights {name!r}. {_suggest(name)}") from None
        if not (bool(tag) if pretrained is None else pretrained):
            return _timm_model(architecture, cfg, model_args, size, None)
        if not cfg["hf_hub_id"]:
            raise ValueError(f"timm has no pretrained weights for {name}. Remove --pretrained.")
        name = cfg["hf_hub_id"]
    try:
        config = AutoConfig.from_pretrained(name)
    except OSError as error:
        raise ValueError(f"Cannot load the model {name!r}. {_suggest(name)}\n{error}") from error
    weights = None if pretrained is False else name
    if isinstance(config, TimmWrapperConfig):
        model_args = (config.model_args or {}) | model_args
        return _timm_model(config.architecture, config.pretrained_cfg, model_args, size, weights)
    if model_args:
        raise ValueError(f"model_args is for timm models, and {name} is not one.")
    return _transformers_model(name, size, weights)


def _suggest(name: str) -> str:
    close = difflib.get_close_matches(name, timm.list_models() + timm.list_pretrained(), 1)
    return f"Did you mean {close[0]}?" if close else "Give a timm name, a Hub id or a folder."


def _timm_view(data_config: dict[str, Any]) -> FixedView:
    height, width = data_config["input_size"][1:]
    fit = timm.data.create_transform(**data_config, normalize=False)
    return FixedView(fit, (width, height) if data_config["crop_pct"] == 1 else None)


def _timm_model(
    architecture: str, cfg: dict[str, Any], model_args: dict[str, Any], size: int | None, weights: str | None
) -> ImageModel:
    if model_args.get("in_chans", 3) != 3:
        raise ValueError("Remove in_chans: `pipeline` feeds three channels, and grey images are repeated to fit.")
    data = timm.data.resolve_data_config(pretrained_cfg=cfg)
    if size and size != data["input_size"][-1]:
        data |= {"input_size": (3, size, size), "crop_pct": 1.0 if size <= SMALL else data["crop_pct"]}
        if cfg.get("fixed_input_size"):
            model_args = model_args | {"img_size": size}
    structure = {key: cfg[key] for key in ("fixed_input_size", "first_conv", "classifier") if key in cfg}

    def build(class_names: list[str]) -> torch.nn.Module:
        config = TimmWrapperConfig(architecture=architecture, model_args=model_args, **label_settings(class_names))
        config.pretrained_cfg = structure | data
        source = f"{'local-dir' if Path(weights).is_dir() else 'hf-hub'}:{weights}" if weights else architecture
        try:
            network = timm.create_model(source, pretrained=bool(weights), num_classes=len(class_names), **model_args)
        except TypeError as error:
            raise ValueError(f"{architecture} does not take the model_args {model_args}: {error}") from error
        # The wrapper would replace timm's initialisation with its own, so it gets the network afterwards.
        with torch.device("meta"):
            model = TimmWrapperForImageClassification(config)
        model.timm_model = network
        return model

    mean, std = tuple(data["mean"]), tuple(data["std"])
    return ImageModel(build, _timm_view(data), data["input_size"][-1], mean, std, finetuned_from=weights)


def _transformers_model(name: str, size: int | None, weights: str | None) -> ImageModel:
    processor = AutoImageProcessor.from_pretrained(name)
    view = FixedView(partial(_process, processor))
    height, width = view.fit(Image.new("RGB", (64, 48))).shape[1:]
    if height != width or size not in (None, width):
        raise ValueError(
            f"{name} has its own preprocessing, which gives {width}×{height} px. Recipes need a square, "
            "and only a timm model takes another image_size."
        )

    def build(class_names: list[str]) -> torch.nn.Module:
        config = AutoConfig.from_pretrained(name, **label_settings(class_names))
        if weights:
            return AutoModelForImageClassification.from_pretrained(
                weights, config=config, dtype=torch.float32, ignore_mismatched_sizes=True
            )
        return AutoModelForImageClassification.from_config(config, dtype=torch.float32)

    mean, std = (processor.image_mean, processor.image_std) if processor.do_normalize else ([0.0] * 3, [1.0] * 3)
    return ImageModel(build, view, width, tuple(mean), tuple(std), processor, weights)


def _process(processor: Any, image: Image.Image) -> torch.Tensor:
    pixels = processor(image, do_rescale=False, do_normalize=False, return_tensors="pt")["pixel_values"][0]
    return pixels.float().round().clamp(0, 255).to(torch.uint8)
