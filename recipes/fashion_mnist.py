"""Train a ResNet-18 on Fashion-MNIST.

python recipes/fashion_mnist.py
python recipes/fashion_mnist.py --protocol paper
"""

from dataclasses import replace

from hf_pdd.recipes import cifar10

from hf_pdd.runner import train

RECIPE = replace(cifar10.RECIPE, protocols={"paper": {**cifar10.RECIPE.protocols["paper"], "image_size": 28}}).derive(
    "fashion_mnist", dataset="zalando-datasets/fashion_mnist", image_size=56, shift=4, num_train_epochs=20
)

if __name__ == "__main__":
    train(RECIPE)
