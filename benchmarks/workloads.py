"""The workloads of the rule benchmark. Models, schedules, seeds and splits are fixed here, before any tuning."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import datasets
import numpy as np
import pandas as pd
import torch
import transformers
from PIL import Image

from hf_pdd.vision.augment import BatchTransform
from hf_pdd.vision.batches import TensorImages
from hf_pdd.vision.decode import decode_image
from hf_pdd.vision.mixin import ImageBatchMixin

from . import scenes, scoring
from .networks import SmallCNN, SmallFCN, crop_last_stage
from .task_workloads import TASK_WORKLOADS
from .workload import BY_LENGTH, MINILM, Data, Workload, first_token_only, held_out, hold_out, read_sst2, two_layers

IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
SGD = {"momentum": 0.9, "nesterov": True, "weight_decay": 5e-4, "fused": True}


def read_images(path: Path, grey: bool) -> TensorImages:
    table = pd.read_parquet(path)
    pixels = np.stack([np.asarray(decode_image(file["bytes"])) for file in table.drop(columns="label").iloc[:, 0]])
    pixels = pixels.reshape(*pixels.shape[:3], -1)[..., : 1 if grey else 3]
    return TensorImages(torch.tensor(pixels).permute(0, 3, 1, 2), torch.tensor(table["label"].to_numpy()))


def _images(name: str, root: Path, alter: Callable[[TensorImages], TensorImages] = lambda rows: rows) -> Data:
    grey = name == "fashion_mnist"
    rows, test = (read_images(root / name / f"{split}.parquet", grey) for split in ("train", "test"))
    train, validation = (_subset(rows, part) for part in hold_out(len(rows)))
    mean, std = ((0.286,), (0.353,)) if grey else IMAGENET
    transform = BatchTransform(mean, std, shift=2, flip=True, channels_last=True)
    model = partial(SmallCNN, channels=len(mean))
    return Data(alter(train), validation, test, model, (ImageBatchMixin,), {"batch_transform": transform})


def _subset(rows: TensorImages, index: np.ndarray) -> TensorImages:
    return TensorImages(rows.images[index], rows.labels[index])


def _redraw_a_fifth(rows: TensorImages) -> TensorImages:
    rng = np.random.default_rng(1)
    redrawn = rng.permutation(len(rows))[: len(rows) // 5]
    rows.labels[redrawn] = torch.from_numpy(rng.integers(10, size=len(redrawn)))
    return rows


def _long_tail(rows: TensorImages) -> TensorImages:
    return _subset(rows, np.random.default_rng(1).random(len(rows)) < 50.0 ** (-rows.labels.numpy() / 9))


def _resnet18() -> torch.nn.Module:
    load = transformers.AutoModelForImageClassification.from_pretrained
    return load("timm/resnet18.a1_in1k", num_labels=10, ignore_mismatched_sizes=True)


def _fine_tuning(root: Path) -> Data:
    data = _images(
        "cifar10", root, lambda rows: _subset(rows, np.random.default_rng(1).permutation(len(rows))[:10_000])
    )
    return replace(data, model=lambda: crop_last_stage(_resnet18()).to(memory_format=torch.channels_last))


def _eurosat(root: Path) -> Data:
    def read(split: str) -> TensorImages:
        files = sorted((root / "eurosat" / split).glob("*/*.jpg"))
        labels = np.unique([file.parent.name for file in files], return_inverse=True)[1]
        pixels = np.stack([np.asarray(Image.open(file)) for file in files])
        return TensorImages(torch.tensor(pixels).permute(0, 3, 1, 2), torch.tensor(labels))

    transform = BatchTransform(*IMAGENET, flip=True, channels_last=True)
    return Data(*map(read, ("train", "valid", "test")), _resnet18, (ImageBatchMixin,), {"batch_transform": transform})


def _sentences(tables: list[pd.DataFrame], label: Callable[[Any], Any], length: int = 32, **config: Any) -> Data:
    tokenizer = transformers.AutoTokenizer.from_pretrained(MINILM)
    train, test = (
        [
            {"input_ids": tokenizer(text, truncation=True, max_length=length)["input_ids"], "labels": label(value)}
            for text, value in table.itertuples(index=False)
        ]
        for table in tables
    )
    collator = transformers.DataCollatorWithPadding(tokenizer)

    def model() -> torch.nn.Module:
        return first_token_only(two_layers(transformers.AutoModelForSequenceClassification, **config))

    return Data(*held_out(train), test, model, keywords={"data_collator": collator})


def _banking77(root: Path) -> Data:
    tables = [pd.read_csv(root / "banking77" / f"{split}.csv") for split in ("train", "test")]
    return _sentences(tables, sorted(set(tables[0]["category"])).index, num_labels=77)


def _sst2_subset(root: Path) -> list[pd.DataFrame]:
    train, test = read_sst2(root)
    return [train.sample(22_222, random_state=0), test]  # 20,000 once a tenth is held out


def _dbpedia(root: Path) -> list[pd.DataFrame]:
    lines = (root / "dbpedia" / "train.csv").read_text(encoding="utf-8").strip().split("\n")
    table = pd.DataFrame([line.split(",", 1)[::-1] for line in lines], columns=["text", "label"])
    test = table.sample(3000, random_state=0)
    return [table.drop(test.index), test]


def _agnews(root: Path) -> list[pd.DataFrame]:
    read = partial(pd.read_csv, sep="\t", quoting=3, names=["text", "label"])
    return [read(root / "agnews" / f"{split}.tsv").dropna() for split in ("dev", "test")]


def _first_layers(read: Callable[[Path], list[pd.DataFrame]], root: Path) -> Data:
    tables = read(root)
    names = sorted(set(tables[0]["label"]))
    return _sentences(tables, names.index, 64, num_labels=len(names))


def _padded_sst2(root: Path) -> Data:
    data = _first_layers(read_sst2, root)
    collator = replace(data.keywords["data_collator"], padding="max_length", max_length=64)
    return replace(data, keywords={"data_collator": collator})


def _ordinary_script(read: Callable[[Path], list[pd.DataFrame]], root: Path) -> Data:
    """The whole model, a `datasets.Dataset` and dynamic padding, as in transformers' own examples."""
    tables, tokenizer = read(root), transformers.AutoTokenizer.from_pretrained(MINILM)
    names = sorted(set(tables[0]["label"]))

    def encode(rows: dict[str, list]) -> dict[str, list]:
        return {
            **tokenizer(rows["text"], truncation=True, max_length=128),
            "label": [*map(names.index, rows["label"])],
        }

    rows, test = (
        datasets.Dataset.from_dict(table.to_dict("list")).map(encode, batched=True, remove_columns=["text", "label"])
        for table in tables
    )
    model = partial(transformers.AutoModelForSequenceClassification.from_pretrained, MINILM, num_labels=len(names))
    return Data(*map(rows.select, hold_out(len(rows))), test, model, keywords={"processing_class": tokenizer})


def _json_lines(folder: Path, *splits: str) -> list[pd.DataFrame]:
    return [pd.read_json(folder / f"{split}.jsonl", lines=True) for split in splits]


def _nlupp(root: Path) -> Data:
    tables = _json_lines(root / "nlupp_banking", "train", "test")
    names = sorted({name for table in tables for held in table["labels"] for name in held})
    config = {"num_labels": len(names), "problem_type": "multi_label_classification"}
    data = _sentences(tables, lambda held: [float(name in held) for name in names], **config)

    def model() -> torch.nn.Module:
        network = data.model()
        # Start at the labels' base rate. From zero, the full run spends its schedule learning to say no.
        torch.nn.init.constant_(network.classifier.bias, -3)
        return network

    return replace(data, model=model, score=scoring.multi_label)


def _wnut17(root: Path) -> Data:
    # Its own validation split: like the test split, and unlike a tenth of the training rows, it holds new entities.
    tables = _json_lines(root / "wnut17", "train", "validation", "test")
    tokenizer = transformers.AutoTokenizer.from_pretrained(MINILM)
    names = sorted({tag for tags in tables[0]["ner_tags"] for tag in tags})

    def encode(tokens: list[str], tags: list[str]) -> dict[str, list[int]]:
        encoded = tokenizer(tokens, is_split_into_words=True)
        labels = scoring.first_pieces(encoded.word_ids(), [*map(names.index, tags)])
        return {"input_ids": encoded["input_ids"], "labels": labels}

    splits = [[encode(*row) for row in table.itertuples(index=False)] for table in tables]
    collator = transformers.DataCollatorForTokenClassification(tokenizer)
    model = partial(two_layers, transformers.AutoModelForTokenClassification, num_labels=len(names))
    return Data(*splits, model, keywords={"data_collator": collator}, score=partial(scoring.entities, names))


def _scenes(root: Path, count: int, crowded: bool) -> list[list]:
    items, test = (read_images(root / "fashion_mnist" / f"{split}.parquet", True) for split in ("train", "test"))
    return [*held_out(scenes.compose(items, count, crowded)), scenes.compose(test, 1000, crowded)]


def _clear_scenes(root: Path) -> Data:
    splits = _scenes(root, 8000, crowded=False)
    return Data(*splits, partial(SmallFCN, 11), (scenes.JitterMixin,), score=scoring.segmentation)


def _crowded_scenes(root: Path) -> Data:
    return Data(*_scenes(root, 4000, crowded=True), scenes.segformer, score=scoring.segmentation)


FIVE_SEEDS = tuple(range(5))  # where three leave the gap to the full run in doubt
_FASHION = Workload("Fashion-MNIST", partial(_images, "fashion_mnist"), 20, 0.1, 128, sgd=True)
_SST2 = Workload("SST-2, two layers of MiniLM", partial(_first_layers, read_sst2), 3, 3e-4, 32)
_BANKING = Workload("Banking77", _banking77, 10, 5e-4, 32, arguments=BY_LENGTH)

WORKLOADS = {
    "sst2_once": Workload("SST-2, MiniLM-L6, one epoch", partial(_ordinary_script, read_sst2), 1, 1e-4, 32),
    "sst2_subset": Workload(
        "20,000 rows of SST-2, MiniLM-L6", partial(_ordinary_script, _sst2_subset), 3, 1e-4, 32, seeds=FIVE_SEEDS
    ),
    "dbpedia_whole": Workload("DBpedia, MiniLM-L6", partial(_ordinary_script, _dbpedia), 3, 1e-4, 32),
    "sst2": _SST2,
    "sst2_padded": replace(
        _SST2, title="SST-2, two layers of MiniLM, one epoch, padded to 64 tokens", load=_padded_sst2, epochs=1
    ),
    "dbpedia": Workload("DBpedia, two layers of MiniLM", partial(_first_layers, _dbpedia), 3, 3e-4, 32),
    "agnews": Workload(
        "AG News, two layers of MiniLM", partial(_first_layers, _agnews), 3, 3e-4, 32, seeds=tuple(range(10))
    ),
    "eurosat": Workload("EuroSAT, pretrained ResNet-18", _eurosat, 3, 1e-3, 64, seeds=FIVE_SEEDS),
    "fashion": _FASHION,
    "cifar": Workload("CIFAR-10 (JPEG copies)", partial(_images, "cifar10"), 24, 0.1, 128, sgd=True),
    "banking": replace(_BANKING, seeds=FIVE_SEEDS),
    "noisy": replace(
        _FASHION, title="Fashion-MNIST, 20% of labels redrawn", load=partial(_FASHION.load, alter=_redraw_a_fifth)
    ),
    "long_tail": replace(
        _FASHION,
        title="Fashion-MNIST, 50:1 long tail",
        load=partial(_FASHION.load, alter=_long_tail),
        measure="balanced accuracy",
    ),
    "fine_tune": Workload("Pretrained ResNet-18 on 10,000 CIFAR-10 JPEG copies", _fine_tuning, 8, 1e-3, 128),
    "short": replace(_BANKING, title="Banking77, three epochs", epochs=3, seeds=(0, 1)),
    "short_random": replace(_BANKING, title="Banking77, three epochs in random batches", epochs=3, arguments={}),
    "multi_label": Workload(
        "NLU++ banking (multi-label)", _nlupp, 30, 1e-3, 32, "micro-F1", arguments=BY_LENGTH, seeds=FIVE_SEEDS
    ),
    "token": Workload(
        "WNUT 2017 (token classification)", _wnut17, 8, 5e-4, 32, "entity F1", arguments=BY_LENGTH, seeds=(*range(7),)
    ),
    "segmentation": Workload("Synthetic scenes, items apart (segmentation)", _clear_scenes, 20, 5e-3, 32, "mean IoU"),
    "crowded": Workload(
        "Synthetic scenes, items overlapping (segmentation)", _crowded_scenes, 12, 3e-3, 16, "mean IoU"
    ),
    "stream": replace(_SST2, title="SST-2 as a stream, two layers of MiniLM", epochs=1, streamed=True),
    **TASK_WORKLOADS,
}
