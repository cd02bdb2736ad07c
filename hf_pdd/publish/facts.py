"""Reading a card's facts from a trainer."""

import math
import re
from enum import Enum
from importlib.metadata import distributions
from pathlib import Path
from typing import Any

from transformers import PreTrainedModel, TrainingArguments

from ..report.summary import shown_settings
from . import loadable
from .card import CardFacts
from .folder import SETTINGS_NAME
from .secrets import is_hub_id, public, public_command

# The end of a model's class name, and the Hub's name for its task.
_HEADS = {f"For{k}Classification": f"{k.lower()}-classification" for k in ("Image", "Token", "Audio", "Video")}
_HEADS |= {"ForSequenceClassification": "text-classification", "ForSemanticSegmentation": "image-segmentation"}
_HEADS |= {"ForMultipleChoice": "multiple-choice", "ForQuestionAnswering": "question-answering"}
_HEADS |= dict.fromkeys(("ForCausalLM", "ForSeq2SeqLM"), "text-generation")
_TASKS = {"token": "token-classification", "segmentation": "image-segmentation"}
_ALWAYS_SHOWN = ("num_train_epochs", "per_device_train_batch_size", "learning_rate", "lr_scheduler_type", "seed")
_SHOWN_IF_SET = (
    *("max_steps", "gradient_accumulation_steps", "warmup_steps", "lr_scheduler_kwargs", "max_grad_norm"),
    *("label_smoothing_factor", "bf16", "fp16"),
)
_RESULT = re.compile(r"(?!.*_(runtime|per_second|model_preparation_time|mem_\w+)$)(eval|test)_.*")


def card_facts(trainer: Any, model: Any, options: dict[str, Any]) -> CardFacts:
    """The facts about the weights in memory."""
    args, peft = trainer.args, loadable.is_peft(model)
    repo_id = trainer.hub_model_id or args.hub_model_id
    name = options.get("model_name") or (repo_id or Path(args.output_dir).absolute().name).split("/")[-1]
    inner = model.get_base_model() if hasattr(model, "get_base_model") else model
    head = next((end for end in _HEADS for cls in type(inner).__mro__ if cls.__name__.endswith(end)), None)
    if head is None and getattr(inner, "can_generate", bool)():
        head = "ForSeq2SeqLM" if inner.config.is_encoder_decoder else "ForCausalLM"
    task = _first(options.get("tasks")) or _HEADS.get(head or "") or _TASKS.get(trainer.pdd_history.task)
    dataset_ids = [tag for tag in _as_list(options.get("dataset_tags")) if is_hub_id(tag)]
    # A model built from a pretrained config has that name too, but only `from_pretrained` sets this attribute.
    loaded = "_weight_conversions" in vars(inner)
    base_model = options.get("finetuned_from") or (inner.name_or_path if loaded else None)
    # A class from outside transformers would load as the stock class that its config names.
    stock = isinstance(model, PreTrainedModel) and type(model).__module__.startswith("transformers.")
    loaders = ["peft"] if peft else ["auto"] if stock else ["state_dict"]
    has_pipeline = head not in (None, "ForMultipleChoice", "ForQuestionAnswering", "ForSeq2SeqLM")
    if "auto" in loaders and has_pipeline and (trainer.processing_class is not None or loadable.is_timm(model)):
        loaders += ["pipeline", "timm"] if loadable.is_timm(model) else ["pipeline"]
    results, best_step = _results(trainer.state, args.load_best_model_at_end)
    # A recipe's file is published beside the card, unlike the user's own.
    config = SETTINGS_NAME if Path(args.output_dir, SETTINGS_NAME).is_file() else "path/to/config"
    return CardFacts(
        name=name,
        repo_id=repo_id or f"YOUR_NAME/{name}",
        metadata={
            "language": options.get("language"),
            "license": options.get("license", "").lower() or None,
            "library_name": "peft" if peft else "transformers" if isinstance(model, PreTrainedModel) else "pytorch",
            "pipeline_tag": task and task.lower().replace(" ", "-"),
            "base_model": base_model if is_hub_id(base_model) else None,
            "datasets": dataset_ids or None,
            "tags": [*_as_list(options.get("tags")), *(getattr(inner, "model_tags", None) or []), "pdd"],
        },
        network=loadable.network_name(inner),
        input_size=loadable.input_size(model, trainer.processing_class),
        loaders=loaders,
        prompt_end=options.get("prompt_end"),
        auto_class=f"AutoModel{head or ''}",
        num_labels=getattr(getattr(inner, "config", None), "num_labels", None) if head else None,
        dataset=_dataset_name(_as_list(options.get("dataset")) or dataset_ids, trainer.train_dataset),
        dataset_config=public(_first(options.get("dataset_args"))),
        results=results,
        best_step=best_step,
        class_scores=options.get("class_scores", [])[:10],
        settings=public(_settings(trainer)),
        command=[word.replace("path/to/config", config) for word in public_command(options.get("command") or [])],
        versions={n: d.version for n in ("hf_pdd", "transformers", "torch") for d in distributions(name=n)},
    )


def _as_list(value: str | list[str] | None) -> list[str]:
    return [value] if isinstance(value, str) else list(value or [])


def _first(value: str | list[str] | None) -> str | None:
    return next(iter(_as_list(value)), None)


def _dataset_name(given: list[str], dataset: Any) -> str | None:
    names = [name if public(name) == name else Path(name.partition("?")[0]).name for name in given]
    loaded_as, builder = (getattr(getattr(dataset, "info", None), k, None) for k in ("dataset_name", "builder_name"))
    return ", ".join(filter(None, names)) or (loaded_as if loaded_as != builder else None)  # "csv" names a format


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
    numbers = {key: float(v) for key, v in latest.items() if isinstance(v, int | float) and math.isfinite(v)}
    return {key: value for key, value in numbers.items() if _RESULT.fullmatch(key)}, best_step


def _settings(trainer: Any) -> dict[str, Any]:
    args = trainer.args
    changed = [n for n in _SHOWN_IF_SET if getattr(args, n) not in (getattr(TrainingArguments, n, None), {})]
    settings = {"rule": None, **shown_settings(trainer.pdd_history)}
    settings |= {name: getattr(args, name) for name in (*_ALWAYS_SHOWN, *changed)}
    if args.max_steps > 0:  # which overrides it
        del settings["num_train_epochs"]
    settings["processes"] = args.world_size if args.world_size > 1 else None
    # Read from the optimizer, not the arguments: the user may have passed their own.
    optimizer = getattr(trainer.optimizer, "optimizer", trainer.optimizer)
    if groups := getattr(optimizer, "param_groups", None):
        settings["optimizer"] = type(optimizer).__name__
        settings["learning_rate"] = groups[0].get("initial_lr", groups[0].get("lr"))
        settings |= {key: groups[0].get(key) or None for key in ("momentum", "nesterov", "betas", "weight_decay")}
    if trainer.lr_scheduler is not None and not trainer._created_lr_scheduler:
        settings["lr_scheduler_type"] = "custom"
    return {k: v.value if isinstance(v, Enum) else v for k, v in settings.items() if v is not None}
