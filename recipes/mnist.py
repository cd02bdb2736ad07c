"""Train a ResNet-18 on MNIST.

python recipes/mnist.py
python recipes/mnist.py --protocol paper
"""

from hf_pdd.recipes import fashion_mnist

from hf_pdd.runner import train

RECIPE = fashion_mnist.RECIPE.derive(
    "mnist", dataset="ylecun/mnist", image_size=28, shift=2, flip=False, num_train_epochs=10
)

if __name__ == "__main__":
    train(RECIPE)
