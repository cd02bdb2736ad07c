"""One run of one method on one workload."""

import json
import tempfile
import time
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any

import datasets
import numpy as np
import torch
from transformers import PrinterCallback, Trainer, TrainerCallback, TrainingArguments, set_seed

from hf_pdd import PDDConfig, PDDTrainer

from .hardware import FAST_BF16, processor
from .peers import PEERS
from .workload import Data
from .workloads import SGD, WORKLOADS


@dataclass(frozen=True)
class Trial:
    workload: str
    method: str
    seed: int
    settings: dict[str, float] = field(default_factory=dict)
    """The method's own, `budget` (the share of a full run to spend) and factors: `rate` and `epochs`."""

    @property
    def key(self) -> str:
        return json.dumps(vars(self), sort_keys=True)

    def pdd_config(self) -> PDDConfig | None:
        """`None` for the methods that use plain Trainer."""
        settings = {name: value for name, value in self.settings.items() if name not in ("rate", "epochs")}
        if self.method in ("full", "control"):
            return None
        if self.method in PEERS:
            return PDDConfig(rule=PEERS[self.method](**settings), screen=self.method == "selective" or None)
        return PDDConfig(rule=self.method.replace("default", "adaptive"), **settings)


class PruneTheFirstRound(TrainerCallback):
    """A `Rule` is first asked after a round, and OrderDP chooses before one."""

    def __init__(self, trainer: PDDTrainer) -> None:
        self.trainer = trainer

    def on_train_begin(self, args: TrainingArguments, *_: Any, **__: Any) -> None:
        run = self.trainer._pdd_run
        run.selection = run.rule.choose(np.full(run.num_rows, np.nan), np.random.default_rng(args.seed))


@lru_cache(maxsize=4)
def load(workload: str, root: Path) -> Data:
    return WORKLOADS[workload].load(root)


def build(trial: Trial, root: Path, output_dir: str, **overrides: Any) -> Trainer:
    workload, data, config = WORKLOADS[trial.workload], load(trial.workload, root), trial.pdd_config()
    steps = workload.epochs * -(-len(data.train) // workload.batch_size)
    rate = workload.learning_rate * trial.settings.get("rate", 1)
    share = trial.settings["budget"] if trial.method == "control" else 1
    arguments = {
        "num_train_epochs": round(workload.epochs * trial.settings.get("epochs", 1)),
        "max_steps": round(steps * share) if trial.method == "control" or workload.streamed else -1,
        "learning_rate": rate,
        "per_device_train_batch_size": workload.batch_size,
        "per_device_eval_batch_size": 256,
        "warmup_steps": 0.1,
        "max_grad_norm": 0 if workload.sgd else 1,
        "bf16": FAST_BF16,
        "seed": trial.seed,
        "use_cpu": not torch.cuda.is_available(),
        "dataloader_pin_memory": False,
        "save_strategy": "no",
        "disable_tqdm": True,
        "log_level": "error",
    }
    set_seed(trial.seed)
    model, keywords = data.model(), dict(data.keywords)
    if workload.sgd:
        keywords["optimizers"] = torch.optim.SGD(model.parameters(), rate, **SGD), None
    if config is not None:
        keywords["pdd_config"] = config
    trainer_class = type("BenchmarkTrainer", (*data.mixins, *[PDDTrainer] * bool(config), data.trainer), {})
    args, train = data.arguments(output_dir, **arguments | workload.arguments | overrides), data.train
    if workload.streamed:
        train = datasets.Dataset.from_list(train).shuffle(trial.seed).flatten_indices().to_iterable_dataset()
    trainer = trainer_class(model=model, args=args, train_dataset=train, **keywords)
    trainer.remove_callback(PrinterCallback)
    if trial.method == "orderdp":
        trainer.add_callback(PruneTheFirstRound(trainer))
    return trainer


def score(trainer: Trainer, data: Data, rows: Any) -> dict[str, float]:
    if data.judge is None:
        return data.score(*trainer.predict(rows)[:2])
    with torch.no_grad():
        values = [data.judge(trainer.model.eval(), batch) for batch in trainer.get_test_dataloader(rows)]
    return {"score": 100 * torch.cat(values).float().mean().item()}


def run(trial: Trial, root: Path) -> dict[str, Any]:
    data = load(trial.workload, root)
    with tempfile.TemporaryDirectory() as output_dir:
        trainer, rows = build(trial, root, output_dir), {"datapoints": 0, "screened": 0}

        def count(module: torch.nn.Module, args: Any, kwargs: Any) -> None:
            inputs = kwargs["input_ids"] if "input_ids" in kwargs else kwargs["pixel_values"]
            rows["datapoints" if module.training else "screened"] += len(inputs)

        # Counted at the network, the same way for every method.
        with trainer.model.register_forward_pre_hook(count, with_kwargs=True):
            cpu, wall = time.process_time(), time.perf_counter()
            trainer.train()
            cpu, wall = time.process_time() - cpu, time.perf_counter() - wall
        trainer.args.train_sampling_strategy = "sequential"
        scores = {split: score(trainer, data, getattr(data, split)) for split in ("validation", "test")}
    return {
        **vars(trial),
        "precision": "bf16" if trainer.args.bf16 else "fp32",
        "processor": processor(),
        **rows,
        "cpu_seconds": round(cpu, 2),
        "wall_seconds": round(wall, 2),
        **{split: {name: round(float(v), 4) for name, v in values.items()} for split, values in scores.items()},
    }
