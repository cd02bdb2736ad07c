"""Text that is padded to a fixed length: the screen leaves the padding out, where that changes nothing."""

import numpy as np
import pytest
import torch
import transformers
from torch import nn
from toys import trained

from hf_pdd import PDDConfig
from hf_pdd.introspect.padding import trimmed

WIDTH = 64
BERT = {"vocab_size": 3, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}


def padded(row):
    ids, labels = row["input_ids"], row["labels"]
    spare = WIDTH - len(ids)
    labels = labels + [-100] * spare if isinstance(labels, list) else labels
    return {"input_ids": ids + [0] * spare, "attention_mask": [1] * len(ids) + [0] * spare, "labels": labels}


def pad_all(rows):
    return transformers.default_data_collator([*map(padded, rows)])


class Bag(nn.Module):
    def __init__(self, pool, features):
        super().__init__()
        self.embedding, self.head, self.pool = nn.Embedding(3, 4), nn.Linear(features, 2), pool

    def forward(self, input_ids, attention_mask, labels):
        logits = self.head(self.pool(self.embedding(input_ids)))
        return {"loss": nn.functional.cross_entropy(logits, labels), "logits": logits}


def run(tmp_path, build, tokens=False, in_collator=False, budget=None):
    """The history, and the masks of the trained and of the screened batches."""
    lengths = np.random.default_rng(0).integers(2, 40, 1600).tolist()
    rows = [{"input_ids": [1 + i % 2] * n, "labels": [i % 2] * n if tokens else i % 2} for i, n in enumerate(lengths)]
    transformers.set_seed(0)
    model, masks = build(), {True: [], False: []}
    model.register_forward_pre_hook(lambda m, _, kw: masks[m.training].append(kw["attention_mask"]), with_kwargs=True)
    data = {"data": rows, "extra": {"data_collator": pad_all}} if in_collator else {"data": [*map(padded, rows)]}
    config = PDDConfig(screen=True, budget=budget)
    history = trained(tmp_path, config, model=model, num_train_epochs=1, learning_rate=0.01, **data).pdd_history
    assert (history.datapoints, history.screened) == tuple(sum(map(len, masks[mode])) for mode in (True, False))
    assert {mask.shape[1] for mask in masks[True]} == {WIDTH}
    return history, masks[False]


def bert(head=transformers.BertForSequenceClassification):
    return head(transformers.BertConfig(**BERT))


@pytest.mark.parametrize("in_collator", [False, True])
@pytest.mark.parametrize("head", [transformers.BertForSequenceClassification, transformers.BertForTokenClassification])
def test_the_screen_spares_the_padding_and_training_keeps_it(tmp_path, head, in_collator):
    history, masks = run(tmp_path, lambda: bert(head), head is transformers.BertForTokenClassification, in_collator)
    assert history.datapoints < 1600
    assert sum(mask.sum() for mask in masks) / sum(mask.numel() for mask in masks) > 0.7


@pytest.mark.parametrize(
    "build",
    [lambda: Bag(lambda x: x.mean(1), 4), lambda: Bag(lambda x: x.flatten(1), 4 * WIDTH)],
    ids=["averages over the padding", "needs the whole width"],
)
def test_a_model_that_reads_its_padding_is_screened_with_it(tmp_path, build):
    history, masks = run(tmp_path, build)
    assert history.screened > 1000
    assert {len(mask) for mask in masks if mask.shape[1] < WIDTH} == {4}


@pytest.mark.parametrize("budget", [0.3, 0.7, 0.9])
def test_the_check_stays_within_a_budget(tmp_path, budget):
    assert run(tmp_path, bert, budget=budget)[0].cost <= budget * 1600


@pytest.mark.parametrize("seed", range(20))
def test_trimming_removes_padding_alone(seed):
    generator = torch.Generator().manual_seed(seed)
    inputs, targets = (torch.arange(40) < torch.randint(1, 41, (2, 1), generator=generator) for _ in range(2))
    labels = torch.randint(1000, (2, 40), generator=generator).where(targets, -100)
    batch = transformers.BatchEncoding({"attention_mask": inputs, "labels": labels, "weights": torch.ones(2)})
    result, width = trimmed(batch), -(-int(inputs.sum(1).max()) // 8) * 8
    assert batch["attention_mask"] is inputs
    if width == 40 or targets[:, width:].any():
        assert result is None
    else:
        assert result["attention_mask"].equal(inputs[:, :width])
        assert result["labels"].equal(labels[:, :width])
        assert result["weights"].equal(batch["weights"])


def test_padding_on_the_left_stays():
    assert trimmed({"attention_mask": torch.arange(40)[None] > 30}) is None


def test_rows_with_choices_of_several_lengths_are_screened(tmp_path):
    def collate(rows):
        batch = pad_all([{"input_ids": ids, "labels": 0} for row in rows for ids in row["input_ids"]])
        choices = {name: batch[name].view(len(rows), 2, WIDTH) for name in ("input_ids", "attention_mask")}
        return choices | {"labels": torch.tensor([row["labels"] for row in rows])}

    rows = [{"input_ids": [[1], [2, 2]], "attention_mask": [[1], [1, 1]], "labels": 1}] * 100
    settings = {"model": bert(transformers.BertForMultipleChoice), "extra": {"data_collator": collate}}
    assert trained(tmp_path, PDDConfig(screen=True), data=rows, num_train_epochs=1, **settings).pdd_history.screened
