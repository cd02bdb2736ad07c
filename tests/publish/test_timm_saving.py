"""A user's own timm model loads in both libraries, with its names and its preprocessing."""

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from small_runs import arguments
from transformers import (
    TimmWrapperConfig,
    TimmWrapperForImageClassification,
    TimmWrapperImageProcessor,
    ViTImageProcessor,
    pipeline,
)

from hf_pdd import PDDTrainer

IMAGES = [Image.fromarray(pixels) for pixels in np.random.default_rng(0).integers(0, 255, (8, 24, 24, 3), np.uint8)]
NORMALIZE = {"mean": (0.4, 0.5, 0.6), "std": (0.2, 0.3, 0.4)}
PROCESSORS = {
    "timm": lambda: TimmWrapperImageProcessor({"input_size": (3, 16, 16), "crop_pct": 1.0, **NORMALIZE}),
    "vit": lambda: ViTImageProcessor(
        size={"height": 24, "width": 24}, image_mean=NORMALIZE["mean"], image_std=NORMALIZE["std"]
    ),
}


def new_model(names=("day", "night")):
    config = TimmWrapperConfig(architecture="test_resnet", id2label=dict(enumerate(names)))
    return TimmWrapperForImageClassification(config)


def timm_trainer(folder, model, processor, **changes):
    pixels = processor(IMAGES, return_tensors="pt")["pixel_values"]
    rows = [{"pixel_values": image, "labels": index % 2} for index, image in enumerate(pixels)]
    args = arguments(folder, num_train_epochs=2, **changes)
    return PDDTrainer(model, args, train_dataset=rows, eval_dataset=rows, processing_class=processor), pixels


def check_loads(trainer, pixels, timm_name, path, names):
    expected = trainer.model.eval()(pixels).logits.softmax(-1).detach()
    answers = pipeline("image-classification", model=path, device="cpu")(IMAGES)
    scores = [[{a["label"]: a["score"] for a in answer}[name] for name in names] for answer in answers]
    torch.testing.assert_close(torch.tensor(scores), expected)

    model = timm.create_model(timm_name, pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    torch.testing.assert_close(torch.stack([transform(image) for image in IMAGES]), pixels)
    torch.testing.assert_close(model(pixels).softmax(-1), expected)
    assert model.pretrained_cfg["label_names"] == names


@pytest.mark.parametrize("processor", PROCESSORS)
def test_from_scratch(hub, tmp_path, processor):
    best = {"save_strategy": "epoch", "eval_strategy": "epoch", "load_best_model_at_end": True}
    trainer, pixels = timm_trainer(tmp_path, new_model(), PROCESSORS[processor](), hub_model_id="sky", **best)
    trainer.train()
    assert trainer.evaluate()["eval_loss"] == pytest.approx(trainer.state.best_metric)
    trainer.push_to_hub()
    check_loads(trainer, pixels, "hf-hub:alice/sky", "alice/sky", ["day", "night"])
    card = hub.repos["alice/sky"].files["README.md"].decode()
    side = {"timm": 16, "vit": 24}[processor]
    assert "A model (`test_resnet`) trained" in card and f"Its input is {side} × {side} px." in card
    assert b'timm.create_model("hf-hub:alice/sky"' in hub.repos["alice/sky"].files["README.md"]


def test_fine_tuning_replaces_the_old_names_and_preprocessing(tmp_path):
    with pytest.warns(UserWarning, match="timm's default preprocessing"):
        PDDTrainer(new_model(), arguments(tmp_path / "base")).save_model()
    model = TimmWrapperForImageClassification.from_pretrained(tmp_path / "base", id2label={0: "up", 1: "down"})
    trainer, pixels = timm_trainer(tmp_path / "run", model, PROCESSORS["timm"]())
    trainer.train()
    trainer.save_model()
    check_loads(trainer, pixels, f"local-dir:{tmp_path / 'run'}", str(tmp_path / "run"), ["up", "down"])
