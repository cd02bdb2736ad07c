"""Problems on which dropping easy rows is known to cost accuracy. Each must stay within a point of Trainer."""

import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from toys import build
from transformers import Trainer, TrainerCallback, set_seed

from hf_pdd import PDDTrainer

CENTRES = torch.randn(40, 16, generator=torch.Generator().manual_seed(7))


def clusters(count, seed, among=40, spread=0.7):
    generator = torch.Generator().manual_seed(seed)
    cluster = torch.randint(among, (count,), generator=generator)
    return CENTRES[cluster] + spread * torch.randn(count, 16, generator=generator), cluster


class Model(nn.Module):
    def __init__(self, classes, loss, second=0):
        super().__init__()
        self.body, self.head = nn.Sequential(nn.Linear(16, 64), nn.ReLU()), nn.Linear(64, classes)
        self.second, self.loss = nn.Linear(64, second) if second else None, loss

    def forward(self, x, labels=None, more=None):
        features = self.body(x)
        outputs = {"logits": self.head(features)} | ({"second": self.second(features)} if self.second else {})
        return outputs if labels is None else {"loss": self.loss(outputs, labels, more), **outputs}


def usual(outputs, labels, more):
    return functional.cross_entropy(outputs["logits"], labels)


def accuracy(logits, labels):
    return 100 * (logits.argmax(1) == labels).float().mean().item()


def second_head(fit):
    def loss(outputs, labels, fine):
        return usual(outputs, labels, None) + functional.cross_entropy(outputs["second"], fine)

    def data(count, seed):
        x, cluster = clusters(count, seed)
        coarse = torch.arange(count) % 2
        x[:, 0] = 6 * coarse - 3
        return x, coarse, cluster % 20

    model, (x, _, fine) = fit(Model(2, loss, 20), *data(3000, 0), learning_rate=3e-3), data(8000, 1)
    return accuracy(model(x)["second"], fine)


def rare_group(fit):
    """One row in 200 lies near the other class."""
    x, labels = clusters(4000, 0, among=2, spread=0.6)
    rare = torch.nonzero(labels == 1)[:20, 0]
    x[rare, :3] += 1.6
    model = fit(Model(2, usual), x, labels.index_fill(0, rare, 0), learning_rate=3e-3)
    x, labels = clusters(8000, 1, among=2, spread=0.6)
    x[:, :3] += 1.6
    return accuracy(model(x[labels == 1])["logits"], 0)


def weighted_rare_class(fit):
    def data(count, seed):
        labels = (torch.arange(count) % 300 == 0).long()
        x = torch.randn(count, 16, generator=torch.Generator().manual_seed(seed))
        return x + 2.5 * labels[:, None] * (torch.arange(16) < 4), labels

    def loss(outputs, labels, more):
        return functional.cross_entropy(outputs["logits"], labels, torch.tensor([1.0, 300.0]))

    model, (x, labels) = fit(Model(2, loss), *data(9000, 0), num_train_epochs=8), data(90_000, 1)
    guesses = model(x)["logits"].argmax(1)
    return 200 * (guesses & labels).sum().item() / (guesses.sum() + labels.sum()).item()


def distillation(fit):
    def loss(outputs, labels, teacher):
        soft = functional.kl_div(
            (outputs["logits"] / 4).log_softmax(1), (teacher / 4).softmax(1), reduction="batchmean"
        )
        return 0.1 * usual(outputs, labels, None) + 14 * soft

    x, cluster = clusters(3000, 0)
    teacher = (-(torch.cdist(x, CENTRES) ** 2)).view(-1, 8, 5).logsumexp(1)
    model, (x, cluster) = fit(Model(5, loss), x, cluster % 5, teacher), clusters(8000, 1)
    return accuracy(model(x)["logits"], cluster % 5)


def late_unfreezing_and_an_ema(fit):
    (x, cluster), model = clusters(3000, 0), Model(5, usual)
    average = copy.deepcopy(model)

    class ByStep(TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            model.body.requires_grad_(state.global_step >= 200)
            for mean, value in zip(average.parameters(), model.parameters(), strict=True):
                mean.data.lerp_(value.data, 0.01)

    fit(model, x, cluster % 5, callbacks=[ByStep()])
    x, cluster = clusters(8000, 1)
    return accuracy(average(x)["logits"], cluster % 5)


@pytest.mark.parametrize(
    "problem", [second_head, rare_group, weighted_rare_class, distillation, late_unfreezing_and_an_ema]
)
def test_within_a_point_of_trainer(tmp_path, problem):
    shares = []

    def score(cls, seed):
        def fit(model, x, labels, more=None, callbacks=(), **settings):
            def collate(rows):
                index = torch.tensor([row["row"] for row in rows])
                return {"x": x[index], "labels": labels[index], **({} if more is None else {"more": more[index]})}

            settings = {"num_train_epochs": 12, "learning_rate": 0.01, "per_device_train_batch_size": 64} | settings
            extra, data = {"data_collator": collate, "callbacks": list(callbacks)}, [{"row": r} for r in range(len(x))]
            trainer = build(
                tmp_path,
                cls=cls,
                model=model,
                data=data,
                extra=extra,
                seed=seed,
                remove_unused_columns=False,
                **settings,
            )
            trainer.train()
            if cls is PDDTrainer:
                shares.append(trainer.pdd_history.cost / trainer.pdd_history.full_datapoints)
            return model

        set_seed(seed)
        return problem(fit)

    gaps = [score(PDDTrainer, seed) - score(Trainer, seed) for seed in range(3)]
    assert np.mean(gaps) > -1
    assert (max(shares) < 0.95) == (problem is not weighted_rare_class)
