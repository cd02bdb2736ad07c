import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch.utils.data import DataLoader
from transformers import ResNetConfig, ResNetForImageClassification, Trainer, TrainingArguments

from benchmarks.networks import SmallCNN
from hf_pdd.vision import BatchTransform, ImageBatchMixin, TensorImages
from hf_pdd.vision.augment import shift_and_flip
from hf_pdd.vision.batches import collate_images


class PlainImageTrainer(ImageBatchMixin, Trainer): ...


def noise(*shape):
    return torch.randint(256, shape, dtype=torch.uint8, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("flip", [False, True])
def test_each_image_gets_its_own_shift_and_flip(flip):
    image = noise(1, 3, 6, 7)
    padded = F.pad(image, (1, 1, 1, 1), mode="reflect")[0]
    expected = [padded[:, y : y + 6, x : x + 7] for y in range(3) for x in range(3)]
    expected += [view.flip(-1) for view in expected] if flip else []

    torch.manual_seed(0)
    views = shift_and_flip(image.repeat(400, 1, 1, 1), shift=1, flip=flip)

    assert torch.equal(views.unique(dim=0), torch.stack(expected).unique(dim=0))


def test_evaluation_only_normalises_and_grey_fills_every_channel():
    images, mean, std = noise(4, 1, 8, 8), (0.1, 0.2, 0.3), (0.5, 0.25, 0.125)
    output = BatchTransform(mean, std, shift=2, flip=True, erase=1.0, channels_last=True)(images)

    expected = torch.cat([(images / 255 - m) / s for m, s in zip(mean, std, strict=True)], dim=1)
    torch.testing.assert_close(output, expected)
    assert output.is_contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize("blend", ["mixup", "cutmix"])
def test_soft_targets_match_the_mixed_pixels(blend):
    labels = torch.tensor([0, 1, 2, -100, 3])
    images = F.one_hot(labels.clamp(min=0), 4).float()[:, :, None, None].repeat(1, 1, 16, 16)
    images[3] = 0

    torch.manual_seed(1)
    mixed, targets = BatchTransform(**{blend: 4.0}).mix(images, labels, 4)

    assert 0 < targets[1, 1] < 1
    torch.testing.assert_close(targets[labels >= 0], mixed.mean((2, 3))[labels >= 0])
    assert not targets[3].any()


def test_whole_batches_equal_stacked_rows():
    data = TensorImages(noise(10, 3, 4, 4), torch.arange(10))
    batch = next(iter(DataLoader(data, batch_sampler=[[7, 2, 2]], collate_fn=collate_images)))

    torch.testing.assert_close(batch, collate_images([data[7], data[2], data[2]]))
    assert batch["labels"].tolist() == [7, 2, 2]


def test_float_or_channels_last_arrays_are_refused():
    for images in (torch.zeros(2, 3, 8, 8), noise(2, 8, 8, 3)):
        with pytest.raises(ValueError, match="must be uint8"):
            TensorImages(images, torch.zeros(2))


def test_accumulation_does_not_scale_the_loss(tmp_path):
    def first_loss(accumulation):
        torch.manual_seed(0)
        config = ResNetConfig(embedding_size=4, hidden_sizes=[4], depths=[1], layer_type="basic", num_labels=2)
        args = TrainingArguments(tmp_path, max_steps=1, gradient_accumulation_steps=accumulation, use_cpu=True)
        data = TensorImages(noise(32, 1, 16, 16), torch.arange(32) % 2)
        model = ResNetForImageClassification(config)
        return (
            PlainImageTrainer(model, args, train_dataset=data, batch_transform=BatchTransform()).train().training_loss
        )

    assert first_loss(4) == pytest.approx(first_loss(1), rel=0.3)


def test_a_plain_network_is_saved_from_channels_last(tmp_path):
    trainer_class = type("Images", (ImageBatchMixin, Trainer), {})
    args = TrainingArguments(str(tmp_path), use_cpu=True)
    trainer = trainer_class(SmallCNN(), args, batch_transform=BatchTransform(channels_last=True))
    trainer.save_model()
    assert torch.equal(load_file(tmp_path / "model.safetensors")["layers.3.weight"], trainer.model.layers[3].weight)
