"""Tiny data sets and models for the recipes."""

import json

import numpy as np
from PIL import Image
from transformers import BertConfig, BertModel, BertTokenizer, set_seed

TINY = ["--model", "test_resnet", "--per_device_train_batch_size", "8", "--disable_tqdm", "true"]
WORDS = {"NA": "north", "007": "agent", "7": "seven"}


def picture(label, size=(40, 32), mode="RGB", seed=0):
    """A class is a brightness, under some noise."""
    noise = np.random.default_rng([label, seed]).integers(40, size=(size[1], size[0], 3))
    return Image.fromarray((noise + 90 * (label % 3)).astype(np.uint8)).convert(mode)


def write_folders(root, classes, count, suffix=".jpg"):
    for label, name in enumerate(classes):
        (root / name).mkdir(parents=True, exist_ok=True)
        for index in range(count):
            picture(label, seed=index).save(root / name / f"{index}{suffix}", "JPEG")


def write_bert(folder):
    set_seed(0)
    vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "the", *WORDS.values()]
    BertTokenizer(vocab={word: index for index, word in enumerate(vocabulary)}).save_pretrained(folder)
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 16}
    BertModel(
        BertConfig(vocab_size=len(vocabulary), initializer_range=0.2, hidden_dropout_prob=0.0, **sizes)
    ).save_pretrained(folder)
    return folder


def read_json(path):
    return json.loads(path.read_text(encoding="utf-8"))
