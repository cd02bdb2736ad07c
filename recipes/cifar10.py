"""Train a ResNet-18 on CIFAR-10.

python recipes/cifar10.py
python recipes/cifar10.py --protocol paper --threshold 0.95
"""

from hf_pdd.runner import ImageOptions, Recipe, train

# timm starts each residual branch at zero, which plain SGD is slow to undo. The paper followed torchvision.
TORCHVISION_INIT = '{"zero_init_last": false}'

RECIPE = Recipe(
    "cifar10",
    ImageOptions,
    {
        "dataset": "uoft-cs/cifar10",
        "model": "resnet18",
        "image_size": 64,  # The stem shrinks an image fourfold, which leaves too little of 32 px.
        "shift": 8,
        "flip": True,
        "num_train_epochs": 30,
        "per_device_train_batch_size": 256,
        "per_device_eval_batch_size": 1024,
        "optim": "sgd",
        "optim_args": "momentum=0.9,nesterov=true",
        "learning_rate": 0.2,
        "base_batch_size": 256,
        "weight_decay": 5e-4,
        "warmup_steps": 0.1,
        "lr_scheduler_type": "linear",
        "max_grad_norm": 0.0,
    },
    protocols={
        # Section 4.1 of the paper: plain SGD at a constant rate, and no augmentation.
        "paper": {
            "rule": "paper",
            "model_args": TORCHVISION_INIT,
            "image_size": 32,
            "train_fraction": 0.9,
            "shift": 0,
            "flip": False,
            "num_train_epochs": 20,
            "per_device_train_batch_size": 32,
            "optim_args": None,
            "learning_rate": 0.01,
            "base_batch_size": None,
            "weight_decay": 0.0,
            "warmup_steps": 0.0,
            "lr_scheduler_type": "constant",
            "bf16": False,
        }
    },
)

if __name__ == "__main__":
    train(RECIPE)
