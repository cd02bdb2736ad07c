"""What a model must carry so that `pipeline` and timm load it without hf_pdd."""

import warnings
from typing import Any

from transformers import PreTrainedModel

_TIMM_KEYS = ("input_size", "fixed_input_size", "interpolation", "crop_pct", "crop_mode", "mean", "std")
_PIL_FILTERS = {0: "nearest", 1: "lanczos", 2: "bilinear", 3: "bicubic", 4: "box", 5: "hamming"}


def complete_config(model: Any, names: list[str], processor: Any) -> None:
    """Replace a config's `LABEL_0`, `LABEL_1`, … by the data set's class names."""
    config, numbered = getattr(model, "config", None), names == [str(c) for c in range(len(names))]
    if config and getattr(config, "id2label", None) == {c: f"LABEL_{c}" for c in range(len(names))} and not numbered:
        config.id2label, config.label2id = dict(enumerate(names)), {name: c for c, name in enumerate(names)}
    if is_timm(model):
        _complete_timm_config(model, processor)


def is_timm(model: Any) -> bool:
    return getattr(getattr(model, "config", None), "model_type", None) == "timm_wrapper" and not is_peft(model)


def is_peft(model: Any) -> bool:
    return bool(getattr(model, "peft_config", None))


def state_to_save(model: Any, state: dict[str, Any] | None) -> dict[str, Any] | None:
    """timm rejects the wrapper's key prefix, while transformers loads the weights with or without it."""
    if not is_timm(model):
        return state
    return {key.removeprefix("timm_model."): v for key, v in (model.state_dict() if state is None else state).items()}


def network_name(model: Any) -> str | None:
    if not isinstance(model, PreTrainedModel):
        return None
    return model.config.architecture if is_timm(model) else model.config.model_type


def input_size(model: Any, processor: Any) -> list[int]:
    """The height and width in the preprocessing that a timm model is saved with. Empty for other models."""
    if not is_timm(model):
        return []
    settings = _preprocessing(processor) or getattr(model.config, "pretrained_cfg", None) or {}
    return list(settings.get("input_size", ())[1:])


def _complete_timm_config(model: Any, processor: Any) -> None:
    """Put the class names and the preprocessing where both libraries look for them: in `config.json`."""
    config = model.config
    # A pretrained config keeps its old names under this key, and they would win over `id2label`.
    config.label_names = [config.id2label[c] for c in range(config.num_labels)]
    stored, used = getattr(config, "pretrained_cfg", None), _preprocessing(processor)
    if not stored:
        default = model.timm_model.pretrained_cfg
        stored = {key: default[key] for key in (*_TIMM_KEYS, "first_conv", "classifier") if key in default}
        if not used:
            warnings.warn(
                f"The model is saved with timm's default preprocessing for {config.architecture}. If training used "
                "another, pass `processing_class=TimmWrapperImageProcessor(pretrained_cfg={...})` to the trainer.",
                stacklevel=2,
            )
    if used:
        stored = {key: value for key, value in stored.items() if not key.startswith("test_")} | used
    config.pretrained_cfg = stored


def _preprocessing(processor: Any) -> dict[str, Any]:
    """An image processor's settings in timm's terms."""
    if hasattr(processor, "data_config"):
        return dict(processor.data_config)
    if not hasattr(processor, "image_mean"):
        return {}
    settings = processor.to_dict()
    size = settings["size"]
    crop = settings["crop_size"] if settings.get("do_center_crop") else size
    height, width = (crop.get(side) or crop["shortest_edge"] for side in ("height", "width"))
    resized = size.get("height") or size["shortest_edge"]
    normalize = settings.get("do_normalize")
    return {
        "input_size": (3, height, width),
        "interpolation": _PIL_FILTERS[int(settings["resample"])],
        "crop_pct": settings.get("crop_pct") or height / resized,
        "crop_mode": "squash" if size.get("height") else "center",
        "mean": settings["image_mean"] if normalize else (0.0, 0.0, 0.0),
        "std": settings["image_std"] if normalize else (1.0, 1.0, 1.0),
    }
