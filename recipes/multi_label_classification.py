"""Fine-tune a text classifier whose rows may have any number of labels.

python recipes/multi_label_classification.py --dataset tickets.csv
"""

from dataclasses import replace

from hf_pdd.recipes import text_classification

from hf_pdd.runner import MultiLabelOptions, train

RECIPE = replace(
    text_classification.RECIPE.derive("multi_label_classification", num_train_epochs=10, learning_rate=1e-4),
    options=MultiLabelOptions,
)

if __name__ == "__main__":
    train(RECIPE)
