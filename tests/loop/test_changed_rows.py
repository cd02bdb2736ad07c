"""Rows that are not the ones that PDD remembers, and collators that move them."""

import numpy as np
import pytest
import torch
from torch.nn import functional
from toys import Net, Noisy, Spy, TaskNet, blobs, build, same_weights, scripted, sizes, task_rows, trained
from transformers import Trainer, TrainerCallback, default_data_collator

from hf_pdd import PDDConfig
from hf_pdd.introspect.labels import label_digest

NOTICE = "rows have changed"


class After(TrainerCallback):
    def __init__(self, epoch, action):
        self.epoch, self.action = epoch, action

    def on_epoch_end(self, args, state, control, **kwargs):
        if round(state.epoch) == self.epoch:
            self.action()


def test_corrected_labels_bring_every_row_back(tmp_path, capsys):
    data = blobs(1500, spread=0.3)

    def correct():
        for row in data[::6]:
            row["labels"] = 1

    trainer = build(tmp_path, data=data, num_train_epochs=6, extra={"callbacks": [After(4, correct)]})
    spy = Spy(trainer)
    trainer.train()
    assert capsys.readouterr().out.count(NOTICE) == 1
    assert sizes(trainer)[3] < 750
    assert set(spy.rows(4) + spy.rows(5)) == set(range(1500))
    assert trainer.pdd_history.class_sizes == [250, 750, 500]


@pytest.mark.parametrize("how", ["reshuffled", "index ignored"])
def test_rows_that_move_are_noticed(tmp_path, capsys, how):
    data = blobs(1500, spread=0.3)

    class Moving(torch.utils.data.Dataset):
        def __len__(self):
            return 1500

        def set_epoch(self, epoch):
            self.order = np.random.default_rng(epoch).permutation(1500)

        def __getitem__(self, row):
            return data[self.order[row] if how == "reshuffled" else np.random.randint(1500)]

    assert min(sizes(trained(tmp_path, data=Moving(), num_train_epochs=4))) > 1000
    assert capsys.readouterr().out.count(NOTICE) == 1


def jitter(rows):
    batch = default_data_collator(rows)
    return batch | {"x": batch["x"] + 0.01 * torch.randn(4 + 1)}


@pytest.mark.parametrize(
    "settings", [{"data": Noisy()}, {"extra": {"data_collator": jitter}}], ids=["rows", "batches"]
)
@pytest.mark.parametrize("screen", [False, True])
def test_augmentation_is_no_change(tmp_path, capsys, settings, screen):
    trained(tmp_path, PDDConfig(screen=screen), **settings)
    assert NOTICE not in capsys.readouterr().out


@pytest.mark.parametrize("task", ["single_label", "token", "segmentation"])
def test_a_resumed_run_notices_other_inputs_or_masks(tmp_path, capsys, task):
    def run(data, resume=None):
        model = Net() if task == "single_label" else TaskNet(task)
        build(tmp_path, model=model, data=data, save_strategy="epoch", num_train_epochs=3).train(resume)
        return capsys.readouterr().out.count(NOTICE)

    data = blobs(64) if task == "single_label" else task_rows(task, 64)
    assert run(data) == run(data, str(tmp_path / "checkpoint-4")) == 0
    if task == "single_label":
        data = blobs(64, seed=1)
    else:
        assert label_digest(data, ["labels"]) is None
        for row in data[:9]:
            row["labels"].view(-1)[-1] = (row["labels"].view(-1)[-1] + 1) % 3
    assert run(data, str(tmp_path / "checkpoint-4")) == 1


class Binary(Net):
    def criterion(self, logits, labels):
        return functional.binary_cross_entropy_with_logits(logits[:, 0], labels.float())


@pytest.mark.parametrize("cast", [int, float, bool, np.float32, torch.tensor])
def test_a_sorting_collator_is_followed_whatever_the_labels_type(tmp_path, cast):
    def collate(rows):
        rows = sorted(rows, key=lambda row: row["x"][0])
        return {
            "x": torch.tensor([row["x"] for row in rows]),
            "labels": torch.tensor([float(row["labels"]) for row in rows]),
        }

    data, config = [{**row, "labels": cast(row["labels"])} for row in blobs(classes=2)], scripted(range(120))
    trained(tmp_path, config, model=Binary(1), data=data, num_train_epochs=1, extra={"data_collator": collate})
    assert config.rule.seen[0]["labels"].tolist() == [0, 1] * 60


@pytest.mark.parametrize("names", ["abc", [1, 2, 3]])
def test_a_collator_that_sorts_and_encodes_is_not_followed(tmp_path, names):
    def collate(rows):
        rows = sorted(rows, key=lambda row: row["x"][0])
        return default_data_collator([{**row, "labels": names.index(row["labels"])} for row in rows])

    rows = [{**row, "labels": names[row["labels"]]} for row in blobs()]
    settings = {"data": rows, "extra": {"data_collator": collate}}
    assert same_weights(trained(tmp_path, **settings), trained(tmp_path, cls=Trainer, **settings))
    trainer = build(tmp_path, PDDConfig(budget=0.5), **settings)
    with pytest.raises(ValueError, match="encode labels in the data set"):
        trainer.train()
    assert trainer.state.global_step == 0


def test_a_collator_may_add_label_noise(tmp_path):
    def collate(rows):
        batch = default_data_collator(rows)
        return batch | {"labels": batch["labels"].where(torch.rand(len(rows)) > 0.2, 0)}

    assert len(trained(tmp_path, extra={"data_collator": collate}).pdd_history) == 5


def test_a_sort_that_first_shows_late_is_followed(tmp_path):
    def run(arrange):
        config, model = scripted(np.arange(9)), TaskNet("token")
        model.body = torch.nn.Linear(4, 16)
        extra = {"data_collator": lambda rows: default_data_collator(arrange(rows))}
        settings = {"train_sampling_strategy": "sequential", "num_train_epochs": 1}
        trained(tmp_path, config, model=model, data=task_rows("token", 160), extra=extra, **settings)
        return config.rule.seen[0]["losses"]

    late = run(lambda rows: sorted(rows, key=lambda row: -row["x"][0, 4] * (row["x"][0, 4] >= 96)))
    assert late == pytest.approx(run(list), abs=1e-3)


def test_state_follows_the_true_labels_and_scores_stay_exact(tmp_path):
    """An untrained model takes half of 500 labels to be present."""

    class Wide(Net):
        def criterion(self, logits, labels):
            return functional.binary_cross_entropy_with_logits(logits, labels)

    labels = torch.zeros(120, 500).scatter_(1, torch.arange(240).view(120, 2), 1)
    data = [{**row, "labels": held} for row, held in zip(blobs(), labels, strict=True)]
    trainer = build(tmp_path, model=Wide(500), data=data, num_train_epochs=1, learning_rate=0, save_strategy="epoch")
    trainer.train()
    with np.load(tmp_path / "checkpoint-8" / "pdd_state.npz") as state:
        assert len(state["selector.tally.cells"]) == 240
    found = trainer.model(torch.tensor([row["x"] for row in data]))["logits"] > 0
    expected = 2 * (found * labels).sum(0) / (found.sum(0) + labels.sum(0)).clamp(min=1)
    assert trainer.pdd_history[0].scores == pytest.approx(expected.tolist())
