"""Checkpoints: exact resume, changed settings, and kills."""

import json
import multiprocessing
import os
import random
import shutil
import signal
import time
from pathlib import Path

import datasets
import numpy as np
import pytest
import torch
from toys import (
    Events,
    Net,
    Noisy,
    Spy,
    TaskNet,
    blobs,
    build,
    same_weights,
    scripted,
    sizes,
    task_rows,
    trained,
    weights_of,
)
from transformers import Trainer, TrainerCallback

from hf_pdd import History, PDDConfig, PDDTrainer
from hf_pdd.cli import main

FORMAT_1 = Path(__file__).parent / "format_1"
SAVING = {"save_strategy": "steps", "save_steps": 1}


class Oversampling(PDDTrainer):
    def _get_train_sampler(self, *args):
        return torch.utils.data.WeightedRandomSampler(range(1, 121), 100, generator=torch.Generator().manual_seed(1))


WINDOWS = {"num_train_epochs": 2, "per_device_train_batch_size": 64, "save_steps": 7}
RUNS = {
    "default": dict,
    "paper": lambda: {"config": PDDConfig.paper(threshold=0.9, warmup_rounds=0, swapout_rounds=2)},
    "budget": lambda: {"config": PDDConfig(budget=0.3)},
    "small budget": lambda: {"config": PDDConfig(budget=0.2)},
    "accumulation": lambda: {"gradient_accumulation_steps": 3, "per_device_train_batch_size": 8},
    "evaluation": lambda: {"eval_strategy": "epoch", "extra": {"eval_dataset": Noisy(blobs(8))}},
    "workers": lambda: {"dataloader_num_workers": 2, "dataloader_persistent_workers": True, "save_steps": 3},
    "screening": lambda: {"config": PDDConfig(screen=True)},
    "screening under a budget": lambda: {
        "config": PDDConfig(screen=True, budget=0.8),
        "data": Noisy(blobs(spread=0.3)),
    },
    "windows": lambda: WINDOWS | {"config": PDDConfig(screen=True), "data": Noisy(blobs(2000, spread=0.3))},
    "windows with workers": lambda: RUNS["windows"]() | {"dataloader_num_workers": 1},
    "sampler": lambda: {"cls": Oversampling},
    "fraction": lambda: {"num_train_epochs": 4.5},
    **{
        task: lambda task=task: {"model": TaskNet(task), "data": task_rows(task, 160), "save_steps": 2}
        for task in ("multi_label", "token", "segmentation")
    },
}


def start(folder, name="default", **changes):
    defaults = {"model": Net(dropout=0.2, norm=True), "data": Noisy(), "per_device_train_batch_size": 24}
    return build(folder, **defaults | {"num_train_epochs": 4} | SAVING | RUNS[name]() | changes)


@pytest.mark.parametrize("name", RUNS)
def test_every_checkpoint_resumes_exactly(tmp_path, name):
    whole = start(tmp_path / "whole", name)
    metrics = whole.train().metrics
    checkpoints = list((tmp_path / "whole").glob("checkpoint-*"))
    assert len(checkpoints) > 3
    assert metrics["pdd_datapoints"] < whole.pdd_history.full_datapoints
    for checkpoint in checkpoints:
        resumed = start(tmp_path / "resumed", name, save_strategy="no")
        assert resumed.train(str(checkpoint)).metrics["pdd_datapoints"] == metrics["pdd_datapoints"]
        assert same_weights(resumed, whole), checkpoint.name
        assert resumed.pdd_history.to_json() == whole.pdd_history.to_json()
        assert resumed.state.global_step == whole.state.global_step


@pytest.mark.parametrize("event", ["on_step_begin", "on_pre_optimizer_step"])
@pytest.mark.parametrize("step", [3, 7, 8, 9, 15])
def test_a_checkpoint_from_inside_a_step_takes_that_step_again(tmp_path, event, step):
    """As `enable_jit_checkpoint` saves one on a signal."""

    def save(self, args, state, control, **kwargs):
        if state.global_step == step:
            whole._save_checkpoint(whole.model, None)

    whole = build(
        tmp_path, scripted(range(64)), extra={"callbacks": [type("Jit", (TrainerCallback,), {event: save})()]}
    )
    whole.train()
    resumed = build(tmp_path, scripted(range(64)))
    resumed.train(resume_from_checkpoint=True)
    assert (resumed.state.global_step, sizes(resumed)) == (40, sizes(whole))
    assert same_weights(resumed, whole)


def test_a_run_cut_by_max_steps_can_be_extended(tmp_path):
    # The paper's rule, since the default one also reads how long the run is.
    whole = start(tmp_path / "whole", "paper", lr_scheduler_type="constant")
    whole.train()
    start(tmp_path / "cut", "paper", lr_scheduler_type="constant", max_steps=7).train()
    resumed = start(tmp_path / "cut", "paper", lr_scheduler_type="constant")
    resumed.train(resume_from_checkpoint=True)
    assert same_weights(resumed, whole)
    assert resumed.pdd_history == whole.pdd_history


@pytest.mark.parametrize("batch_size", [7, 50])
@pytest.mark.parametrize("step", [3, 8, 12])
def test_a_changed_batch_size_carries_on(tmp_path, batch_size, step):
    first = build(tmp_path, scripted(range(64)), **SAVING)
    before = Spy(first)
    first.train()
    settings = {"per_device_train_batch_size": batch_size, "logging_steps": 1}
    second = build(tmp_path / "second", scripted(range(64)), **settings)
    after = Spy(second)
    second.train(str(tmp_path / f"checkpoint-{step}"))

    done = [
        row
        for rows, _ in [batch for round_ in before.rounds for batch in round_][: min(step, 10)]
        for row in rows.tolist()
    ]
    rest = [row for round_ in after.rounds for rows, _ in round_ for row in rows.tolist()]
    assert np.bincount(done + rest).tolist() == [5] * 64 + [1] * 56
    assert sizes(second) == [120, 64, 64, 64, 64]
    first_step = second.state.log_history[0]
    assert first_step["learning_rate"] == pytest.approx(0.05 * (1 - step / 40), abs=0.003)
    assert (second.state.epoch, second.lr_scheduler.get_last_lr()[0]) == (5, 0)


class StopAt(TrainerCallback):
    def __init__(self, step):
        self.step = step

    def on_step_end(self, args, state, control, **kwargs):
        control.should_training_stop = state.global_step >= self.step


@pytest.mark.parametrize("killed_in_a_save", [False, True])
def test_the_latest_checkpoint_is_found_though_larger_batches_lowered_its_number(tmp_path, killed_in_a_save):
    trained(tmp_path, extra={"callbacks": [StopAt(20)]}, **SAVING)
    larger = {"per_device_train_batch_size": 32, **SAVING}
    build(tmp_path, extra={"callbacks": [StopAt(17)]}, **larger).train(resume_from_checkpoint=True)
    if killed_in_a_save:
        (tmp_path / "checkpoint-17" / "trainer_state.json").unlink()
    third = build(tmp_path, **larger)
    seen = Events(third).seen
    third.train(resume_from_checkpoint=True)
    assert next(step for event, step, *_ in seen if event == "on_step_begin") == 17 - killed_in_a_save


def test_the_best_model_outlasts_a_checkpoint_that_takes_its_number(tmp_path):
    def start(best, *callbacks, **settings):
        def metrics(_):
            return {"score": float(trainer.state.global_step == best)}

        extra = {"eval_dataset": blobs(8), "compute_metrics": metrics, "callbacks": list(callbacks)}
        settings |= {"eval_strategy": "steps", "eval_steps": 1, "load_best_model_at_end": True}
        trainer = build(tmp_path, PDDConfig(rule="none"), extra=extra, metric_for_best_model="score", **settings)
        return trainer

    first = start(15, StopAt(20), **SAVING)
    first.train()
    second = start(None, per_device_train_batch_size=32, **SAVING)
    second.train(resume_from_checkpoint=True)
    assert second.state.global_step == 20
    assert same_weights(second, first)


@pytest.mark.parametrize("rule", ["adaptive", "none"])
def test_a_batch_samplers_limits_hold_under_another_accumulation(tmp_path, rule):
    class Limited(PDDTrainer):
        def get_train_dataloader(self):
            batches = [*np.arange(80).reshape(-1, 4).tolist(), list(range(80, 120))]
            return torch.utils.data.DataLoader(
                self.train_dataset, batch_sampler=batches, collate_fn=self.data_collator
            )

    trained(tmp_path, PDDConfig(rule=rule), cls=Limited, max_steps=3, **SAVING)
    resumed = build(tmp_path, PDDConfig(rule=rule), cls=Limited, gradient_accumulation_steps=2)
    spy = Spy(resumed)
    resumed.train(resume_from_checkpoint=True)
    assert [len(rows) for rows, _ in spy.rounds[0]] == [4] * 17 + [40]


@pytest.mark.parametrize("step", [8, 11])
def test_a_plain_checkpoint_continues(tmp_path, step):
    plain = trained(tmp_path, cls=Trainer, model=Net(dropout=0.2), **SAVING)
    observed = build(tmp_path / "none", PDDConfig(rule="none"), model=Net(dropout=0.2))
    assert observed.train(str(tmp_path / f"checkpoint-{step}")).metrics["pdd_datapoints"] == 600
    assert same_weights(observed, plain)

    thinned = build(tmp_path / "default")
    assert thinned.train(str(tmp_path / f"checkpoint-{step}")).metrics["pdd_datapoints"] < 500
    assert [record.round for record in thinned.pdd_history] == [2, 3, 4, 5]
    assert thinned.lr_scheduler.get_last_lr()[0] == 0


def one_label_changed():
    rows = blobs()
    rows[77]["labels"] = 0
    return rows


@pytest.mark.parametrize(
    ("before", "after", "message"),
    [
        (dict, lambda: {"config": PDDConfig.paper()}, "rule from 'adaptive' to 'paper'"),
        (dict, lambda: {"config": PDDConfig(residue=0.5)}, "residue from .* to 0.5"),
        (dict, lambda: {"data": blobs(121)}, "had 120 rows and has 121"),
        (dict, lambda: {"data": one_label_changed()}, "data set has changed"),
        (dict, lambda: {"data": datasets.Dataset.from_list(blobs()).shuffle(seed=0)}, "data set has changed"),
        (lambda: {"data": Noisy()}, lambda: {"data": Noisy(blobs()[::-1])}, "data set has changed"),
    ],
)
def test_a_changed_rule_or_data_set_is_refused(tmp_path, before, after, message):
    trained(tmp_path, max_steps=3, **SAVING, **before())
    with pytest.raises(ValueError, match=message):
        build(tmp_path, **after()).train(resume_from_checkpoint=True)


def test_state_of_another_version_or_none_is_refused(tmp_path):
    trained(tmp_path, max_steps=1, logging_steps=1, **SAVING)
    path = tmp_path / "checkpoint-1" / "pdd_state.npz"
    arrays = dict(np.load(path, allow_pickle=False))
    facts = json.loads(arrays["facts"].tobytes()) | {"version": 3}
    np.savez(path, **arrays | {"facts": np.frombuffer(json.dumps(facts).encode(), np.uint8)})
    with pytest.raises(ValueError, match="version 3"):
        build(tmp_path).train(resume_from_checkpoint=True)
    path.unlink()
    with pytest.raises(ValueError, match=r"lost its pdd_state\.npz"):
        build(tmp_path).train(resume_from_checkpoint=True)


@pytest.mark.parametrize("first", [True, False])
def test_a_half_written_checkpoint_gives_way(tmp_path, first):
    whole = start(tmp_path)
    whole.train()
    broken = 1 if first else 4
    for checkpoint in tmp_path.glob("checkpoint-*"):
        if int(checkpoint.name.split("-")[1]) > broken:
            shutil.rmtree(checkpoint)
    for name in ("trainer_state.json", "optimizer.pt"):
        os.truncate(tmp_path / f"checkpoint-{broken}" / name, 50)
    resumed = start(tmp_path)
    resumed.train(resume_from_checkpoint=True)
    assert same_weights(resumed, whole)


@pytest.mark.parametrize(
    "damage", [lambda data: b"", lambda data: data[:999], lambda data: data[:200] + b"??" + data[202:]]
)
def test_damaged_state_gives_way_or_is_named(tmp_path, caplog, damage):
    whole = trained(tmp_path, save_strategy="steps", save_steps=20)
    for step in (40, 20):
        path = tmp_path / f"checkpoint-{step}" / "pdd_state.npz"
        path.write_bytes(damage(path.read_bytes()))
        if step == 40:
            (resumed := build(tmp_path)).train(resume_from_checkpoint=True)
            assert same_weights(resumed, whole)
            assert "checkpoint-40 is damaged" in caplog.text
    with pytest.raises(ValueError, match=r"checkpoint-40/pdd_state\.npz is damaged"):
        build(tmp_path).train(resume_from_checkpoint=True)


def train_until_done(folder, began=None):
    """Saving at every step, with only one checkpoint kept, puts most kills inside a save."""

    class Tell(TrainerCallback):
        def on_save(self, *args, **kwargs):
            began.release()

    trainer = start(folder, num_train_epochs=100, save_total_limit=1)
    if began is not None:
        trainer.add_callback(Tell())
    trainer.train(resume_from_checkpoint=any(Path(folder).glob("checkpoint-*")))
    return trainer


def test_twenty_kills_lead_to_the_unbroken_runs_weights(tmp_path):
    context, chance = multiprocessing.get_context("forkserver"), random.Random(0)
    for _ in range(20):
        began = context.Semaphore(0)
        process = context.Process(target=train_until_done, args=(tmp_path / "killed", began))
        process.start()
        assert began.acquire(timeout=300)
        time.sleep(chance.uniform(0, 0.03))
        process.kill()
        process.join()
        assert process.exitcode == -signal.SIGKILL

    resumed, whole = train_until_done(tmp_path / "killed"), start(tmp_path, num_train_epochs=100, save_strategy="no")
    whole.train()
    assert torch.equal(weights_of(resumed), weights_of(whole))
    assert History.load(tmp_path / "killed") == whole.pdd_history


def test_files_of_format_1_still_open(tmp_path):
    """The fixture is PDD's part of a checkpoint from this very run: 32 rows into its second round, at step 12."""
    trained(tmp_path, scripted(range(64)), max_steps=12, **SAVING)
    shutil.copytree(FORMAT_1 / "own_rule", tmp_path / "checkpoint-12", dirs_exist_ok=True)
    stored = History.load(tmp_path / "checkpoint-12")
    assert (stored.class_sizes, stored[0].datapoints, stored.screened) == ([40, 40, 40], 120, 0)

    resumed = build(tmp_path / "resumed", scripted(range(64)))
    resumed.train(str(tmp_path / "checkpoint-12"))
    assert resumed.pdd_history[0] == stored[0]
    assert [sum(record.class_rows) for record in resumed.pdd_history] == [120, 64, 64, 64, 64]


RELEASED = {
    "default": dict,
    "default_between_rounds": dict,
    "paper": lambda: {"config": PDDConfig.paper(threshold=0.95, warmup_rounds=0), "data": blobs(spread=0.7)},
    "stretched_budget": lambda: {"config": PDDConfig(budget=0.2)},
    "multi_label": lambda: {"model": TaskNet("multi_label"), "data": task_rows("multi_label")},
}


@pytest.mark.parametrize("name", RELEASED)
def test_a_whole_checkpoint_of_format_1_resumes_and_reports(tmp_path, name, capsys):
    """Version 0.1.0 wrote each fixture. `ending.json` is the history with which its own run ended."""
    folder = FORMAT_1 / name
    stored, ending = History.load(folder), History.from_json((folder / "ending.json").read_text())
    resumed = build(tmp_path, logging_steps=1, **RELEASED[name]())
    resumed.train(str(folder))
    history, state = resumed.pdd_history, resumed.state

    assert history[: len(stored)] == stored.records
    assert (state.global_step, resumed.lr_scheduler.get_last_lr()[0]) == (state.max_steps, 0)
    assert history.class_sizes == ending.class_sizes
    if name == "stretched_budget":
        assert 0.9 * 120 <= history.datapoints <= 120
    else:
        assert history[len(stored)].class_rows == ending[len(stored)].class_rows
    if name == "paper":
        assert [record.class_rows for record in history] == [record.class_rows for record in ending]
    main(["report", str(folder), str(tmp_path), "--no_figures"])
    assert f"{history.datapoints} datapoints" in capsys.readouterr().out
