"""Screening: when it happens, what it measures, and that it leaves no trace."""

import random
from collections import Counter, defaultdict

import datasets
import numpy as np
import pytest
import torch
import transformers
from torch.nn import functional
from toys import Net, Noisy, blobs, build, same_weights, trained
from transformers import Trainer

from benchmarks.networks import SmallCNN
from hf_pdd import Engine, History, PDDConfig, PDDTrainer
from hf_pdd.cli import main
from hf_pdd.engine import planner
from hf_pdd.selection.adaptive import AdaptiveRule
from hf_pdd.vision import BatchTransform, ImageBatchMixin, TensorImages

SCREEN = PDDConfig(screen=True)
DATA = blobs(3000, spread=0.5)


def large(**kwargs):
    """A model with enough parameters for screening to be worth a thought."""
    model = Net(**kwargs)
    model.unused = torch.nn.Linear(1000, 1000).requires_grad_(False)
    return model


def passes(model):
    """The inputs of each pass through `model`: in training mode, and not."""
    seen = {True: [], False: []}
    model.register_forward_pre_hook(lambda m, _, kwargs: seen[m.training].append(kwargs["x"]), with_kwargs=True)
    return seen


def test_one_epoch_saves_and_every_forward_pass_is_reported(tmp_path, capsys):
    model = large()
    seen, trainer = (
        passes(model),
        build(tmp_path, model=model, data=DATA, num_train_epochs=1, logging_strategy="epoch"),
    )
    metrics = trainer.train().metrics
    trained_on, screened = (sum(map(len, seen[mode])) for mode in (True, False))
    assert (metrics["pdd_datapoints"], metrics["pdd_screened"]) == (trained_on, screened)
    assert trained_on + screened / 3 < 0.8 * 3000
    assert trainer.state.log_history[0]["pdd/screened"] == History.load(tmp_path)[0].screened == screened

    trainer.create_model_card()
    main(["report", str(tmp_path), "--no_figures"])
    for text in (*capsys.readouterr().out.split(str(tmp_path))[:2], (tmp_path / "README.md").read_text()):
        assert f"{screened:,} screened rows" in text
        assert f"{(trained_on + screened / 3) / 3000:.1%}" in text


@pytest.mark.parametrize(
    ("config", "model", "spread"),
    [
        (PDDConfig(screen=False), large, 0.5),
        (PDDConfig(), Net, 0.5),
        (PDDConfig(), large, 5),
        (PDDConfig.paper(), large, 0.5),
    ],
    ids=["turned off", "tiny model", "nothing learned", "paper"],
)
def test_no_screening(tmp_path, config, model, spread):
    history = trained(tmp_path, config, model=model(), data=blobs(1600, spread=spread), num_train_epochs=1).pdd_history
    assert (history.datapoints, history.screened) == (1600, 0)


@pytest.mark.parametrize("screen", [None, True])
def test_a_model_with_batch_norm_is_screened_only_on_request(tmp_path, capsys, screen):
    config = PDDConfig(screen=screen)
    history = trained(tmp_path, config, model=large(norm=True), data=DATA, num_train_epochs=1).pdd_history
    assert (history.screened > 0) == (history.datapoints < 3000) == bool(screen)
    assert ("with BatchNorm" in capsys.readouterr().out) != bool(screen)


class Counting(Noisy):
    def __init__(self, rows):
        super().__init__(rows)
        self.counts = torch.zeros(len(rows)).share_memory_()

    def __getitem__(self, row):
        self.counts[row] += 1
        return super().__getitem__(row)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_row_is_fetched_once_and_trained_on_as_it_was_screened(tmp_path, workers):
    data, seen = Counting(DATA), passes(model := Net())
    trained(tmp_path, SCREEN, model=model, data=data, num_train_epochs=1, dataloader_num_workers=workers)
    screened = {int(row[4]): row for row in torch.cat(seen[False])}
    both = [torch.equal(row, screened[int(row[4])]) for row in torch.cat(seen[True]) if int(row[4]) in screened]
    assert 100 < len(both) < len(screened)
    assert all(both)
    assert set(data.counts.tolist()) == {1}


class Meter:
    total = 0

    def update(self, count):
        self.total += count

    def reset(self):
        self.total = 0


class Bookkeeping(Trainer):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.calls, self.sum, self.meter, self.records = 0, torch.zeros(()), Meter(), {"train": defaultdict(list)}
        self.by_row, self.nested = np.zeros(2000), [[], []]
        self.model.register_buffer("count", torch.zeros(()))

    def compute_loss(self, model, inputs, **kwargs):
        loss = super().compute_loss(model, inputs, **kwargs) * (
            1 + random.random() + np.random.rand() + torch.rand(())
        )
        self.calls += 1
        self.by_row[inputs["x"][:, 4].long()] += 1
        self.nested[1].append(self.calls)
        self.sum += loss.detach()
        self.meter.update(len(inputs["x"]))
        self.records["train"]["loss"].append(loss.item())
        self.log({"own": loss.item()})
        model.count += 1
        return loss


@pytest.mark.parametrize("bf16", [False, True])
def test_screening_leaves_no_trace(tmp_path, bf16):
    """No class can pass a threshold of 1, so every row is screened and then trained on."""

    def run(**kwargs):
        model = Net(dropout=0.3, norm=True)
        return trained(tmp_path, model=model, data=blobs(800), num_train_epochs=1, bf16=bf16, **kwargs)

    plain = run(cls=Bookkeeping)
    ours = run(cls=type("Both", (PDDTrainer, Bookkeeping), {}), config=PDDConfig(screen=True, threshold=1))
    assert ours.pdd_history.screened == 800 - 16
    assert same_weights(ours, plain)
    for trainer in (ours, plain):
        own = [entry["own"] for entry in trainer.state.log_history if "own" in entry]
        trainer.kept = trainer.calls, trainer.sum.item(), trainer.meter.total, trainer.records, own
        trainer.kept += trainer.by_row.tolist(), trainer.nested
    assert ours.kept == plain.kept
    assert ours.model.training


def test_the_screen_keeps_no_activations_of_the_body(tmp_path):
    model, graphs = Net(), []
    model.body.register_forward_hook(lambda m, _, out: graphs.append(len(out) * out.requires_grad * (not m.training)))
    assert trained(tmp_path, SCREEN, model=model, num_train_epochs=2).pdd_history.screened > 200
    assert sum(graphs) == 2  # the rows that show where the head is


class TwoHeads(Net):
    def __init__(self):
        super().__init__()
        self.second = torch.nn.Linear(16, 2)

    def forward(self, x, labels):
        features = self.body(x[:, :4])
        return self.outputs(self.head(features), self.second(features), x, labels)

    def outputs(self, logits, second, x, labels):
        losses = functional.cross_entropy(logits, labels, reduction="none") * torch.tensor([1.0, 2.0, 9.0])[labels]
        loss = losses.mean() + functional.cross_entropy(second, (x[:, 3] > 0).long())
        return {"loss": loss, "logits": logits, "second": second}


def by_items(outputs, labels, num_items_in_batch):
    return outputs["loss"] * len(labels) / num_items_in_batch


@pytest.mark.parametrize("accumulation", [1, 3])
@pytest.mark.parametrize("style", ["mean", "by items"])
def test_difficulty_is_each_rows_gradient_at_all_outputs(tmp_path, monkeypatch, style, accumulation):
    class Labelled(TwoHeads):
        def forward(self, x, labels=None):
            return super().forward(x, x[:, 4].long() % 3)

    seen, update = [], AdaptiveRule.update
    monkeypatch.setattr(AdaptiveRule, "update", lambda *args: seen.append(args[3:5]) or update(*args))
    extra = {"compute_loss_func": by_items} if style == "by items" else {}
    settings = {"learning_rate": 0, "num_train_epochs": 1, "gradient_accumulation_steps": accumulation}
    trained(tmp_path, SCREEN, model=(model := Labelled()), data=blobs(192), extra=extra, **settings)

    x = torch.tensor([row["x"] for row in blobs(192)])
    outputs = model(x)
    gradients = torch.autograd.grad(outputs["loss"] * 192, [outputs["logits"], outputs["second"]])
    expected = torch.cat(gradients, 1).norm(dim=1).numpy()
    assert len(seen) == 3  # the first step, the screen, and the steps after it
    for rows, difficulty in seen:
        assert difficulty == pytest.approx(expected[rows], rel=1e-4)


class OnlyInTraining(PDDTrainer):
    def compute_loss(self, model, inputs, **kwargs):
        outputs = model(**inputs)
        return outputs["loss"] + (
            functional.mse_loss(outputs["logits"], inputs["x"][:, :3]) / 99 if model.training else 0
        )


def test_a_loss_that_differs_in_evaluation_mode_is_not_screened(tmp_path, capsys):
    history = trained(tmp_path, cls=OnlyInTraining, model=large(), data=DATA, num_train_epochs=1).pdd_history
    assert history.datapoints == 3000
    assert capsys.readouterr().out.count("screening is off") == 1
    with pytest.raises(ValueError, match="not the one that is trained on"):
        trained(tmp_path, SCREEN, cls=OnlyInTraining)


@pytest.mark.parametrize("budget", [0.3, 0.5, 0.7])
def test_a_budget_covers_screened_rows(tmp_path, budget):
    history = trained(tmp_path, PDDConfig(budget=budget, screen=True), data=DATA, num_train_epochs=1).pdd_history
    assert history.datapoints + history.screened / 3 <= budget * 3000
    assert history.screened or budget < 2 / 3


def test_held_rows_are_bounded_in_bytes(tmp_path, monkeypatch):
    monkeypatch.setattr(planner, "MOST_HELD_BYTES", 100 * (5 * 4 + 8))
    order = []
    (model := Net()).register_forward_pre_hook(
        lambda m, _, k: order.append((m.training, len(k["x"]))), with_kwargs=True
    )
    trained(tmp_path, SCREEN, model=model, data=DATA, num_train_epochs=1)
    held = Counter()
    for index, (training, rows) in enumerate(order):
        held[sum(training for training, _ in order[:index])] += 0 if training else rows
    assert max(held.values()) == 96


def test_a_collator_that_edits_its_rows_does_so_once(tmp_path):
    def collate(rows):
        for row in rows:
            row["x"].append(0.0)
        return transformers.default_data_collator(rows)

    seen, data = passes(model := Net()), datasets.Dataset.from_list(blobs(400))
    trained(tmp_path, SCREEN, model=model, data=data, num_train_epochs=2, extra={"data_collator": collate})
    assert {batch.shape[1] for mode in seen for batch in seen[mode]} == {6}


def test_a_cache_and_an_adapter_that_follow_the_mode_are_put_back():
    class Stateful(Net):
        size, merged = 0, False

        def train(self, mode=True):
            self.head.bias.data += (not mode) - self.merged
            self.merged = not mode
            return super().train(mode)

        def forward(self, x, labels):
            if len(x) > self.size:
                self.size = len(x)
                self.register_buffer("cache", torch.zeros(len(x), 1))
            return super().forward(x + self.cache[: self.size][: len(x)], labels)

    model, loader = Stateful(), torch.utils.data.DataLoader(blobs(), 16, collate_fn=transformers.default_data_collator)
    bias, engine = model.head.bias.tolist(), Engine(model, loader, lambda m, batch: m(**batch)["loss"], 1, SCREEN)
    for step in engine.steps():
        engine.backward(*step)
        engine.step(torch.optim.SGD(model.parameters(), 0))
        assert (model.size, len(model.cache), model.merged) == (16, 16, False)
    assert engine.history.screened == 104
    assert model.head.bias.tolist() == pytest.approx(bias, abs=1e-6)


def test_a_training_step_of_ones_own_is_screened_past_only_on_request(tmp_path, capsys):
    class Own(PDDTrainer):
        def training_step(self, *args):
            return super().training_step(*args)

    settings = {"cls": Own, "data": DATA, "num_train_epochs": 1}
    assert trained(tmp_path, model=large(), **settings).pdd_history.screened == 0
    assert "skip your training_step" in capsys.readouterr().out.splitlines()[0]
    assert trained(tmp_path, SCREEN, **settings).pdd_history.screened > 0


def test_rows_that_the_collator_mixes_are_not_screened(tmp_path):
    def mix(rows):
        batch = transformers.default_data_collator(rows)
        return batch | {"labels": functional.one_hot(batch["labels"], 3) * 0.9 + 0.1 / 3}

    with pytest.raises(ValueError, match="collator mixes rows"):
        trained(tmp_path, SCREEN, extra={"data_collator": mix})


def test_images_served_by_the_batch_are_screened(tmp_path):
    labels = torch.arange(401) % 2
    data = TensorImages((200 * labels.view(-1, 1, 1, 1) + torch.randint(50, (401, 3, 32, 32))).byte(), labels)
    cls, extra = type("Images", (ImageBatchMixin, PDDTrainer), {}), {"batch_transform": BatchTransform(shift=1)}
    settings = {"extra": extra, "num_train_epochs": 3, "learning_rate": 1e-3}
    history = trained(tmp_path, SCREEN, cls=cls, model=SmallCNN(2), data=data, **settings).pdd_history
    assert (history[-1].screened, history[-1].scores) == (401, [1, 1])
    assert history[-1].datapoints < 200
