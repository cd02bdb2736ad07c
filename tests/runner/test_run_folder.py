"""Resuming, refusing to overwrite, and comparing."""

import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from hf_pdd.recipes import cifar10, image_classification, imagenet
from safetensors.torch import load_file
from timm.data import ImageNetInfo
from tiny_data import TINY, read_json, write_folders
from transformers import Trainer, TrainerCallback

from hf_pdd import History
from hf_pdd.runner import Run, Settings, train
from hf_pdd.runner.commands import compare


class Interrupt(TrainerCallback):
    def on_step_begin(self, args, state, control, **kwargs):
        if state.global_step == 9:
            raise KeyboardInterrupt


def test_an_interrupted_run_resumes_by_itself_to_the_same_weights(photos):
    argv = [*TINY, "--dataset", str(photos), "--num_train_epochs", "3", "--learning_rate", "0.05"]
    whole = train(cifar10.RECIPE, [*argv, "--output_dir", "whole"])
    run = Run(Settings.from_argv(cifar10.RECIPE, argv))
    run.trainer.add_callback(Interrupt())
    with pytest.raises(KeyboardInterrupt):
        run.train()

    with pytest.raises(SystemExit, match="unfinished run with other settings: shift was 8 and is now 1"):
        train(cifar10.RECIPE, [*argv, "--shift", "1"])
    resumed = train(cifar10.RECIPE, [*argv, "--save_total_limit", "5"])

    assert resumed["resumed"]
    assert resumed["pdd_datapoints"] == whole["pdd_datapoints"]
    weights = load_file("runs/cifar10/model.safetensors"), load_file("whole/model.safetensors")
    torch.testing.assert_close(*weights, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("flags", "hint"),
    [
        ([], "in runs/cifar10, repeat the command.$"),
        (["--overwrite_output_dir"], "repeat the command without --overwrite_output_dir"),
        (["--save_strategy", "no"], "^$"),
    ],
)
def test_an_interrupt_says_how_to_resume_where_there_is_a_checkpoint(photos, monkeypatch, flags, hint):
    monkeypatch.setattr("hf_pdd.runner.run.tidy_console", lambda trainer: trainer.add_callback(Interrupt()))
    with pytest.raises(KeyboardInterrupt, match=hint):
        train(cifar10.RECIPE, [*TINY, "--dataset", str(photos), "--num_train_epochs", "3", *flags])


@pytest.mark.parametrize("again", ["command", "settings"])
def test_an_unfinished_run_of_the_first_release_keeps_its_defaults(photos, again):
    argv = [*TINY, "--dataset", str(photos), "--num_train_epochs", "3"]
    whole = train(cifar10.RECIPE, [*argv, "--image_size", "32", "--shift", "4", "--output_dir", "whole"])
    run = Run(Settings.from_argv(cifar10.RECIPE.derive("cifar10", image_size=32, shift=4), argv))
    run.trainer.add_callback(Interrupt())
    with pytest.raises(KeyboardInterrupt):
        run.train()
    saved = Path("runs/cifar10/settings.yaml")
    saved.write_text(saved.read_text() + f"start_size: {'16' if again == 'command' else 'null'}\n")

    resumed = train(cifar10.RECIPE, argv if again == "command" else ["--config", str(saved)])

    assert resumed["resumed"] and resumed["eval_loss"] == whole["eval_loss"]


def test_an_unfinished_run_of_the_first_release_goes_on_cropping_every_image(photos):
    recipe, argv = image_classification.RECIPE, [*TINY, "--dataset", str(photos), "--num_train_epochs", "3"]
    argv += ["--image_size", "32", "--dataloader_num_workers", "0"]
    fresh = train(recipe, [*argv, "--output_dir", "fresh"])
    whole = train(recipe, [*argv, "--crop_probability", "1", "--output_dir", "whole"])
    run = Run(Settings.from_argv(recipe, [*argv, "--crop_probability", "1"]))
    run.trainer.add_callback(Interrupt())
    with pytest.raises(KeyboardInterrupt):
        run.train()
    saved = Path("runs/image_classification/settings.yaml")
    saved.write_text(saved.read_text().replace("crop_probability: 1.0\n", ""))
    assert "crop_probability" not in saved.read_text()

    resumed = train(recipe, argv)

    assert resumed["resumed"] and resumed["eval_loss"] == whole["eval_loss"] != fresh["eval_loss"]


def test_a_run_that_stops_for_a_signal_does_not_count_as_finished(photos):
    argv = [*TINY, "--dataset", str(photos), "--num_train_epochs", "2", "--enable_jit_checkpoint"]
    run = Run(Settings.from_argv(cifar10.RECIPE, argv))
    (jit,) = (callback for callback in run.trainer.callback_handler.callbacks if hasattr(callback, "jit_manager"))

    class Signal(TrainerCallback):
        def on_optimizer_step(self, args, state, control, **kwargs):
            jit.jit_manager.is_checkpoint_requested = state.global_step == 3

    run.trainer.add_callback(Signal())
    with pytest.raises(SystemExit, match="resumes the run"):
        run.train()

    results = train(cifar10.RECIPE, argv)
    assert (results["resumed"], results["pdd_rounds"]) == (True, 2)


def test_a_refusal_before_the_first_step_ends_with_its_cause(photos):
    with pytest.raises(SystemExit, match="Raise the budget"):
        train(cifar10.RECIPE, [*TINY, "--dataset", str(photos), "--num_train_epochs", "1", "--budget", "0.001"])


def test_a_finished_run_is_replaced_only_when_asked(photos, tmp_path):
    argv = [*TINY, "--dataset", str(photos), "--output_dir", "out", "--rule", "none", "--hub_token", "hf_secret"]
    train(cifar10.RECIPE, [*argv, "--num_train_epochs", "2"])
    (tmp_path / "out/notes.txt").write_text("mine")
    assert not [path for path in Path("out").rglob("*.*") if b"hf_secret" in path.read_bytes()]

    with pytest.raises(SystemExit, match="holds a finished run"):
        train(cifar10.RECIPE, ["--config", "out/settings.yaml"])
    again = train(
        cifar10.RECIPE, ["--config", "out/settings.yaml", "--num_train_epochs", "1", "--overwrite_output_dir"]
    )

    assert again["pdd_datapoints"] == 48
    assert [path.name for path in Path("out").glob("checkpoint-*")] == ["checkpoint-6"]
    assert (tmp_path / "out/notes.txt").exists()


def test_someone_elses_model_is_not_replaced(tmp_path):
    (tmp_path / "model.safetensors").touch()
    with pytest.raises(SystemExit, match="no recipe wrote"):
        train(cifar10.RECIPE, ["--output_dir", str(tmp_path)])


def test_compare_gives_the_control_pdds_cost_and_a_whole_schedule(photos, capsys, monkeypatch):
    rows, step = {}, Trainer.training_step

    def counting(trainer, model, inputs, *args):
        arm = Path(trainer.args.output_dir).name
        rows[arm] = rows.get(arm, 0) + len(inputs["labels"])
        return step(trainer, model, inputs, *args)

    monkeypatch.setattr(Trainer, "training_step", counting)
    argv = [*TINY, "--dataset", str(photos), "--num_train_epochs", "4", "--max_train_samples", "44", "--seed", "1"]
    argv += ["--budget", "0.6", "--logging_strategy", "steps", "--logging_steps", "1", "--output_dir", "out"]

    results = compare(cifar10.RECIPE, [*argv, "--hub_token", "hf_secret"])

    assert not [path for path in Path("out").rglob("*.bin") if b"hf_secret" in path.read_bytes()]
    assert {f"{arm}-1": runs[0]["datapoints"] for arm, runs in results.items()} == rows
    assert rows["pdd-1"] <= rows["control-1"] < rows["pdd-1"] + 16 < rows["full-1"] == 176
    state = read_json(Path(f"out/control-1/checkpoint-{results['control'][0]['steps']}/trainer_state.json"))
    rates = [log["learning_rate"] for log in state["log_history"]]
    assert rates[-1] < max(rates) / 8
    table = Path("out/comparison.md").read_text(encoding="utf-8")
    assert table in capsys.readouterr().out
    assert f"{results['pdd'][0]['eval_accuracy']:.2%}" in table.splitlines()[4]

    rows.clear()
    assert compare(cifar10.RECIPE, argv) == results
    assert not rows


def test_imagenet_on_two_processes_is_interrupted_and_resumes(tmp_path):
    synsets = ImageNetInfo().label_names()
    write_folders(tmp_path / "imagenet/train", synsets, 1, ".JPEG")
    write_folders(tmp_path / "imagenet/val", synsets[::20], 1, ".JPEG")
    (tmp_path / "imagenet/train" / synsets[0] / "broken.JPEG").touch()
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = str(probe.getsockname()[1])
    launch = [sys.executable, "-m", "accelerate.commands.launch", "--multi_gpu", "--num_processes", "2"]
    argv = [*launch, "--main_process_port", port, imagenet.__file__, *TINY, "--dataset", "imagenet", "--use_cpu"]
    argv += ["--image_size", "32", "--num_train_epochs", "4", "--per_device_train_batch_size", "32"]
    argv += ["--save_strategy", "steps", "--save_steps", "5", "--save_total_limit", "99", "--output_dir", "out"]
    env = os.environ | {"CUDA_VISIBLE_DEVICES": ""}

    with open("first.log", "w") as log, subprocess.Popen(argv, stdout=log, stderr=log, env=env) as first:
        while first.poll() is None and not Path("out/checkpoint-10/trainer_state.json").exists():
            time.sleep(0.01)
        first.terminate()
    assert Path("out/checkpoint-10").exists(), Path("first.log").read_text()
    assert not Path("out/all_results.json").exists()
    second = subprocess.run(argv, capture_output=True, text=True, env=env, timeout=600)

    assert second.returncode == 0, second.stderr
    assert "on 2 × cpu. Resuming from" in second.stderr
    results, history = read_json(Path("out/all_results.json")), History.load("out")
    assert [record.round for record in history] == [1, 2, 3, 4]
    assert sum(history[0].class_rows) == 1000
    assert (results["pdd_datapoints"], results["skipped_images"]) == (history.datapoints, 1)
    names = read_json(Path("out/config.json"))["label_names"]
    assert len(set(names)) == 1000
    assert names[0].startswith("tench")


def test_compare_does_not_reuse_runs_on_other_data(photos):
    argv = [*TINY, "--dataset", str(photos), "--num_train_epochs", "1"]
    compare(cifar10.RECIPE, argv)
    next((photos / "train/cat").iterdir()).unlink()
    with pytest.raises(SystemExit, match="on other data"):
        compare(cifar10.RECIPE, argv)


def test_a_run_is_not_written_among_its_classes(photos, monkeypatch):
    monkeypatch.chdir(photos / "train")
    with pytest.raises(SystemExit, match="inside the data set"):
        compare(cifar10.RECIPE, [*TINY, "--dataset", "."])


def test_the_card_names_the_network_and_its_input(photos):
    train(cifar10.RECIPE, [*TINY, "--dataset", str(photos), "--num_train_epochs", "1", "--image_size", "40"])
    card = Path("runs/cifar10/README.md").read_text(encoding="utf-8")
    assert "A model (`test_resnet`) trained" in card and "Its input is 40 × 40 px." in card
