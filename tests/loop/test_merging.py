"""Merged steps, and what each optimizer gets."""

import pytest
import torch
from toys import Net, blobs, build, trained
from transformers import TrainerCallback
from transformers.optimization import Adafactor

from hf_pdd import PDDConfig
from hf_pdd.engine.merge import can_merge, merged_step

DATA = blobs(1000, spread=0.4)
OPTIMIZERS = {
    "AdamW": lambda parameters: torch.optim.AdamW(parameters, 1e-3, weight_decay=0.1),
    "Adam with L2": lambda parameters: torch.optim.Adam(parameters, 1e-3, weight_decay=0.1),
    "SGD": lambda parameters: torch.optim.SGD(parameters, 1e-3, weight_decay=0.1),
    "momentum": lambda parameters: torch.optim.SGD(parameters, 1e-4, momentum=0.9, weight_decay=0.1),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_merged_steps_travel_as_far_as_the_steps_they_replace(name):
    """On noisy gradients, after a stretch of ordinary steps."""

    def distance(count):
        weights = torch.nn.Parameter(torch.ones(4000))
        optimizer = OPTIMIZERS[name]([weights])
        gradients = 0.1 + torch.randn(900, 4000, generator=torch.Generator().manual_seed(0))
        steps, covered = [*gradients[:100].split(1), *gradients[100:].split(count)], 0
        for updates, step in enumerate(steps, 1):
            weights.grad, covered = step.sum(0) / len(step) ** 0.5, covered + len(step)
            with merged_step(optimizer, len(step), updates, covered):
                optimizer.step()
        return 1 - weights.mean().item()

    assert distance(4) == pytest.approx(distance(1), rel=0.05)


@pytest.mark.parametrize("name", ["AdamW", "momentum"])
def test_the_optimizer_changes_for_the_length_of_its_step_only(tmp_path, name):
    model, inside, outside = Net(), [], []
    optimizer = OPTIMIZERS[name](model.parameters())
    optimizer.param_groups[0]["lr"] = 0.02

    def settings():
        return tuple(optimizer.param_groups[0].get(key) for key in ("lr", "weight_decay", "betas", "momentum"))

    class Note(TrainerCallback):
        def on_optimizer_step(self, *args, **kwargs):
            outside.append(settings())

    own = settings()
    optimizer.register_step_pre_hook(lambda *_: inside.append(settings()))
    extra = {"optimizers": (optimizer, None), "callbacks": [Note()]}
    trained(tmp_path, model=model, data=blobs(1000), extra=extra, lr_scheduler_type="constant", num_train_epochs=12)
    assert set(outside) == {own}
    assert inside[0] == own
    assert inside[-1][0] > 1.2 * own[0]
    assert len(inside) < 0.7 * len(outside)


@pytest.mark.parametrize(
    "make", [lambda p: Adafactor(p, 0.05, relative_step=False), lambda p: torch.optim.RMSprop(p, 0.02)]
)
def test_another_optimizer_is_left_alone_and_the_first_line_says_so(tmp_path, capsys, make):
    optimizer, rates = make((model := Net()).parameters()), set()
    optimizer.register_step_pre_hook(lambda *_: rates.add(optimizer.param_groups[0]["lr"]))
    trainer = trained(
        tmp_path, model=model, data=DATA, extra={"optimizers": (optimizer, None)}, lr_scheduler_type="constant"
    )
    assert len(rates) == 1
    assert trainer.pdd_history.datapoints < 4000
    assert f"{type(optimizer).__name__} is left as it is" in capsys.readouterr().out.splitlines()[0]


@pytest.mark.parametrize(
    ("name", "merged"),
    [
        ("AdamW8bit", True),
        ("PagedAdamW", True),
        ("Lion", False),
        ("Muon", False),
        ("AdamWScheduleFree", False),
        ("DeepSpeedZeroOptimizer", False),
    ],
)
def test_optimizers_of_other_libraries(name, merged):
    stand_in = type(name, (torch.optim.Optimizer,), {})(Net().parameters(), {"lr": 0.1, "betas": (0.9, 0.99)})
    assert can_merge(stand_in) == merged


def test_a_merged_gradient_is_the_windows_sum_over_the_root_of_its_steps(tmp_path):
    """With the weights held still, the real steps' gradients add up to the full run's, a penalty's included."""

    class Penalised(Net):
        def forward(self, x, labels):
            outputs = super().forward(x, labels)
            return outputs | {"loss": outputs["loss"] + (self.spare**2).sum()}

    model = Penalised()
    model.spare, seen = torch.nn.Parameter(torch.ones(())), []
    optimizer = torch.optim.SGD(
        [{"params": [model.spare], "lr": 1e-9}, {"params": [*model.body.parameters(), *model.head.parameters()]}], 0.3
    )
    optimizer.register_step_pre_hook(lambda *_: seen.append(model.spare.grad.item() * optimizer.param_groups[0]["lr"]))
    settings = {"lr_scheduler_type": "constant", "max_grad_norm": 0, "extra": {"optimizers": (optimizer, None)}}
    trainer = build(tmp_path, PDDConfig(residue=0.2), model=model, data=blobs(1024, spread=0.4), **settings)
    trainer.train()
    assert len(seen) < 0.7 * 320
    assert sum(seen) == pytest.approx(320 * 2e-9, rel=0.01)
