"""Fine-tune or train an image classifier on a Hub data set or on folders of images.

python recipes/image_classification.py --dataset photos/
python recipes/image_classification.py --dataset photos/ --model google/vit-base-patch16-224 --learning_rate 5e-5
python recipes/image_classification.py --dataset photos/ --protocol scratch
"""

from hf_pdd.runner import ImageOptions, Recipe, train

RECIPE = Recipe(
    "image_classification",
    ImageOptions,
    {
        "model": "timm/resnet18.a1_in1k",
        "crop_area": 0.35,
        # Crops are larger and softer than the images that are evaluated, and a short run never adapts to the gap.
        "crop_probability": 0.5,
        "flip": True,
        "num_train_epochs": 10,
        "per_device_train_batch_size": 32,
        "per_device_eval_batch_size": 64,
        "learning_rate": 1e-3,
        "weight_decay": 0.05,
        "warmup_steps": 0.1,
        "lr_scheduler_type": "cosine",
    },
    protocols={
        "scratch": {
            "model": "resnet18",
            "pretrained": False,
            "crop_probability": 1.0,
            "num_train_epochs": 60,
            "per_device_train_batch_size": 64,
            "learning_rate": 2e-3,
        }
    },
)

if __name__ == "__main__":
    train(RECIPE)
