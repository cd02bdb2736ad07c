"""Reading a card's facts from a trainer."""

import math
import re
from contextlib import suppress
from dataclasses import MISSING, fields
from enum import Enum
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

from transformers import PreTrainedModel, TrainingArguments

from . import loadable
from .card import CardFacts, CardOptions
from .manifest import SETTINGS_NAME
from .secrets import is_local_path, redact, redact_argv, reproduces

# The end of a model's class name, and the Hub's name for its task.
_HEADS = {
    "ForImageClassification": "image-classification",
    "ForSequenceClassification": "text-classification",
    "ForTokenClassification": "token-classification",
    "ForSemanticSegmentation": "image-segmentation",
    "ForAudioClassification": "audio-classification",
    "ForVideoClassification": "video-classification",
    "ForMultipleChoice": "multiple-choice",
}
_TASKS = {"token": "token-classification", "segmentation": "image-segmentation"}
_ALWAYS_SHOWN = ("num_train_epochs", "per_device_train_batch_size", "learning_rate", "lr_scheduler_type", "seed")
_SHOWN_IF_SET = (
    "max_steps",
    "gradient_accumulation_steps",
    "warmup_steps",
    "lr_scheduler_kwargs",
    "max_grad_norm",
    "label_smoothing_factor",
    "bf16",
    "fp16",
)
_NOT_A_RESULT = re.compile(r"_(runtime|per_second|model_preparation_time|mem_\w+)$")


def card_facts(trainer: Any, model: Any, options: CardOptions) -> CardFacts:
    """The facts about the weights in memory."""
    args = trainer.args
    repo_id = trainer.hub_model_id or args.hub_model_id
    name = options.model_name or (repo_id or Path(args.output_dir).absolute().name).split("/")[-1]
    peft = loadable.is_peft(model)
    inner = model.get_base_model() if hasattr(model, "get_base_model") else model
    head = next((end for end in _HEADS for cls in type(inner).__mro__ if cls.__name__.endswith(end)), None)
    task = next(iter(_as_list(options.tasks)), None) or _HEADS.get(head or "") or _TASKS.get(trainer.pdd_history.task)
    dataset_ids = [tag for tag in _as_list(options.dataset_tags) if _is_hub_id(tag)]
    base_model = options.finetuned_from or _loaded_from(inner)
    # A class from outside transformers would load as the stock class that its config names.
    stock = isinstance(model, PreTrainedModel) and type(model).__module__.startswith("transformers.")
    loaders = ["peft"] if peft else ["auto"] if stock else ["state_dict"]
    has_pipeline = head not in (None, "ForMultipleChoice")
    if "auto" in loaders and has_pipeline and (trainer.processing_class is not None or loadable.is_timm(model)):
        loaders += ["pipeline", "timm"] if loadable.is_timm(model) else ["pipeline"]
    results, best_step = _results(trainer.state, args.load_best_model_at_end)
    return CardFacts(
        name=name,
        repo_id=repo_id or f"YOUR_NAME/{name}",
        metadata={
            "language": options.language,
            "license": options.license,
            "library_name": "peft" if peft else "transformers" if isinstance(model, PreTrainedModel) else "pytorch",
            "pipeline_tag": task and task.lower().replace(" ", "-"),
            "base_model": base_model if _is_hub_id(base_model) else None,
            "datasets": dataset_ids or None,
            "tags": [*_as_list(options.tags), *(getattr(inner, "model_tags", None) or []), "pdd"],
        },
        loaders=loaders,
        auto_class=f"AutoModel{head or ''}",
        num_labels=getattr(getattr(inner, "config", None), "num_labels", None) if head else None,
        dataset=_dataset_name(options, dataset_ids, trainer.train_dataset),
        dataset_config=redact(next(iter(_as_list(options.dataset_args)), None)),
        results=results,
        best_step=best_step,
        settings=redact(_settings(trainer)),
        command=_command(options.command or [], Path(args.output_dir)),
        versions=_versions(),
    )


def _as_list(value: str | list[str] | None) -> list[str]:
    return [value] if isinstance(value, str) else list(value or [])


def _is_hub_id(name: str | None) -> bool:
    return bool(name and re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name) and not is_local_path(name))


def _loaded_from(model: Any) -> str | None:
    # A model built from a pretrained config has that name too, but only `from_pretrained` sets this attribute.
    return model.name_or_path if "_weight_conversions" in vars(model) else None


def _versions() -> dict[str, str]:
    versions = {}
    for package in ("hf_pdd", "transformers", "torch"):
        with suppress(PackageNotFoundError):  # run from a source tree
            versions[package] = version(package)
    return versions


def _dataset_name(options: CardOptions, ids: list[str], dataset: Any) -> str | None:
    names = [Path(name).name if is_local_path(name) else redact(name) for name in _as_list(options.dataset)]
    info = getattr(dataset, "info", None)
    loaded_as = getattr(info, "dataset_name", None)
    if loaded_as == getattr(info, "builder_name", None):  # "csv" or "imagefolder" names a format
        loaded_as = None
    return ", ".join(filter(None, names or ids)) or loaded_as


def _results(state: Any, loads_best: bool) -> tuple[dict[str, float], int | None]:
    """What was measured on the very weights in memory, and their step if they are the best checkpoint's."""
    log, step = state.log_history, state.global_step
    # Trainer logs its summary, then loads the best weights: later evaluations saw those.
    ends = [i for i, entry in enumerate(log) if "total_flos" in entry and entry.get("step") == step]
    best = ends and loads_best and state.best_model_checkpoint
    best_step = int(best.rpartition("-")[2]) if best else None
    end = ends[-1] if ends else len(log)
    entries = [entry for entry in log[:end] if entry.get("step") == (step if best_step is None else best_step)]
    latest = {key: value for entry in entries + log[end:] for key, value in entry.items()}
    results = {
        key: float(value)
        for key, value in latest.items()
        if key.startswith(("eval_", "test_"))
        and not _NOT_A_RESULT.search(key)
        and isinstance(value, int | float)
        and math.isfinite(value)
    }
    return results, best_step


def _settings(trainer: Any) -> dict[str, Any]:
    args = trainer.args
    defaults = {f.name: f.default if f.default is not MISSING else None for f in fields(TrainingArguments)}
    changed = [name for name in _SHOWN_IF_SET if getattr(args, name) not in (defaults[name], {})]
    settings = {
        "rule": None,
        **trainer.pdd_history.settings,
        **{name: getattr(args, name) for name in (*_ALWAYS_SHOWN, *changed)},
    }
    if args.world_size > 1:
        settings["processes"] = args.world_size
    # Read from the optimizer, not the arguments: the user may have passed their own.
    optimizer = getattr(trainer.optimizer, "optimizer", trainer.optimizer)
    if groups := getattr(optimizer, "param_groups", None):
        settings["optimizer"] = type(optimizer).__name__
        settings["learning_rate"] = groups[0].get("initial_lr", groups[0].get("lr"))
        settings |= {key: groups[0].get(key) or None for key in ("momentum", "nesterov", "betas", "weight_decay")}
    if trainer.lr_scheduler is not None and not trainer._created_lr_scheduler:
        settings["lr_scheduler_type"] = "custom"
    return {k: v.value if isinstance(v, Enum) else v for k, v in settings.items() if v is not None}


def _command(argv: list[str], run_dir: Path) -> list[str]:
    command, keep = [], True
    for word in redact_argv(argv):
        if word.startswith("--"):
            keep = reproduces(word[2:].partition("=")[0].replace("-", "_"))
        if keep:
            command.append(word)
    if (run_dir / SETTINGS_NAME).is_file():  # published beside the card, unlike the user's own file
        return [re.sub(r"path/to/config$", SETTINGS_NAME, word) for word in command]
    return command
