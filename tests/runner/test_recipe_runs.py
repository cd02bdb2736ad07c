"""Every recipe, end to end, and what it saves."""

import subprocess
import sys
from importlib import import_module

import numpy as np
import pytest
import timm
import torch
from datasets import ClassLabel, Dataset, Features, Image
from hf_pdd.recipes import cifar10, image_classification, imagenet, text_classification
from tiny_data import TINY, WORDS, picture, read_json, write_bert
from transformers import (
    AutoModelForImageClassification,
    ViTConfig,
    ViTForImageClassification,
    ViTImageProcessor,
    pipeline,
)

from hf_pdd import History
from hf_pdd.runner import Run, Settings, train

# The Hub's layouts: image column, size and mode; label columns and their classes; splits.
HUB = {
    "mnist": ("image", (28, 28), "L", {"label": 10}, ["train", "test"]),
    "fashion_mnist": ("image", (28, 28), "L", {"label": 10}, ["train", "test"]),
    "svhn": ("image", (32, 32), "RGB", {"label": 10}, ["train", "test", "extra"]),
    "cifar10": ("img", (32, 32), "RGB", {"label": 10}, ["train", "test"]),
    "cifar100": ("img", (32, 32), "RGB", {"coarse_label": 20, "fine_label": 100}, ["train", "test"]),
    "imagenet": ("image", (50, 38), "RGB", {"label": 1000}, ["train", "validation", "test"]),
}


def write_shards(root, name):
    column, size, mode, labels, splits = HUB[name]
    features = {label: ClassLabel(num_classes=count) for label, count in labels.items()}
    (root / "data").mkdir(parents=True)
    for split in splits:
        ids = [-1 if (name, split) == ("imagenet", "test") else row % 3 for row in range(10)]
        rows = {column: [picture(row, size, mode) for row in range(10)], **dict.fromkeys(labels, ids)}
        for shard in range(2):
            path = root / f"data/{split}-0000{shard}-of-00002.parquet"
            Dataset.from_dict(rows, Features({column: Image(), **features})).to_parquet(path)


def image_run(recipe, *argv):
    tiny = [*TINY, "--output_dir", "out", "--dataloader_num_workers", "0", "--save_strategy", "no"]
    return Run(Settings.from_argv(recipe, [*tiny, *map(str, argv)]))


def watch_inputs(run):
    seen = []

    def note(module, args, kwargs):
        if module.training:
            seen.append(kwargs["pixel_values"])

    run.trainer.model.register_forward_pre_hook(note, with_kwargs=True)
    return seen


@pytest.mark.parametrize(
    ("name", "protocol"), [*((name, "default") for name in HUB), ("fashion_mnist", "paper"), ("imagenet", "paper")]
)
def test_recipe_runs_on_its_data_sets_layout(tmp_path, name, protocol):
    write_shards(tmp_path / "hub", name)
    argv = [*TINY, "--dataset", "hub", "--protocol", protocol, "--num_train_epochs", "1", "--image_size", "32"]

    train(import_module(f"hf_pdd.recipes.{name}").RECIPE, [*argv, "--dataloader_num_workers", "0"])

    results = read_json(tmp_path / "runs" / name / "all_results.json")
    assert results["pdd_datapoints"] == (20 if protocol == "default" else 19 if name == "imagenet" else 18)
    assert 0 <= results["eval_accuracy"] <= results.get("eval_top5_accuracy", 1) <= 1
    assert ("eval_top5_accuracy" in results) == (max(HUB[name][3].values()) > 5)
    assert read_json(tmp_path / "runs" / name / "config.json")["num_classes"] == max(HUB[name][3].values())
    assert f"hf-pdd train {name}" in (tmp_path / "runs" / name / "README.md").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("recipe", "argv"),
    [
        (cifar10.RECIPE, ["--learning_rate", "0.05"]),
        (image_classification.RECIPE, ["--image_size", "72", "--channels_last", "--learning_rate", "0.01"]),
    ],
    ids=["in memory", "cropped"],
)
def test_a_saved_timm_model_predicts_the_same_everywhere(photos, recipe, argv):
    run = image_run(
        recipe, "--dataset", photos, "--num_train_epochs", 5, "--model_args", '{"act_layer": "silu"}', *argv
    )
    results = run.train()
    expected = torch.tensor(run.trainer.predict(run.workload.eval).predictions[0][:, 0])
    batch = run.trainer.batch_transform(run.workload.eval.fetch(range(12))["pixel_values"])
    logits = run.trainer.model.eval()(batch).logits
    assert results["eval_accuracy"] == (expected == run.workload.eval.labels).double().mean() > 0.6

    files, names = sorted(map(str, photos.glob("val/*/*"))), ["cat", "dog", "fox"]
    answers = [ranked[0] for ranked in pipeline("image-classification", "out")(files)]
    assert [answer["label"] for answer in answers] == [names[index] for index in expected]
    assert [answer["score"] for answer in answers] == pytest.approx(logits.softmax(1).amax(1).tolist(), abs=1e-4)

    torch.testing.assert_close(AutoModelForImageClassification.from_pretrained("out")(batch).logits, logits)

    network = timm.create_model("local-dir:out", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(network))
    pixels = torch.stack([transform(Image().decode_example({"path": file, "bytes": None})) for file in files])
    torch.testing.assert_close(network(pixels), logits, atol=1e-4, rtol=1e-4)
    assert network.pretrained_cfg["label_names"] == names


def test_a_fresh_model_has_timms_initialisation_and_a_saved_one_can_be_fine_tuned(photos, tmp_path):
    run = image_run(cifar10.RECIPE, "--dataset", photos, "--num_train_epochs", 1, "--seed", 3)
    torch.manual_seed(3)
    fresh = timm.create_model("test_resnet", num_classes=3)
    torch.testing.assert_close(run.trainer.model.timm_model.state_dict(), fresh.state_dict())
    run.train()

    for split in ("train", "val"):
        (photos / split / "fox").rename(tmp_path / split)
    tuned = image_run(image_classification.RECIPE, "--dataset", photos, "--model", "out", "--output_dir", "tuned")

    torch.testing.assert_close(
        tuned.trainer.model.timm_model.layer1.state_dict(), run.trainer.model.timm_model.layer1.state_dict()
    )
    assert tuned.trainer.model.timm_model.get_classifier().out_features == 2
    assert tuned.workload.eval[0]["pixel_values"].shape == (3, 64, 64)


def test_a_transformers_model_keeps_its_own_preprocessing(photos):
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    ViTForImageClassification(ViTConfig(image_size=16, patch_size=8, num_labels=7, **sizes)).save_pretrained("vit")
    ViTImageProcessor(size={"height": 16, "width": 16}, image_mean=[0.2, 0.3, 0.4]).save_pretrained("vit")
    run = image_run(image_classification.RECIPE, "--dataset", photos, "--model", "vit", "--num_train_epochs", 2)
    run.train()

    batch = run.trainer.batch_transform(run.workload.eval.fetch([0])["pixel_values"])
    expected = run.trainer.model.eval()(batch).logits.softmax(1)[0].tolist()
    scores = {a["label"]: a["score"] for a in pipeline("image-classification", "out")(str(photos / "val/cat/0.jpg"))}
    assert [scores[name] for name in ("cat", "dog", "fox")] == pytest.approx(expected, abs=1e-5)


def test_a_text_model_learns_and_answers_with_the_labels_as_typed(tmp_path):
    rows = "".join(f"{'the ' * (row % 4)}{word};{label}\n" for row in range(20) for label, word in WORDS.items())
    (tmp_path / "rows.csv").write_text(f"Request;Category\n{rows}")
    argv = [*TINY, "--model", str(write_bert(tmp_path / "bert")), "--dataset", "rows.csv", "--learning_rate", "0.01"]

    results = train(text_classification.RECIPE, [*argv, "--num_train_epochs", "10", "--save_strategy", "no"])

    assert results["eval_accuracy"] == 1
    assert results["pdd_datapoints"] < 10 * 54
    answers = pipeline("text-classification", "runs/text_classification")(list(WORDS.values()))
    assert [answer["label"] for answer in answers] == list(WORDS)


@pytest.mark.parametrize("recipe", [cifar10.RECIPE, imagenet.RECIPE], ids=["in memory", "streamed"])
def test_unreadable_images_are_named_counted_and_never_scored(photos, recipe, caplog):
    for name in ("train/dog/3.jpg", "val/cat/0.jpg"):
        (photos / name).write_bytes(b"")
    picture(0).save(photos / "train/cat/really a png.JPEG", "PNG")  # a 49th row, alone in its batch
    run = image_run(recipe, "--dataset", photos, "--image_size", 32, "--num_train_epochs", 2, "--rule", "none")

    results = run.train()

    assert results["skipped_images"] == 2
    assert str(photos / "train/dog/3.jpg") in caplog.text
    assert run.trainer.pdd_history.class_sizes == [17, 15, 16]
    assert 11 * results["eval_accuracy"] == pytest.approx(round(11 * results["eval_accuracy"]))
    assert np.isfinite(results["train_loss"])


def test_scores_stay_meaningful_under_mixup_and_cutmix(photos):
    blends = "--mixup", 0.4, "--cutmix", 1.0, "--erase", 0.1, "--label_smoothing_factor", 0.1
    run = image_run(cifar10.RECIPE, "--dataset", photos, "--learning_rate", 0.05, "--num_train_epochs", 12, *blends)

    assert run.train()["eval_accuracy"] == 1
    assert np.mean(History.load("out")[-1].scores) > 0.7


def test_workers_crop_from_the_cache(photos, tmp_path):
    sizes = "--image_size", 96, "--cache_size", 24, "--cache_dir", tmp_path / "small"
    workers = "--dataloader_num_workers", 1
    run = image_run(imagenet.RECIPE, "--dataset", photos, "--num_train_epochs", 3, "--rule", "none", *sizes, *workers)
    seen = watch_inputs(run)
    (photos / "train").rename(photos / "gone")

    results = run.train()

    assert results["skipped_images"] == 0
    assert [batch.shape[-1] for batch in seen] == [96] * 18


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks safely")
def test_a_script_with_workers_needs_no_main_guard(photos, tmp_path):
    argv = [*TINY, "--dataset", photos, "--output_dir", "out", "--image_size", 32, "--num_train_epochs", 1]
    argv += ["--dataloader_num_workers", 1, "--cache_size", 24, "--cache_dir", tmp_path / "small"]
    script = tmp_path / "script.py"
    script.write_text(
        "from hf_pdd.recipes import imagenet\n"
        "from hf_pdd.runner import train\n"
        "print('The script runs.', flush=True)\n"
        f"train(imagenet.RECIPE, {list(map(str, argv))})\n"
    )

    done = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=200)

    assert done.returncode == 0, done.stderr
    assert done.stdout.count("The script runs.") == 1


@pytest.mark.parametrize("protocol", ["default", "paper"])
def test_imagenets_optimiser(photos, protocol):
    argv = "--protocol", protocol, "--image_size", 32, "--num_train_epochs", 3, "--logging_strategy", "epoch"
    run = image_run(imagenet.RECIPE, "--dataset", photos, *argv)
    run.train()

    decayed, spared = run.trainer.optimizer.param_groups
    assert (decayed["weight_decay"], decayed["momentum"], spared["weight_decay"]) == (1e-4, 0.9, 0)
    if protocol == "paper":
        rates = [log["learning_rate"] for log in run.trainer.state.log_history if "learning_rate" in log]
        assert rates == pytest.approx([1e-2, 1e-3, 1e-4])
        assert not spared["params"]
    else:
        assert min(p.ndim for p in decayed["params"]) > 1 == max(p.ndim for p in spared["params"])
