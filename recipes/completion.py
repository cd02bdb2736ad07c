"""Teach a causal language model to answer prompts, from a table with a column of each.

python recipes/completion.py --dataset calls.jsonl --lora_r 16
"""

from dataclasses import replace

from hf_pdd.recipes import text_classification

from hf_pdd.runner import CompletionOptions, train

_BATCHES = {"per_device_train_batch_size": 16, "per_device_eval_batch_size": 16}
RECIPE = replace(
    text_classification.RECIPE.derive(
        "completion", model="HuggingFaceTB/SmolLM2-135M-Instruct", num_train_epochs=3, learning_rate=1e-4, **_BATCHES
    ),
    options=CompletionOptions,
)

if __name__ == "__main__":
    train(RECIPE)
