"""Trainers and histories small enough to build in every test."""

import numpy as np
import torch
from datasets import ClassLabel, Dataset
from transformers import BertConfig, BertForSequenceClassification, BertTokenizer, TrainingArguments

from hf_pdd import History, PDDTrainer, RoundRecord

WORDS = ["red", "green", "blue", "cat", "dog", "bird"]
TEXTS = [f"{colour} {animal}" for colour in WORDS[:3] for animal in WORDS[3:]]
NAMES = ["feline", "canine", "avian"]
TOKENIZER = BertTokenizer({word: i for i, word in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS])})


def text_rows(names=NAMES):
    rows = Dataset.from_dict({**TOKENIZER(TEXTS * 4), "label": [0, 1, 2] * 12})
    return rows.cast_column("label", ClassLabel(names=names))


def text_model(**config):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "max_position_embeddings": 8, "vocab_size": len(TOKENIZER)}
    return BertForSequenceClassification(
        BertConfig(num_hidden_layers=1, num_attention_heads=1, num_labels=3, **sizes, **config)
    )


def accuracy(prediction):
    return {"accuracy": float((prediction.predictions.argmax(-1) == prediction.label_ids).mean())}


def arguments(folder, **changes):
    defaults = {
        "num_train_epochs": 3,
        "per_device_train_batch_size": 12,
        "learning_rate": 0.02,
        "save_strategy": "no",
        "use_cpu": True,
        "disable_tqdm": True,
    }
    return TrainingArguments(str(folder), **defaults | changes)


def text_trainer(folder, cls=PDDTrainer, model=None, names=NAMES, trainer_kwargs=None, **changes):
    rows = text_rows(names)
    kwargs = {"processing_class": TOKENIZER, "compute_metrics": accuracy} | (trainer_kwargs or {})
    model = text_model() if model is None else model
    return cls(model=model, args=arguments(folder, **changes), train_dataset=rows, eval_dataset=rows, **kwargs)


def trained(folder, **changes):
    trainer = text_trainer(folder, **changes)
    trainer.train()
    return trainer


def history_of(scores, sizes, kept=None, names=None, rule="none", planned_rounds=None):
    """A history from round × class scores, and round × class rows trained on (all of them by default)."""
    kept = np.tile(sizes, (len(scores), 1)) if kept is None else np.asarray(kept)
    return History(
        settings={"rule": rule, "metric": "f1"},
        task="single_label",
        round_datapoints=sum(sizes),
        full_datapoints=sum(sizes) * (planned_rounds or len(scores)),
        class_names=names or [f"class {c}" for c in range(len(sizes))],
        class_sizes=list(sizes),
        finished=planned_rounds is None,
        records=[
            RoundRecord(index + 1, int(rows.sum()), [float(s) for s in row_scores], [], rows.tolist(), 0.5)
            for index, (row_scores, rows) in enumerate(zip(scores, kept, strict=True))
        ],
    )
