"""Train a ResNet-34 on ImageNet-1k, from the Hub, from Parquet shards or from train/ and val/ folders.

accelerate launch recipes/imagenet.py
accelerate launch recipes/imagenet.py --dataset /data/imagenet --cache_size 256 --torch_compile
accelerate launch recipes/imagenet.py --protocol paper
"""

from hf_pdd.recipes.cifar10 import TORCHVISION_INIT

from hf_pdd.runner import ImageOptions, Recipe, train

RECIPE = Recipe(
    "imagenet",
    ImageOptions,
    {
        "dataset": "ILSVRC/imagenet-1k",
        "model": "resnet34",
        "image_size": 224,
        "crop_area": 0.08,
        "flip": True,
        "label_smoothing_factor": 0.1,
        "num_train_epochs": 90,
        "per_device_train_batch_size": 256,
        "per_device_eval_batch_size": 256,
        "optim": "sgd",
        "optim_args": "momentum=0.9,nesterov=true",
        "learning_rate": 0.1,
        "base_batch_size": 256,
        "weight_decay": 1e-4,
        "warmup_steps": 0.05,
        "lr_scheduler_type": "cosine",
        "max_grad_norm": 0.0,
        "logging_strategy": "steps",
        "logging_steps": 200,
    },
    protocols={
        # Section 4.3 of the paper: a tenth of the rate every 30 of its 90 rounds.
        "paper": {
            "rule": "paper",
            "model_args": TORCHVISION_INIT,
            "train_fraction": 0.95,
            "label_smoothing_factor": 0.0,
            "per_device_train_batch_size": 32,
            "optim_args": "momentum=0.9",
            "learning_rate": 0.01,
            "base_batch_size": None,
            "decay_norms": True,
            "warmup_steps": 0.0,
            "lr_scheduler_type": "constant",
            "lr_stages": 3,
            "bf16": False,
        }
    },
)

if __name__ == "__main__":
    train(RECIPE)
