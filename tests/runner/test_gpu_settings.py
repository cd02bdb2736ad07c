"""What a recipe sets up on GPUs, with stand-ins for them."""

from unittest import mock

import pytest
import torch
from hf_pdd.recipes import cifar10
from toys import arguments
from transformers import Trainer, TrainingArguments

from benchmarks.networks import SmallCNN
from benchmarks.recipe_speed import Synthetic
from hf_pdd.runner import Settings, settings
from hf_pdd.vision.augment import BatchTransform
from hf_pdd.vision.mixin import ImageBatchMixin


@pytest.fixture
def two_gpus(monkeypatch):
    class OnTwo(TrainingArguments):
        def __init__(self, **values):
            super().__init__(**values | {"use_cpu": True})
            self._n_gpu = 2

    monkeypatch.setattr(settings, "TrainingArguments", OnTwo)
    monkeypatch.setattr(settings, "torch", stand_in := mock.Mock())
    stand_in.backends.cudnn.benchmark = False
    return stand_in


def test_without_a_launcher_one_gpu_keeps_the_precision_and_never_waits(two_gpus, caplog):
    args = Settings(cifar10.RECIPE).training_arguments({})
    assert (args.n_gpu, args.bf16) == (1, True)
    assert "accelerate launch" in caplog.text
    assert args.accelerator_config.non_blocking
    assert not args.logging_nan_inf_filter
    assert two_gpus.backends.cudnn.benchmark is True


@pytest.mark.parametrize("fsdp", [False, True])
def test_weights_stay_contiguous_under_fsdp(tmp_path, fsdp):
    class Sharded(Trainer):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)
            self.is_fsdp_enabled = fsdp

    cls = type("Images", (ImageBatchMixin, Sharded), {})
    model = cls(SmallCNN(), arguments(tmp_path), batch_transform=BatchTransform(channels_last=True)).model
    assert all(parameter.is_contiguous() for parameter in model.parameters()) == fsdp


def test_synthetic_images_serve_a_batch_of_any_size():
    batch = Synthetic(torch.arange(8), 2).fetch(list(range(4)))
    assert len(batch["pixel_values"]) == len(batch["labels"]) == 4
