"""Train a ResNet-18 on the 100 fine classes of CIFAR-100.

python recipes/cifar100.py
python recipes/cifar100.py --label_column coarse_label
"""

from dataclasses import replace

from hf_pdd.recipes import cifar10

from hf_pdd.runner import train

RECIPE = replace(cifar10.RECIPE, protocols={}).derive("cifar100", dataset="uoft-cs/cifar100", num_train_epochs=60)

if __name__ == "__main__":
    train(RECIPE)
