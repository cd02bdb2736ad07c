"""Train a ResNet-18 on Fashion-MNIST.

python recipes/fashion_mnist.py
python recipes/fashion_mnist.py --protocol paper
"""

from hf_pdd.recipes import cifar10

from hf_pdd.runner import train

RECIPE = cifar10.RECIPE.derive(
    "fashion_mnist", dataset="zalando-datasets/fashion_mnist", image_size=28, shift=2, num_train_epochs=20
)

if __name__ == "__main__":
    train(RECIPE)
