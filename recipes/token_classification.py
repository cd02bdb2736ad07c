"""Fine-tune a tagger, such as one for named entities, on rows with a list of words and a list of tags.

python recipes/token_classification.py --dataset wnut17/
"""

from dataclasses import replace

from hf_pdd.recipes import text_classification

from hf_pdd.runner import TokenOptions, train

RECIPE = replace(text_classification.RECIPE.derive("token_classification"), options=TokenOptions)

if __name__ == "__main__":
    train(RECIPE)
