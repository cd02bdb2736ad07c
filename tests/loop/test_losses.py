"""Losses with more than one term, and outputs that are not logits."""

import io

import numpy as np
import pytest
import torch
from torch.nn import functional
from toys import Net, blobs, build, same_weights, scripted, trained
from transformers import Trainer

from hf_pdd import PDDConfig, PDDTrainer, Selection
from hf_pdd.cli import main

DATA = blobs(600, spread=0.3)


class Second(Net):
    """An easy main head, and a second that can only guess."""

    def __init__(self, returned):
        super().__init__()
        self.second, self.returned = torch.nn.Linear(16, 2), returned

    def forward(self, x, labels):
        features = self.body(x[:, :4])
        logits, second = self.head(features), self.second(features)
        loss = self.criterion(logits, labels) + self.criterion(second, x[:, 4].long() // 3 % 2)
        outputs = {"loss": loss, "logits": logits, "second": second, "features": features}
        return {name: outputs[name] for name in ("loss", "logits", *self.returned)}


class Replay(Trainer):
    def compute_loss(self, model, inputs, **kwargs):
        other = {"x": torch.eye(5)[torch.arange(len(inputs["x"])) % 3], "labels": torch.arange(len(inputs["x"])) % 3}
        return model(**other)["loss"] + model(**inputs)["loss"]


class OwnBackward(Trainer):
    def training_step(self, model, inputs, num_items_in_batch=None):
        (loss := model(**inputs)["loss"]).backward()
        return loss.detach()


class Heavy(Net):
    def criterion(self, logits, labels):
        return functional.cross_entropy(logits, labels, torch.tensor([1.0, 1.0, 17.0]))


def both(theirs):
    return type("Both", (PDDTrainer, theirs), {})


@pytest.mark.parametrize(
    ("theirs", "model", "reason"),
    [
        (Trainer, lambda: Second([]), "a term of the loss"),
        (Trainer, lambda: Second(["features"]), "a term of the loss"),
        (Replay, Net, "a term of the loss"),
        (OwnBackward, Net, "accelerator.backward"),
        (Trainer, Heavy, "outweighs a whole batch"),
    ],
    ids=["head not returned", "features returned", "replay", "own backward", "heavy class"],
)
def test_an_unseen_term_means_trainers_run_and_the_first_line_says_why(tmp_path, capsys, theirs, model, reason):
    ours = trained(tmp_path, cls=both(theirs), model=model(), data=DATA)
    first, *others = capsys.readouterr().out.splitlines()
    assert "drops no row" in first
    assert reason in first
    assert reason not in "".join(others)
    assert same_weights(ours, trained(tmp_path, cls=theirs, model=model(), data=DATA))


def test_a_term_that_appears_later_stops_the_dropping(tmp_path, capsys):
    class Late(PDDTrainer):
        def compute_loss(self, model, inputs, **kwargs):
            return model(**inputs)["loss"] + (
                model.body(inputs["x"][:, :4]).mean() / 99 if self.state.epoch >= 3 else 0
            )

    history = trained(tmp_path, cls=Late, data=DATA, num_train_epochs=6).pdd_history
    assert history[2].datapoints < history[4].datapoints == history[5].datapoints == 600
    assert capsys.readouterr().out.count("from here on") == 1


def test_a_hard_second_head_keeps_the_rows_that_an_easy_first_would_drop(tmp_path):
    alone, together = (trained(tmp_path, model=model, data=DATA).pdd_history for model in (Net(), Second(["second"])))
    assert min(together[-1].scores) > 0.95
    assert together[-1].datapoints > 2 * alone[-1].datapoints


ZEROS = Selection(np.arange(120), np.zeros(120))


@pytest.mark.parametrize("fading", [False, True])
def test_weights_reach_a_second_head(tmp_path, fading):
    model = Second(["second"])
    with torch.no_grad():
        model.head.bias[0] = 1e4  # so that two rows in three are missed outright
    trainer = trained(tmp_path, scripted(ZEROS, fading=fading), model=model, num_train_epochs=2, logging_steps=8)
    assert [entry["grad_norm"] == 0 for entry in trainer.state.log_history[:2]] == [False, True]


def test_a_pass_on_other_rows_is_not_weighted(tmp_path):
    class ReplayOnly(Replay):
        def compute_loss(self, model, inputs, **kwargs):
            own = model(**inputs)["loss"] if self.state.epoch >= 1 else 0
            return super().compute_loss(model, inputs) - own

    ours = trained(
        tmp_path, scripted(ZEROS), cls=both(Replay), num_train_epochs=2, optim="sgd", per_device_train_batch_size=120
    )
    plain = trained(tmp_path, cls=ReplayOnly, num_train_epochs=2, optim="sgd", per_device_train_batch_size=120)
    assert torch.allclose(ours.model.head.weight, plain.model.head.weight, atol=1e-6)


class Embedder(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layer, self.centres = torch.nn.Linear(4, 16), torch.nn.Parameter(torch.randn(3, 16))

    def forward(self, x, labels=None):
        return self.layer(x[:, :4])

    def margin_loss(self, embeddings, labels, num_items_in_batch=None):
        cosines = functional.normalize(embeddings) @ functional.normalize(self.centres).T
        return functional.cross_entropy(16 * (cosines - 0.2 * functional.one_hot(labels, 3)), labels)

    def triplet_loss(self, embeddings, labels, num_items_in_batch=None):
        distances, same = torch.cdist(*[functional.layer_norm(embeddings, [16])] * 2), labels[:, None] == labels
        return (distances[same].mean() - distances[~same].mean() + 9).relu() / 2


@pytest.mark.parametrize("loss", ["margin_loss", "triplet_loss"])
def test_embeddings_are_never_called_classes(tmp_path, capsys, loss):
    def make(config=None, **kwargs):
        model = Embedder()
        return build(tmp_path, config, model=model, extra={"compute_loss_func": getattr(model, loss)}, **kwargs)

    (ours := make(save_strategy="epoch")).train()
    assert "not class scores" in capsys.readouterr().out.splitlines()[0]
    assert (ours.pdd_history.class_names, ours.pdd_hardest_classes(), ours.pdd_history.datapoints) == ([], [], 600)
    (resumed := make()).train(str(tmp_path / "checkpoint-16"))
    (plain := make(cls=Trainer)).train()
    assert same_weights(ours, plain)
    assert same_weights(resumed, plain)

    ours.create_model_card()
    main(["report", str(tmp_path)])
    assert "class" not in (tmp_path / "README.md").read_text()
    with pytest.raises(ValueError, match="needs classes"):
        make(PDDConfig.paper()).train()


def test_the_model_can_be_pickled_in_a_step(tmp_path):
    file = io.BytesIO()

    class Saving(PDDTrainer):
        def training_step(self, model, *args):
            loss = super().training_step(model, *args)
            file.seek(0)
            torch.save(model, file)
            return loss

    trained(tmp_path, cls=Saving, num_train_epochs=1)
    file.seek(0)
    assert torch.load(file, weights_only=False)(torch.zeros(2, 5))["logits"].shape == (2, 3)


def pairwise(logits, labels):
    return functional.softplus(logits[labels != 0, 0][None] - logits[labels == 0, 0][:, None]).sum() / 64


def listwise(logits, labels):
    return -(functional.one_hot(labels, 3) * logits.log_softmax(0)).mean()


def soft_f1(logits, labels):
    scores, held = logits.softmax(1), functional.one_hot(labels, 3)
    return 1 - (2 * (scores * held).sum(0) / (scores + held).sum(0)).mean()


def root_of_the_mean(logits, labels):
    return functional.cross_entropy(logits, labels).sqrt()


def shifted(logits, labels):
    return functional.cross_entropy(logits - logits.max(), labels)


def hinge(logits, labels):
    return functional.multi_margin_loss(logits, labels)


@pytest.mark.parametrize("bf16", [False, True])
@pytest.mark.parametrize("loss", [pairwise, listwise, soft_f1, root_of_the_mean, shifted, hinge])
def test_a_loss_that_compares_rows_without_a_matrix_product_is_trained_as_by_trainer(tmp_path, capsys, loss, bf16):
    def run(cls):
        model = Net()
        model.criterion = loss
        return trained(tmp_path, cls=cls, model=model, data=DATA, num_train_epochs=2, bf16=bf16)

    ours, compares = run(PDDTrainer), loss in (pairwise, listwise, soft_f1)
    assert ("against one another" in capsys.readouterr().out) == compares
    if compares:
        assert same_weights(ours, run(Trainer))
