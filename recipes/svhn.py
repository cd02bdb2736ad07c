"""Train a ResNet-18 on the cropped digits of SVHN.

python recipes/svhn.py
python recipes/svhn.py --protocol paper
"""

from hf_pdd.recipes import cifar10

from hf_pdd.runner import train

RECIPE = cifar10.RECIPE.derive(
    "svhn", dataset="ufldl-stanford/svhn", dataset_config="cropped_digits", shift=4, flip=False, num_train_epochs=20
)

if __name__ == "__main__":
    train(RECIPE)
