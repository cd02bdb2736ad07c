"""Tiny models and data sets that the tests share."""

from functools import partial

import numpy as np
import torch
from accelerate import Accelerator
from torch import nn
from torch.utils.data import DataLoader
from transformers import (
    TrainerCallback,
    TrainingArguments,
    default_data_collator,
    get_linear_schedule_with_warmup,
    set_seed,
)

from hf_pdd import Engine, PDDConfig, PDDTrainer, Rule, Selection


def blobs(rows=120, classes=3, spread=0.6, seed=0):
    """Rows around one centre a class. The last feature is the row's number, which `Net` ignores."""
    rng = np.random.default_rng(seed)
    labels = np.arange(rows) % classes
    points = 2 * np.eye(4)[labels] + spread * rng.normal(size=(rows, 4))
    return [{"x": [*map(float, point), float(row)], "labels": int(labels[row])} for row, point in enumerate(points)]


class Net(nn.Module):
    def __init__(self, classes=3, dropout=0.0, norm=False, returns=dict):
        super().__init__()
        torch.manual_seed(0)
        middle = nn.BatchNorm1d(16) if norm else nn.Identity()
        self.body = nn.Sequential(nn.Linear(4, 16), middle, nn.ReLU(), nn.Dropout(dropout))
        self.head = nn.Linear(16, classes)
        self.returns = returns

    def criterion(self, logits, labels):
        return nn.functional.cross_entropy(logits, labels)

    def forward(self, x, labels=None):
        logits = self.head(self.body(x[..., :4]))
        output = {} if labels is None else {"loss": self.criterion(logits, labels)}
        output["logits"] = logits
        return output if self.returns is dict else tuple(output.values())


def arguments(tmp_path, **settings):
    defaults = {
        "num_train_epochs": 5,
        "per_device_train_batch_size": 16,
        "learning_rate": 0.05,
        "save_strategy": "no",
        "disable_tqdm": True,
        "use_cpu": True,
        "dataloader_pin_memory": False,
    }
    return TrainingArguments(str(tmp_path), **defaults | settings)


def build(tmp_path, config=None, *, cls=PDDTrainer, model=None, data=None, extra=None, **settings):
    """A trainer over `blobs` and `Net`. `settings` go to TrainingArguments, and `extra` to the trainer."""
    extra = dict(extra or {}) | ({} if config is None else {"pdd_config": config})
    if "model_init" not in extra:
        extra["model"] = Net() if model is None else model
    return cls(args=arguments(tmp_path, **settings), train_dataset=blobs() if data is None else data, **extra)


def trained(*args, **kwargs):
    trainer = build(*args, **kwargs)
    trainer.train()
    return trainer


def flat(model):
    return torch.cat([value.detach().float().flatten() for value in model.state_dict().values()])


def weights_of(trainer):
    return flat(trainer.model)


def same_weights(one, other):
    return torch.equal(weights_of(one), weights_of(other))


def sizes(trainer):
    return [record.datapoints for record in trainer.pdd_history]


class Spy(TrainerCallback):
    """Notes the rows, logits and labels of each training pass through `Net`, round by round."""

    def __init__(self, trainer):
        self.rounds = []
        trainer.add_callback(self)
        trainer.model.register_forward_hook(self._note, with_kwargs=True)

    def on_epoch_begin(self, *args, **kwargs):
        self.rounds.append([])

    def _note(self, module, args, kwargs, output):
        if module.training:
            logits = output["logits"].detach().clone()
            self.rounds[-1].append((kwargs["x"][..., 4].long().reshape(len(logits), -1)[:, 0], logits))

    def rows(self, index):
        return torch.cat([rows for rows, _ in self.rounds[index]]).tolist()

    def logits(self, index):
        return torch.cat([logits for _, logits in self.rounds[index]])


INTERVALS = {
    "warmup_steps": 7,
    "logging_steps": 4,
    "eval_strategy": "steps",
    "eval_steps": 9,
    "eval_delay": 12,
    "save_strategy": "steps",
    "save_steps": 11,
}


class Events(TrainerCallback):
    """Notes every event that a callback gets, with the step, the epoch and the learning rate."""

    def __init__(self, trainer):
        self.seen = []
        for event in (name for name in vars(TrainerCallback) if name.startswith("on_")):
            setattr(self, event, partial(self._note, event))
        trainer.add_callback(self)

    def _note(self, event, args, state, control, optimizer, **kwargs):
        rate = optimizer.param_groups[0]["lr"]
        self.seen.append([event, state.global_step, state.max_steps, round(state.epoch, 9), rate])


def trainer_and_loop(folder, config, accumulation, distributed=False):
    """A trained PDDTrainer, and the model that a plain loop trains in the same way."""
    # DDP as accelerate sets it up, so that the processes' gradients are summed in the same order.
    data, settings = (
        blobs(1000, spread=0.5),
        {"ddp_backend": "gloo", "ddp_find_unused_parameters": False} if distributed else {},
    )
    settings |= {"train_sampling_strategy": "sequential", "gradient_accumulation_steps": accumulation}
    trainer = trained(
        folder, config, model=Net(dropout=0.1), data=data, num_train_epochs=3, optim="adamw_torch", **settings
    )

    model, loader = Net(dropout=0.1), DataLoader(data, 16, collate_fn=default_data_collator)
    optimizer = torch.optim.AdamW(model.parameters(), 0.05, weight_decay=0)
    scheduler = get_linear_schedule_with_warmup(optimizer, 0, trainer.state.max_steps)
    accelerator = Accelerator(cpu=True) if distributed else None
    if accelerator:
        model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
    set_seed(42)
    engine = Engine(
        model,
        loader,
        lambda model, batch: model(**batch)["loss"],
        3,
        config,
        accumulation=accumulation,
        seed=42,
        accelerator=accelerator,
    )
    for _ in range(3):
        for step in engine.steps():
            for batch in step:
                engine.backward(batch)
            if step:
                nn.utils.clip_grad_norm_(model.parameters(), 1)
                engine.step(optimizer)
                optimizer.zero_grad()
            scheduler.step()
    assert engine.history.datapoints == trainer.pdd_history.datapoints < 0.8 * 3000
    return trainer, model


class Scripted(Rule):
    """Selects what it is told to, round by round, and keeps what it saw."""

    def __init__(self, *selections):
        self.selections, self.seen = selections, []

    def select(self, seen):
        self.seen.append(
            {name: np.copy(getattr(seen, name)) for name in ("labels", "predictions", "doubts", "losses")}
        )
        chosen = self.selections[min(seen.round, len(self.selections)) - 1]
        return chosen if isinstance(chosen, Selection) else Selection(np.array(chosen))


def scripted(*selections, **flags):
    rule = Scripted(*selections)
    vars(rule).update(flags)
    return PDDConfig(rule=rule)


class Noisy(torch.utils.data.Dataset):
    """`blobs` with a random augmentation."""

    def __init__(self, rows=None):
        self.rows = blobs() if rows is None else rows

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, row):
        noise = 0.1 * (torch.randn(4) + np.random.rand())
        return {**self.rows[row], "x": torch.tensor(self.rows[row]["x"]) + nn.functional.pad(noise, (0, 1))}


class TaskNet(Net):
    """`Net` for rows of several labels, tokens or pixels. Like SegFormer's, its logits are smaller than a mask."""

    def __init__(self, task):
        super().__init__(dropout=0.1)
        self.task = task

    def forward(self, x, labels):
        logits = self.head(self.body(x[..., :4]))
        if self.task == "multi_label":
            return {"loss": nn.functional.binary_cross_entropy_with_logits(logits, labels), "logits": logits}
        if self.task == "token":
            return {"loss": self.criterion(logits.transpose(1, 2), labels), "logits": logits}
        logits = logits.permute(0, 3, 1, 2)
        return {"loss": self.criterion(nn.functional.interpolate(logits, scale_factor=2), labels), "logits": logits}


def task_rows(task, rows=60, spread=0.4):
    """Mostly background (class 0), with some ignored elements."""
    rng, made = np.random.default_rng(0), []
    for row in range(rows):
        if task == "multi_label":
            labels = (rng.random(3) < 0.3).astype(np.float32)
            points = 2 * np.concatenate([labels, [0]])
        else:
            labels = rng.choice(3, {"token": (6,), "segmentation": (3, 3)}[task], p=[0.8, 0.15, 0.05])
            points = 2 * np.eye(4)[labels]
            labels.flat[row % 6] = -100
            labels = labels.repeat(2, 0).repeat(2, 1) if task == "segmentation" else labels
        points = points + spread * rng.normal(size=points.shape)
        x = np.concatenate([points, np.full((*points.shape[:-1], 1), row)], -1)
        made.append({"x": torch.tensor(x, dtype=torch.float32), "labels": torch.tensor(labels)})
    return made
