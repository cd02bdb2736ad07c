"""Fine-tune a text classifier on a Hub data set, or on CSV or JSON Lines files.

python recipes/text_classification.py --dataset tickets.csv
python recipes/text_classification.py --dataset nyu-mll/glue --dataset_config sst2
"""

from hf_pdd.runner import Recipe, TextOptions, train

RECIPE = Recipe(
    "text_classification",
    TextOptions,
    {
        "model": "distilbert/distilbert-base-uncased",
        "num_train_epochs": 6,
        "per_device_train_batch_size": 32,
        "per_device_eval_batch_size": 64,
        "train_sampling_strategy": "group_by_length",
        "learning_rate": 5e-5,
        "weight_decay": 0.01,
        "warmup_steps": 0.1,
    },
)

if __name__ == "__main__":
    train(RECIPE)
