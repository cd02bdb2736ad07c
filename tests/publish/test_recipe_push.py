"""`hf-pdd train --push_to_hub`, from image folders to a model that loads."""

import json

import pytest
from huggingface_hub import ModelCard
from PIL import Image
from stand_in_hub import TOKEN
from transformers import pipeline

from hf_pdd.cli import main

COLOURS = ["blue", "red"]


def recipe_flags(folder):
    for colour in COLOURS:
        (folder / "photos" / colour).mkdir(parents=True)
        for index in range(10):
            Image.new("RGB", (20 + index, 20), colour).save(folder / "photos" / colour / f"{index}.png")
    return [
        *("train", "image_classification", "--model", "test_resnet", "--image_size", "16", "--use_cpu"),
        *("--dataset", str(folder / "photos"), "--output_dir", str(folder / "run"), "--num_train_epochs", "2"),
        *("--push_to_hub", "--hub_model_id", "alice/colours", "--hub_token", TOKEN, "--dataloader_num_workers", "0"),
    ]


def test_a_recipe_pushes_its_model_and_nothing_private(hub, tmp_path):
    main(recipe_flags(tmp_path))

    files = hub.repos["alice/colours"].files
    saved = [path.read_bytes() for path in (tmp_path / "run").rglob("*") if path.is_file()]
    assert not any(TOKEN.encode() in data for data in [*saved, *(data for _, data in hub.uploaded())])
    assert str(tmp_path).encode() not in files["README.md"] + files["settings.yaml"]
    card = ModelCard.load("alice/colours")
    assert "hf-pdd train image_classification" in card.text and card.data.base_model is None
    results = {result.metric_type: result.metric_value for result in card.data.eval_results}
    assert results["accuracy"] == json.loads(files["all_results.json"])["eval_accuracy"]
    answers = pipeline("image-classification", model="alice/colours", device="cpu")(Image.new("RGB", (20, 20)))
    assert sorted(answer["label"] for answer in answers) == COLOURS


def test_a_merged_model_replaces_its_checkpoints_adapter(hub, tmp_path):
    (tmp_path / "run").mkdir()
    (tmp_path / "run/README.generated.md").write_text("Mine.")
    main([*recipe_flags(tmp_path), "--lora_r", "2"])
    assert "adapter_config.json" in dict(hub.uploaded()) and "README.generated.md" not in dict(hub.uploaded())
    assert (tmp_path / "run/README.generated.md").read_text() == "Mine."
    local, remote = (pipeline("image-classification", name) for name in (str(tmp_path / "run"), "alice/colours"))
    assert local(Image.new("RGB", (20, 20))) == remote(Image.new("RGB", (20, 20)))


def test_the_same_command_finishes_an_upload_without_training_again(hub, tmp_path, capsys):
    flags, hub.fail = [*recipe_flags(tmp_path), "--hub_strategy", "end"], "/commit/"
    with pytest.raises(SystemExit, match="hf-pdd push"):
        main(flags)
    hub.fail = None
    main(flags)
    assert "which is now done" in capsys.readouterr().out
    assert hub.repos["alice/colours"].files["model.safetensors"] == (tmp_path / "run/model.safetensors").read_bytes()
    with pytest.raises(SystemExit, match="holds a finished run"):
        main(flags)


def test_an_unknown_recipe_lists_the_known_ones(capsys):
    with pytest.raises(SystemExit):
        main(["train", "minst"])
    assert "fashion_mnist" in capsys.readouterr().err
