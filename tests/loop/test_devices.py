"""Devices and wrappers that a CPU lacks, through stand-ins."""

from unittest import mock

import numpy as np
import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.nn import functional
from toys import Net, blobs, build, scripted, trained

from hf_pdd import PDDTrainer, Selection
from hf_pdd.engine.probe import ModelInfo, Probe, moved
from hf_pdd.tasks import SingleLabel


class Replicas(torch.nn.Module):
    """DataParallel's scatter and gather, in series."""

    def __init__(self, module):
        super().__init__()
        self.module = module

    def forward(self, x, labels):
        outputs = [self.module(*part) for part in zip(x.chunk(4), labels.chunk(4), strict=True)]
        return {"loss": torch.stack([o["loss"] for o in outputs]), "logits": torch.cat([o["logits"] for o in outputs])}


def test_replicas_with_uneven_shares_train_and_are_weighted(tmp_path):
    class Parallel(PDDTrainer):
        def _wrap_model(self, model, training=True, dataloader=None):
            return Replicas(model)

    config = scripted(Selection(np.arange(13), np.zeros(13)))
    trainer = build(tmp_path, config, cls=Parallel, data=blobs(29), per_device_train_batch_size=4, logging_steps=2)
    trainer.args._n_gpu, trainer._train_batch_size = 4, 16
    trainer.train()
    first, *later = (entry["grad_norm"] for entry in trainer.state.log_history[:-1])
    assert max(later) < 1e-5 < first


def test_weights_follow_a_gradient_to_another_device():
    """As under `device_map`: the head is on the second device, and its logits are sent back to the first."""
    first, second = torch.device("meta", 0), torch.device("meta", 1)

    class Split(torch.nn.Module):
        def forward(self, x, labels):
            logits = (x.to(second) @ self.weight).to(first)
            return {"loss": functional.cross_entropy(logits, labels), "logits": logits}

    with FakeTensorMode():
        model = Split()
        model.weight = torch.ones(4, 3, device=second, requires_grad=True)
        batch = {"x": torch.ones(8, 4, device=first), "labels": torch.zeros(8, dtype=torch.long, device=first)}
        info = ModelInfo(model, ["labels"], None, SingleLabel(3))
        probe = Probe(info, batch, 8, batch["labels"], batch["labels"], torch.ones(8), fading=True)
        with probe.attached(model):
            model(**batch)["loss"].backward()
        assert (probe.gradient.device, probe.difficulty().device) == (second, first)


@pytest.mark.parametrize(("device", "non_blocking"), [("cuda", True), ("mps", False), ("cpu", False)])
def test_copies_are_non_blocking_on_cuda_only(device, non_blocking):
    moved(tensor := mock.Mock(), torch.device(device))
    assert tensor.to.call_args.kwargs == {"non_blocking": non_blocking}


def test_memory_that_the_next_step_overwrites_is_not_kept(tmp_path):
    """CUDA graphs return each step's loss in the same memory."""

    class Reusing(PDDTrainer):
        memory = torch.zeros(())

        def training_step(self, *args):
            return self.memory.copy_(super().training_step(*args))

        def floating_point_ops(self, inputs):
            self.memory.fill_(torch.nan)
            return 0

    ours, usual = (trained(tmp_path, cls=cls, logging_steps=1) for cls in (Reusing, PDDTrainer))
    assert ours.pdd_history == usual.pdd_history
    assert ours.state.log_history[:-1] == usual.state.log_history[:-1]


@pytest.mark.parametrize("fused", [False, True])
def test_overflowed_steps_are_noticed_and_idle_ones_skip_the_scaler(tmp_path, fused):
    model, config, steps = Net(), scripted(range(32)), iter(range(99))
    model.head.bias.register_hook(lambda gradient: gradient * (torch.inf if next(steps) in (2, 8) else 1))
    trainer = build(tmp_path, config, model=model, num_train_epochs=2, optim="adamw_torch" + "_fused" * fused)
    trainer.accelerator.scaler = torch.amp.GradScaler("cpu")
    trainer.train()
    assert [
        np.isnan(seen["losses"][rows]).sum()
        for seen, rows in zip(config.rule.seen, [slice(120), slice(32)], strict=True)
    ] == [16, 16]
    assert trainer.lr_scheduler.last_epoch == (16 if fused else 14)
