"""Row weights against a gradient weighted by hand, for every way to compute a loss."""

import copy

import numpy as np
import pytest
import torch
from torch.nn import functional
from toys import Net, TaskNet, blobs, build, same_weights, scripted, task_rows, trained
from transformers import Trainer, TrainerCallback

from hf_pdd import PDDConfig, PDDTrainer, Selection

WEIGHTS = torch.linspace(0, 3, 12)
CLASS_WEIGHTS = torch.tensor([0.2, 1.0, 3.0])


def plain(logits, labels):
    return functional.cross_entropy(logits, labels, reduction="none") / len(labels)


def smoothed(logits, labels):
    return functional.cross_entropy(logits, labels, reduction="none", label_smoothing=0.2) / len(labels)


def class_weighted(logits, labels):
    return functional.cross_entropy(logits, labels, CLASS_WEIGHTS, reduction="none") / CLASS_WEIGHTS[labels].sum()


class WeightedNet(Net):
    def criterion(self, logits, labels):
        return functional.cross_entropy(logits, labels, CLASS_WEIGHTS)


class OwnLoss(Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        labels = inputs.pop("labels")
        return class_weighted(model(**inputs)["logits"], labels).sum()


class OwnStep(Trainer):
    def training_step(self, model, inputs, num_items_in_batch=None):
        loss = model(**inputs)["loss"]
        self.accelerator.backward(loss)
        return loss.detach()


class TwoPasses(Trainer):
    def compute_loss(self, model, inputs, **kwargs):
        return (super().compute_loss(model, inputs, **kwargs) + model(**inputs)["loss"]) / 2


def styles(theirs):
    """Their class with its base swapped, and mixed in on either side."""
    swapped = type("Swapped", (PDDTrainer,), {k: v for k, v in vars(theirs).items() if not k.startswith("__")})
    mixed = [type("Both", (PDDTrainer, theirs), {}), type("Reversed", (theirs, PDDTrainer), {})]
    return mixed if theirs is TwoPasses else [swapped, *mixed]


def with_config(model):
    model.config = type("Config", (), {})()
    return model


CASES = {
    "own loss": (plain, dict),
    "tuple": (plain, lambda: {"model": Net(returns=tuple)}),
    "class weights inside": (class_weighted, lambda: {"model": WeightedNet()}),
    "smoothing": (smoothed, lambda: {"model": with_config(Net()), "label_smoothing_factor": 0.2}),
    "loss function": (
        class_weighted,
        lambda: {"extra": {"compute_loss_func": lambda out, y, **_: class_weighted(out["logits"], y).sum()}},
    ),
    **{
        f"{theirs.__name__} {cls.__name__}": (loss, lambda cls=cls: {"cls": cls})
        for theirs, loss in [(OwnLoss, class_weighted), (OwnStep, plain), (TwoPasses, plain)]
        for cls in styles(theirs)
    },
}


def assert_weighted(tmp_path, row_losses, bf16=False, tolerance=None, fading=False, **settings):
    """Train one step unweighted and one weighted, and compare the second gradient with one made by hand."""
    data, found = blobs(12), {}

    class Catch(TrainerCallback):
        def on_pre_optimizer_step(self, *args, **kwargs):
            found["gradient"] = torch.cat([p.grad.flatten().cpu() for p in trainer.model.parameters()])
            found["state"] = copy.deepcopy(trainer.model.state_dict())

    weights = 1 + 9 * WEIGHTS if fading else WEIGHTS
    config = scripted(Selection(np.arange(12), weights.numpy()), fading=fading)
    trainer = build(tmp_path, config, data=data, num_train_epochs=2, max_grad_norm=0, bf16=bf16, **settings)
    trainer.add_callback(Catch())
    trainer.train()
    assert [record.datapoints for record in trainer.pdd_history] == [12, 12]

    model = Net()
    model.load_state_dict(found["state"])
    logits = model(torch.tensor([row["x"] for row in data]))["logits"]
    if fading:
        right = logits.detach().softmax(1)[torch.arange(12), torch.arange(12) % 3]
        weights = 1 / (right / weights + 1 - right)
    (weights * row_losses(logits, torch.arange(12) % 3)).sum().backward()
    expected = torch.cat([p.grad.flatten() for p in model.parameters()])
    assert (found["gradient"] - expected).norm() / expected.norm() < (tolerance or (3e-2 if bf16 else 1e-5))


@pytest.mark.parametrize("bf16", [False, True])
@pytest.mark.parametrize("fading", [False, True])
@pytest.mark.parametrize("case", CASES)
def test_weights_reach_the_gradient(tmp_path, case, fading, bf16):
    row_losses, settings = CASES[case]
    assert_weighted(tmp_path, row_losses, bf16, fading=fading, **settings())


@pytest.mark.parametrize("task", ["multi_label", "token", "segmentation"])
def test_fading_weights_follow_a_rows_doubt_in_the_step_itself(tmp_path, task):
    def second_gradient(weights, fading):
        config = scripted(Selection(np.arange(8), weights), fading=fading)
        settings = {"num_train_epochs": 2, "logging_steps": 1}
        trainer = trained(tmp_path, config, model=TaskNet(task), data=task_rows(task, 8), **settings)
        return trainer.state.log_history[1]["grad_norm"], config.rule.seen[1]["doubts"]

    faded, doubts = second_gradient(np.full(8, 20), True)
    doubts *= task != "token"  # whose weights stay as they are
    assert faded == pytest.approx(second_gradient(20 / (1 + 19 * doubts), False)[0], rel=2e-3)


def test_weights_under_accumulation(tmp_path):
    assert_weighted(tmp_path, plain, per_device_train_batch_size=4, gradient_accumulation_steps=3)


@pytest.fixture
def compiled(monkeypatch):
    """Settings that compile the model. TrainingArguments leaves them in the environment."""
    for name in ("BACKEND", "MODE"):
        monkeypatch.setenv(f"ACCELERATE_DYNAMO_{name}", "")
        monkeypatch.delenv(f"ACCELERATE_DYNAMO_{name}")
    torch.compiler.reset()
    # aot_eager fuses the graph as inductor does, without the wait for a C++ compiler.
    return {"torch_compile_backend": "aot_eager"}


@pytest.mark.parametrize("bf16", [False, True])
@pytest.mark.parametrize("case", ["own loss", "tuple", "OwnLoss Swapped"])
@pytest.mark.parametrize("fading", [False, True])
def test_weights_under_compile(tmp_path, compiled, case, fading, bf16):
    row_losses, settings = CASES[case]
    assert_weighted(tmp_path, row_losses, bf16, fading=fading, **settings(), **compiled)


def test_an_unusual_compiled_loss_is_trained_as_trainer_would_unless_more_was_asked(tmp_path, compiled, capsys):
    ours = trained(tmp_path, model=WeightedNet(), **compiled)
    assert "drops no row: row weights cannot reach" in capsys.readouterr().out
    assert same_weights(ours, trained(tmp_path, cls=Trainer, model=WeightedNet(), **compiled))
    trainer = build(tmp_path, PDDConfig(budget=0.5), model=WeightedNet(), **compiled)
    with pytest.raises(ValueError, match="compute the loss outside the model"):
        trainer.train()
    assert trainer.state.global_step == 0


def test_logits_that_the_loss_ignores_are_refused_only_where_weights_are_needed(tmp_path):
    class Aside(Trainer):
        def compute_loss(self, model, inputs, **kwargs):
            model(x=inputs["x"])
            return model.criterion(model.head(model.body(inputs["x"][:, :4])), inputs["labels"])

    cls = styles(Aside)[0]
    assert same_weights(trained(tmp_path, cls=cls), trained(tmp_path, cls=Aside))
    trainer = build(tmp_path, PDDConfig(budget=0.5), cls=cls)
    with pytest.raises(ValueError, match=r"cannot reach the gradient.*PDDConfig.paper"):
        trainer.train()
    assert trainer.state.global_step == 0
    assert len(trained(tmp_path, PDDConfig.paper(), cls=cls).pdd_history) == 5


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("case", ["own loss", "tuple", "OwnStep Both"])
@pytest.mark.parametrize("bf16", [False, True])
def test_weights_on_cuda(tmp_path, case, bf16):
    row_losses, settings = CASES[case]
    assert_weighted(tmp_path, row_losses, bf16, tolerance=3e-2, fading=True, use_cpu=False, **settings())


def test_a_label_of_minus_one_under_a_compiled_loss(tmp_path, compiled):
    class Ignoring(Net):
        def criterion(self, logits, labels):
            return functional.cross_entropy(logits, labels, ignore_index=-1)

    data = blobs(32)
    data[0]["labels"] = -1
    assert trained(tmp_path, model=Ignoring(), data=data, **compiled).pdd_history.class_sizes == [10, 11, 10]


def test_a_compiled_model_is_screened_without_compiling_anew(tmp_path, compiled):
    torch._dynamo.utils.counters.clear()
    history = trained(
        tmp_path, PDDConfig(screen=True), data=blobs(800, spread=0.4), num_train_epochs=2, **compiled
    ).pdd_history
    assert history.datapoints < history.screened
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == 1
