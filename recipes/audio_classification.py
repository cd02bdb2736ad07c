"""Fine-tune an audio classifier on a Hub data set, on folders of recordings, or on a table that lists them.

python recipes/audio_classification.py --dataset commands/
"""

from hf_pdd.runner import AudioOptions, Recipe, train

RECIPE = Recipe(
    "audio_classification",
    AudioOptions,
    {
        "model": "facebook/wav2vec2-base-960h",
        "num_train_epochs": 6,
        "per_device_train_batch_size": 16,
        "per_device_eval_batch_size": 16,
        "learning_rate": 1e-4,
        "weight_decay": 0.01,
        "warmup_steps": 0.1,
    },
)

if __name__ == "__main__":
    train(RECIPE)
