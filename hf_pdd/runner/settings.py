"""A run's settings: the user's, laid over a recipe's."""

import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

import torch
from transformers import TrainingArguments

from ..config import PDDConfig
from ..suggest import did_you_mean
from ..workers import START_METHOD
from .flags import FlagParser
from .recipe import Recipe

logger = logging.getLogger(__name__)

COMMON = {
    "eval_strategy": "epoch",
    "logging_strategy": "epoch",
    "save_strategy": "epoch",
    "save_total_limit": 2,
    "logging_nan_inf_filter": False,  # it waits for the device at every step
    "ddp_find_unused_parameters": False,
}
# A recipe's value on the right belongs to its value on the left, and goes when the user replaces that.
_BELONGS_TO = {
    "dataset": "dataset_config",
    "model": "model_args",
    "optim": "optim_args",
    "crop_area": "crop_probability",
}
# Trainer's settings that a recipe cannot follow: the value that it needs, and why.
_FIXED = {
    "do_train": (True, "A recipe always trains. To label rows, use `hf-pdd predict`."),
    "do_eval": (True, "A recipe always evaluates at its end. For no more than that, use --eval_strategy no."),
    "do_predict": (False, "Every run writes predictions.csv. For other rows, use `hf-pdd predict`."),
    "label_names": (None, "Use --label_column."),
    "prediction_loss_only": (False, "A recipe's metrics need the predictions."),
    "batch_eval_metrics": (False, "A recipe's metrics need all predictions at once."),
    "eval_do_concat_batches": (True, "A recipe's metrics need all predictions at once."),
    "length_column_name": ("length", "A recipe counts each row's tokens itself."),
}
_LORA_RATE = 5e-4  # an adapter needs about ten times a full fine-tune's
_NEVER_SAVED = ("hub_token", "overwrite_output_dir", "resume_from_checkpoint")


class Settings:
    """`Settings(recipe, learning_rate=0.1)` from Python, or `Settings.from_argv` from a command line."""

    def __init__(self, recipe: Recipe, /, **given: Any) -> None:
        known = ["protocol", *_names(recipe.options), *_names(PDDConfig), *_names(TrainingArguments)]
        protocol = given.get("protocol") or "default"
        if protocol not in (protocols := {"default": {}, **recipe.protocols}):
            raise ValueError(f"The recipe {recipe.name} has the protocols {', '.join(protocols)}, not {protocol}.")
        base = {"output_dir": f"runs/{recipe.name}", **COMMON, **recipe.defaults, **protocols[protocol]}
        for owner, name in _BELONGS_TO.items():
            if owner in given and given[owner] != base.get(owner):
                base.pop(name, None)
        if "learning_rate" in given:  # the user's own rate is not scaled unasked
            base.pop("base_batch_size", None)
        if "lr_scheduler_type" in given:
            base.pop("lr_stages", None)
        if given.get("lora_r"):
            base["learning_rate"] = max(base.get("learning_rate", 0), _LORA_RATE)
        if given.get("early_stopping_patience"):
            base |= dict.fromkeys(("load_best_model_at_end", "restore_callback_states_from_checkpoint"), True)
            base["metric_for_best_model"] = "macro_f1"
            if "no" in (given.get("eval_strategy"), given.get("save_strategy")):
                raise ValueError("early_stopping_patience needs evaluations and checkpoints. Remove the strategy no.")
        base |= {f"{kind}_strategy": "steps" for kind in ("eval", "save", "logging") if given.get(f"{kind}_steps")}

        self.recipe, self.given = recipe, given
        self.values: dict[str, Any] = {"protocol": protocol} | base | given
        for name in self.values:
            if name not in known:
                raise ValueError(f"Unknown setting {name}.{did_you_mean(name, known)}")
            if name in _FIXED and self.values[name] not in (None, _FIXED[name][0]):
                raise ValueError(f"Remove --{name}. {_FIXED[name][1]}")
        self.options = recipe.options(**self._values_of(recipe.options))
        self.pdd_config = PDDConfig(**self._values_of(PDDConfig))
        self.output_dir = Path(self.values["output_dir"]).expanduser()

    @classmethod
    def from_argv(cls, recipe: Recipe, argv: Sequence[str]) -> Settings:
        return cls(recipe, **FlagParser(recipe).read(argv))

    def but(self, **changes: Any) -> Settings:
        return Settings(self.recipe, **{**self.given, **changes})

    def resolved(self) -> dict[str, Any]:
        """What `--config` needs to repeat the run, on any machine. It holds no secret."""
        pdd = {name: getattr(self.pdd_config, name) for name in _names(PDDConfig)}
        pdd |= {name: value for name, value in self.pdd_config.resolved().items() if name in ("rule", "metric")}
        values = asdict(self.options) | self.values | pdd
        return {name: value for name, value in values.items() if name not in _NEVER_SAVED}

    def command(self) -> list[str]:
        """The command line that repeats the run, with no need for its YAML file."""
        resolved, argv = self.resolved(), ["hf-pdd", "train", self.recipe.name]
        for name in self.given:
            if (value := resolved.get(name)) is not None:
                argv += [f"--{name}", *map(str, value if isinstance(value, list) else [value])]
        return argv

    def training_arguments(self, fallbacks: Mapping[str, Any]) -> TrainingArguments:
        """Fit the settings to this machine. `fallbacks` fill what neither the recipe nor the user has set."""
        values = dict(fallbacks) | self._values_of(TrainingArguments)
        values.setdefault("use_cpu", not torch.accelerator.is_available())
        if values.get("dataloader_num_workers"):
            values.setdefault("dataloader_persistent_workers", True)
            values.setdefault("dataloader_multiprocessing_context", START_METHOD)
        launcher_chose = os.environ.get("ACCELERATE_MIXED_PRECISION", "no") != "no"
        if values["use_cpu"]:
            if int(os.environ.get("WORLD_SIZE", "1")) > 1:
                values.setdefault("ddp_backend", "gloo")
        elif torch.cuda.is_available() and not (launcher_chose or values.keys() & {"bf16", "fp16"}):
            values["bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"] = True
        if on_cuda := not values["use_cpu"] and torch.cuda.is_available():
            values.setdefault("accelerator_config", {"non_blocking": True})

        args = TrainingArguments(**values)
        if args.n_gpu > 1:
            # Trainer would fall back to DataParallel, which skips mixed precision and compilation.
            logger.warning(f"Using one of the {args.n_gpu} GPUs. To use all, start this with `accelerate launch`.")
            args._n_gpu = 1
        if on_cuda and not args.full_determinism:
            torch.backends.cudnn.benchmark = True
        if base := self.options.base_batch_size:
            args.learning_rate *= global_batch_size(args) / base
            if args.should_log:
                logger.info(f"Learning rate {args.learning_rate:g}, for a global batch of {global_batch_size(args)}.")
        return args

    def _values_of(self, owner: type) -> dict[str, Any]:
        """`None` stands for the field's own default."""
        return {name: self.values[name] for name in _names(owner) if self.values.get(name) is not None}


def global_batch_size(args: TrainingArguments) -> int:
    return args.train_batch_size * args.gradient_accumulation_steps * args.world_size


def _names(owner: type) -> list[str]:
    return [field.name for field in fields(owner) if field.init]
