"""An ordinary script for `accelerate launch`. It runs every scenario in one launch, as starting up is slow."""

import json
import os
import sys
from pathlib import Path
from unittest import mock

import torch
from task_cases import CASES
from test_padding import bert, padded, texts
from torch.utils.data import DataLoader, DistributedSampler
from toys import (
    INTERVALS,
    Events,
    Net,
    Noisy,
    Spy,
    TaskNet,
    blobs,
    build,
    flat,
    scripted,
    task_rows,
    trainer_and_loop,
    weights_of,
)
from transformers import Trainer

from hf_pdd import PDDConfig, PDDTrainer, Selection

SHARED = {"ddp_backend": "gloo", "per_device_train_batch_size": 8, "num_train_epochs": 4}
SAVING = {"save_strategy": "steps", "save_steps": 2}


class OwnLoader(PDDTrainer):
    def get_train_dataloader(self):
        sampler = DistributedSampler(self.train_dataset)
        return DataLoader(self.train_dataset, 8, sampler=sampler, collate_fn=self.data_collator)


def run(folder, resume=None, **settings):
    trainer = build(folder, **SHARED | settings)
    spy = Spy(trainer)
    trainer.train(resume and str(resume))
    return {
        "processes": trainer.accelerator.num_processes,
        "steps": trainer.state.global_step,
        "rate": trainer.lr_scheduler.get_last_lr()[0],
        "weights": torch.cat([p.detach().flatten() for p in trainer.model.parameters()]).tolist(),
        "state": weights_of(trainer).tolist(),
        "history": [vars(record) for record in trainer.pdd_history],
        "batches": [[rows.tolist() for rows, _ in round_] for round_ in spy.rounds],
        "predictions": [[logits.argmax(1).tolist() for _, logits in round_] for round_ in spy.rounds],
    }


def collectives(folder, rows):
    names = "all_gather_object", "broadcast_object_list", "all_gather", "all_reduce", "broadcast", "barrier"
    spies = {name: mock.Mock(wraps=getattr(torch.distributed, name)) for name in names}
    with mock.patch.multiple(torch.distributed, **spies):
        run(folder, data=blobs(rows))
    return sum(spy.call_count for spy in spies.values())


def clock(folder):
    found = {}
    for cls in (Trainer, PDDTrainer):
        settings = SHARED | INTERVALS | {"gradient_accumulation_steps": 2, "num_train_epochs": 5}
        trainer = build(folder, cls=cls, data=blobs(700, spread=0.4), extra={"eval_dataset": blobs(20)}, **settings)
        found[cls.__name__] = Events(trainer).seen
        trainer.train()
    return found | {"cost": trainer.pdd_history.cost / trainer.pdd_history.full_datapoints}


def plain_loop(folder):
    trainer, model = trainer_and_loop(folder, PDDConfig(screen=True), 2, distributed=True)
    return {"trainer": weights_of(trainer).tolist(), "engine": flat(model).tolist()}


def without_classes(folder, name):
    settings = {"ddp_backend": "gloo", "per_device_train_batch_size": 8, "save_steps": 110, "max_steps": 130}
    settings |= {"config": PDDConfig(screen=True)} if name in ("fused_completion", "pairs") else {}
    whole = CASES[name](folder, **settings, save_strategy="steps")
    whole.train()
    torch.distributed.barrier()
    resumed = CASES[name](folder, **settings)
    resumed.train(str(folder / "checkpoint-110"))
    history = whole.pdd_history
    return [flat(whole.model).tolist(), flat(resumed.model).tolist(), history.datapoints / history.full_datapoints]


def padded_text(folder):
    settings = {"config": PDDConfig(screen=True), "data": [*map(padded, texts())], **SHARED, "num_train_epochs": 2}
    whole = build(folder, model=bert(), save_strategy="steps", save_steps=70, **settings)
    widths = set()
    whole.model.register_forward_pre_hook(lambda _, __, given: widths.add(given["input_ids"].shape), with_kwargs=True)
    whole.train()
    torch.distributed.barrier()
    resumed = build(folder, model=bert(), **settings)
    resumed.train(str(folder / "checkpoint-70"))
    return [flat(whole.model).tolist(), flat(resumed.model).tolist(), len({w for rows, w in widths if rows == 8})]


def main(folder, other_checkpoint):
    def noisy(task):
        if task == "screened":
            settings = {"config": PDDConfig(screen=True), "num_train_epochs": 2, "save_steps": 9}
            return {"model": Net(dropout=0.2, norm=True), "data": Noisy(blobs(1200, spread=0.4)), **settings}
        if task == "single_label":
            return {"model": Net(dropout=0.2, norm=True), "data": Noisy()}
        return {"model": TaskNet(task), "data": task_rows(task)}

    found = {
        "tiny rounds": run(folder / "tiny", config=scripted(range(33), [4], range(50)), model=Net(norm=True)),
        "own loader": run(folder / "own", config=scripted(range(33)), cls=OwnLoader),
        "ordered": run(folder / "ordered", config=scripted(range(47, -1, -1), ordered=True)),
        "paper": run(folder / "paper", config=PDDConfig.paper(warmup_rounds=1), data=blobs(spread=0.1)),
        "budget": run(folder / "budget", config=PDDConfig(budget=0.3)),
        "other size": run(folder / "other", other_checkpoint, config=scripted(range(64))),
        "one round": run(folder / "one", optim="sgd", lr_scheduler_type="constant", num_train_epochs=1),
        "collectives": [collectives(folder / "count", rows) for rows in (60, 480)],
    }
    found["clock"], found["plain loop"] = clock(folder / "clock"), plain_loop(folder / "plain")
    found["zero weights"] = run(
        folder / "zero", config=scripted(Selection(range(120), [0] * 120)), optim="sgd", lr_scheduler_type="constant"
    )
    for task in ("single_label", "multi_label", "token", "segmentation", "screened"):
        found[task] = run(folder / task, **SAVING | noisy(task))
        torch.distributed.barrier()
        found[f"{task} resumed"] = [
            run(folder / "resumed", folder / task / f"checkpoint-{step}", **noisy(task))
            for step in ((18, 45, 81) if task == "screened" else (2, 4, 6))
        ]
    if os.environ["LOCAL_WORLD_SIZE"] == "2":
        found["without classes"] = {name: without_classes(folder / name, name) for name in CASES}
        found["padded text"] = padded_text(folder / "padded")
    (folder / f"rank{torch.distributed.get_rank()}.json").write_text(json.dumps(found))


if __name__ == "__main__":
    import gc

    gc.freeze()  # each train() collects garbage
    main(Path(sys.argv[1]), sys.argv[2])
