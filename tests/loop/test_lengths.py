"""Batching sequences by length: where it spares padding, and where it would cost accuracy."""

from collections import defaultdict

import numpy as np
import pytest
import torch
import transformers
from toys import trained

from hf_pdd import PDDConfig

ROWS = 1000  # not a whole number of batches


def pad(rows):
    ids = torch.nn.utils.rnn.pad_sequence([torch.tensor(row["input_ids"]) for row in rows], batch_first=True)
    labels = torch.tensor([row.pop("labels") for row in rows])
    return {"input_ids": ids, "attention_mask": ids > 0, "labels": labels}


def tokenise(rows):
    """It also sorts, so that lengths must follow their rows."""
    rows = sorted(rows, key=lambda row: len(row["text"]))
    return pad([{"input_ids": [*map(int, row["text"].split())], "labels": row["labels"]} for row in rows])


def batches_of(tmp_path, config, longer=0, classes=2, collator=pad, **settings):
    """The history, and each round's training batches; screened ones are under 0. Class 1 is `longer` than the rest."""
    rng = np.random.default_rng(0)
    data = [
        {"input_ids": [1 + label] * (rng.integers(2, 40) + longer * (label == 1)), "labels": label}
        for label in (row % classes for row in range(ROWS))
    ]
    if collator is tokenise:
        data = [{"text": " ".join(map(str, row["input_ids"])), "labels": row["labels"]} for row in data]
        settings["remove_unused_columns"] = False
    transformers.set_seed(0)
    shape = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    bert = transformers.BertConfig(vocab_size=classes + 1, num_labels=classes, **shape)
    model, seen = transformers.BertForSequenceClassification(bert), []
    model.register_forward_pre_hook(lambda m, _, kwargs: seen.append((m.training, kwargs)), with_kwargs=True)
    settings |= {"num_train_epochs": 2, "learning_rate": 0.01, "extra": {"data_collator": collator}}
    history = trained(tmp_path, config, model=model, data=data, **settings).pdd_history
    rounds, count = defaultdict(list), 0
    for training, batch in seen:
        rounds[training * (1 + (count >= history[0].datapoints))].append(batch)
        count += training * len(batch["labels"])
    return history, rounds


def filled(batches):
    return np.mean([batch["attention_mask"].float().mean().item() for batch in batches])


@pytest.mark.parametrize("collator", [pad, tokenise])
def test_sequences_are_screened_and_thinned_in_batches_of_like_length(tmp_path, collator):
    history, rounds = batches_of(tmp_path, PDDConfig(screen=True), collator=collator)
    assert history[1].datapoints < ROWS
    assert filled(rounds[0]) > 0.8
    assert filled(rounds[1][:16]) < 0.65 < 0.75 < filled(rounds[2])


@pytest.mark.parametrize("accumulation", [1, 3])
def test_later_rounds_spare_padding_even_if_no_row_is_dropped(tmp_path, accumulation):
    _, rounds = batches_of(tmp_path, PDDConfig(residue=1), gradient_accumulation_steps=accumulation)
    assert filled(rounds[1]) < 0.65 < 0.85 < filled(rounds[2])
    first, second = (
        sorted(tuple(ids[ids > 0].tolist()) for batch in rounds[number] for ids in batch["input_ids"])
        for number in (1, 2)
    )
    assert len(first) == ROWS and first == second


def test_a_rule_that_only_observes_keeps_random_batches(tmp_path):
    assert filled(batches_of(tmp_path, PDDConfig(rule="none"))[1][2]) < 0.65


@pytest.mark.parametrize(("residue", "thinned", "classes"), [(0.03, True, 2), (1, False, 2), (1, False, 16)])
def test_batches_stay_mixed_where_length_tells_a_class(tmp_path, residue, thinned, classes):
    history, rounds = batches_of(tmp_path, PDDConfig(residue=residue, screen=True), longer=40, classes=classes)
    assert (history[1].datapoints < ROWS) == thinned
    assert all(len(batch["labels"].unique()) > 1 for batch in rounds[2])
