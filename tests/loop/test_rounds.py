"""The rules through the real Trainer, and Trainer's own promises as rounds shrink."""

import datasets
import evaluate
import numpy as np
import pytest
import torch
from sklearn import metrics
from toys import Net, Spy, blobs, build, same_weights, scripted, sizes, trained
from transformers import EarlyStoppingCallback, ProgressCallback, SchedulerType, Trainer, TrainerCallback

from hf_pdd import History, PDDConfig

NONE = PDDConfig(rule="none")
EASY = blobs(spread=0.1)


def logged(trainer, key):
    return [entry[key] for entry in trainer.state.log_history if key in entry]


def test_paper_rule_stops_after_warm_up_on_easy_data(tmp_path):
    metrics_ = build(tmp_path, PDDConfig.paper(), data=EASY, num_train_epochs=20).train().metrics
    assert (metrics_["pdd_datapoints"], metrics_["pdd_rounds"]) == (6 * 120, 6)


def test_paper_rule_without_warm_up_takes_one_round(tmp_path):
    config = PDDConfig.paper(warmup_rounds=0)
    trainer = trained(tmp_path, config, data=blobs(1200, spread=0.1), save_strategy="steps")
    assert sizes(trainer) == [1200]
    assert trainer.pdd_history[0].learned_classes == [0, 1, 2]
    assert (tmp_path / "checkpoint-375" / "model.safetensors").exists()


@pytest.mark.parametrize("metric", ["f1", "precision", "recall"])
def test_paper_scores_are_scikit_learns_on_the_rounds_own_passes(tmp_path, metric):
    config = PDDConfig.paper(warmup_rounds=0, threshold=0.8, metric=metric)
    data = blobs(spread=0.6)
    for row in data[::3]:
        row["x"][:4] = data[int(row["x"][4]) + 1]["x"][:4]  # classes 0 and 1 look the same, so only 2 passes
    trainer = build(tmp_path, config, data=data)
    spy = Spy(trainer)
    trainer.train()
    assert min(sizes(trainer)) < 120
    for index, record in enumerate(trainer.pdd_history):
        truth, guess = np.array(spy.rows(index)) % 3, spy.logits(index).argmax(1)
        expected = getattr(metrics, f"{metric}_score")(truth, guess, average=None, labels=[0, 1, 2], zero_division=0)
        assert record.scores == pytest.approx(expected)


def test_default_scores_use_every_rows_latest_prediction(tmp_path):
    trainer = build(tmp_path, data=blobs(spread=0.9))
    spy = Spy(trainer)
    result = trainer.train().metrics
    latest = np.zeros(120, int)
    for index, record in enumerate(trainer.pdd_history):
        latest[spy.rows(index)] = spy.logits(index).argmax(1)
        assert record.scores == pytest.approx(metrics.f1_score(np.arange(120) % 3, latest, average=None))
        assert record.datapoints == len(spy.rows(index))
    assert result["pdd_datapoints"] == sum(sizes(trainer)) < 5 * 120
    assert result["train_samples_per_second"] == pytest.approx(sum(sizes(trainer)) / result["train_runtime"], 1e-3)


class Jaccard(evaluate.Metric):
    def _info(self):
        features = datasets.Features({name: datasets.Value("int32") for name in ("predictions", "references")})
        return evaluate.MetricInfo("", "", features)

    def _compute(self, predictions, references, labels=None, average="binary"):
        return {"jaccard": metrics.jaccard_score(references, predictions, labels=labels, average=average)}


def jaccard(predictions, references):
    return metrics.jaccard_score(references, predictions, average=None)


@pytest.mark.parametrize("make", [lambda: Jaccard(keep_in_memory=True), lambda: jaccard])
def test_a_users_metric_gives_the_scores(tmp_path, make):
    trainer = build(tmp_path, PDDConfig(metric=make()), num_train_epochs=1)
    spy = Spy(trainer)
    trainer.train()
    assert trainer.pdd_history[0].scores == pytest.approx(jaccard(spy.logits(0).argmax(1), np.array(spy.rows(0)) % 3))


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"per_device_train_batch_size": 17},  # a last batch of one
        {"gradient_accumulation_steps": 3},
        {"dataloader_drop_last": True},
        {"max_steps": 19},
        {"num_train_epochs": 2.3},
        {"eval_strategy": "epoch"},
        {"train_sampling_strategy": "sequential"},
        {"dataloader_num_workers": 1, "dataloader_persistent_workers": True},
        {"bf16": True},
    ],
    ids=str,
)
def test_observing_alone_gives_trainers_weights(tmp_path, settings):
    shared = {"extra": {"eval_dataset": blobs(20)}, "logging_steps": 1, **settings}
    plain = trained(tmp_path, cls=Trainer, model=Net(dropout=0.2), **shared)
    observed = trained(tmp_path, NONE, model=Net(dropout=0.2), **shared)
    assert same_weights(plain, observed)
    assert logged(observed, "epoch") == pytest.approx(logged(plain, "epoch"))
    assert logged(observed, "loss") == logged(plain, "loss")


def test_batch_norm_never_gets_a_single_row(tmp_path):
    trainer = trained(tmp_path, scripted(range(18), [3]), model=Net(norm=True), per_device_train_batch_size=17)
    assert sizes(trainer) == [120, 18, 2, 2, 2]


def test_dropped_rows_are_never_fetched(tmp_path):
    class Counting(torch.utils.data.Dataset):
        def __init__(self):
            self.rows, self.fetched, self.epochs = blobs(), [], []

        def __len__(self):
            return 120

        def __getitem__(self, row):
            self.fetched.append(row)
            return self.rows[row]

        def set_epoch(self, epoch):
            self.epochs.append(epoch)

    data = Counting()
    trained(tmp_path, scripted(range(10)), data=data, num_train_epochs=3, save_strategy="epoch")
    assert sorted(data.fetched) == sorted([*range(120), *range(10), *range(10)])
    assert sorted(set(data.epochs)) == [0, 1, 2]


SCHEDULER_OPTIONS = {
    "cosine_with_min_lr": {"min_lr": 0.01},
    "cosine_warmup_with_min_lr": {"min_lr": 0.01},
    "warmup_stable_decay": {"num_decay_steps": 10},
}


def rates_at_round_starts(trainer):
    rates = []

    class Note(TrainerCallback):
        def on_epoch_begin(self, *args, optimizer, **kwargs):
            rates.append(optimizer.param_groups[0]["lr"])

    trainer.add_callback(Note())
    trainer.train()
    return [*rates, trainer.optimizer.param_groups[0]["lr"]]


@pytest.mark.parametrize("name", [kind.value for kind in SchedulerType])
def test_every_schedule_follows_progress(tmp_path, name):
    settings = {"lr_scheduler_type": name, "warmup_steps": 12, "lr_scheduler_kwargs": SCHEDULER_OPTIONS.get(name, {})}
    if name in ("reduce_lr_on_plateau", "greedy"):
        # These follow the evaluation, which this one makes the same for both runs.
        extra = {"eval_dataset": blobs(8), "compute_metrics": lambda _: {"flat": 1.0}}
        settings |= {"eval_strategy": "epoch", "metric_for_best_model": "flat", "extra": extra}
        settings["lr_scheduler_kwargs"] = {"patience": 1}
    expected = rates_at_round_starts(build(tmp_path, cls=Trainer, **settings))
    assert rates_at_round_starts(build(tmp_path, scripted(range(40), range(5), range(90)), **settings)) == expected


@pytest.mark.parametrize("kind", ["one_cycle", "sequential"])
def test_a_users_scheduler_follows_progress(tmp_path, kind):
    def rates(**kwargs):
        model, schedulers = Net(), torch.optim.lr_scheduler
        optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
        if kind == "one_cycle":
            scheduler = schedulers.OneCycleLR(optimizer, 0.1, total_steps=40)
        else:
            parts = [schedulers.LinearLR(optimizer, total_iters=10), schedulers.ExponentialLR(optimizer, 0.9)]
            scheduler = schedulers.SequentialLR(optimizer, parts, [10])
        return rates_at_round_starts(
            build(tmp_path, model=model, extra={"optimizers": (optimizer, scheduler)}, **kwargs)
        )

    assert rates(config=scripted(range(20))) == rates(cls=Trainer)


@pytest.mark.parametrize(
    ("settings", "epoch", "rows"),
    [
        ({}, 5, [120, 64, 3, 100, 100]),
        ({"gradient_accumulation_steps": 3}, 5, [120, 64, 3, 100, 100]),
        ({"max_steps": 12}, 1.5, [120, 32]),
        ({"num_train_epochs": 1.5}, 1.5, [120, 32]),
        ({"dataloader_drop_last": True}, 5, [112, 64, 16, 96, 96]),
    ],
    ids=str,
)
def test_the_run_ends_as_trainers_does(tmp_path, settings, epoch, rows):
    totals = []

    class Bar(TrainerCallback):
        def on_epoch_end(self, *args, **kwargs):
            bar = next(c for c in trainer.callback_handler.callbacks if isinstance(c, ProgressCallback)).training_bar
            totals.append((bar.n, bar.total))

    ending = {"eval_strategy": "steps", "eval_steps": 1000, "save_strategy": "steps", "disable_tqdm": False}
    extra = {"eval_dataset": blobs(20), "callbacks": [Bar()]}
    trainer = build(tmp_path, scripted(range(64), range(3), range(100)), extra=extra, **ending, **settings)
    trainer.train()
    steps = trainer.state.global_step
    assert (sizes(trainer), trainer.state.epoch) == (rows, epoch)
    assert trainer.lr_scheduler.get_last_lr()[0] == 0
    assert len(logged(trainer, "eval_loss")) == 1
    assert [path.name for path in tmp_path.glob("checkpoint-*")] == [f"checkpoint-{steps}"]
    assert totals[-1] == (steps, steps)


def test_intervals_count_the_full_runs_steps(tmp_path):
    settings = {"eval_strategy": "steps", "eval_steps": 0.2, "logging_steps": 3}
    trainer = trained(tmp_path, scripted(range(32)), extra={"eval_dataset": blobs(20)}, **settings)
    history = trainer.state.log_history
    assert [entry["epoch"] for entry in history if "eval_loss" in entry] == [1, 2, 3, 4, 5]
    assert [entry["step"] for entry in history if "loss" in entry] == list(range(3, 40, 3))


def test_logs_and_lines(tmp_path, capsys):
    features = datasets.Features(
        x=datasets.List(datasets.Value("float32")), labels=datasets.ClassLabel(names=[*"abc"])
    )
    received = []

    class Tracker(TrainerCallback):
        def on_log(self, args, state, control, logs, **kwargs):
            received.append(dict(logs))

    data = datasets.Dataset.from_list(blobs(), features)
    trainer = build(tmp_path, data=data, logging_strategy="epoch", extra={"callbacks": [Tracker()]})
    spy = Spy(trainer)
    trainer.train()

    losses = torch.zeros(120)
    for index, entry in enumerate(received[:5]):
        rows = torch.tensor(spy.rows(index))
        losses[rows] = torch.nn.functional.cross_entropy(spy.logits(index), rows % 3, reduction="none")
        assert entry["pdd/loss_all_rows"] == pytest.approx(losses.mean().item(), rel=1e-4)
        assert (entry["pdd/round"], entry["pdd/rows"]) == (index + 1, len(rows))
    assert received[-1]["pdd_datapoints"] == sum(sizes(trainer))
    assert logged(trainer, "pdd/rows") == sizes(trainer)

    lines = [line for line in capsys.readouterr().out.splitlines() if line.startswith("PDD")]
    assert len(lines) == 7
    assert "'adaptive'" in lines[0]
    assert f"weakest f1: {trainer.pdd_hardest_classes(1)[0][0]!r} " in lines[5]
    assert {name for name, _ in trainer.pdd_hardest_classes()} == {"a", "b", "c"}
    assert f"{sum(sizes(trainer))} datapoints" in lines[6]
    assert "full run's 600" in lines[6]
    assert History.load(tmp_path) == trainer.pdd_history


def test_first_line_says_when_the_rule_cannot_act(tmp_path, capsys):
    trained(tmp_path, PDDConfig.paper(), num_train_epochs=6)
    assert "cannot act" in capsys.readouterr().out.splitlines()[0]


def test_early_stopping_and_the_best_model(tmp_path):
    scores = iter([0.1, 0.9, 0.2, 0.3, 0.4, 0.5])
    extra = {
        "eval_dataset": blobs(20),
        "compute_metrics": lambda _: {"score": next(scores)},
        "callbacks": [EarlyStoppingCallback(1)],
    }
    settings = {"eval_strategy": "steps", "save_strategy": "steps", "eval_steps": 4, "save_steps": 4}
    best = {"load_best_model_at_end": True, "metric_for_best_model": "score", "save_total_limit": 1}
    trainer = trained(tmp_path, NONE, extra=extra, **settings, **best)
    assert sizes(trainer) == [120, 64]
    assert History.load(tmp_path).full_datapoints == 120 + 64  # what early stopping saved is not PDD's
    assert trainer.state.best_model_checkpoint == str(tmp_path / "checkpoint-8")


def test_a_callback_may_end_a_round(tmp_path):
    class Hurry(TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            control.should_epoch_stop = state.global_step % 2 == 0

    trainer = trained(tmp_path, NONE, num_train_epochs=3, extra={"callbacks": [Hurry()]})
    plain = trained(tmp_path, cls=Trainer, num_train_epochs=3, extra={"callbacks": [Hurry()]})
    assert (sizes(trainer), trainer.state.epoch) == ([32, 32, 32], plain.state.epoch)


def test_train_twice_starts_afresh(tmp_path):
    trainer = build(tmp_path, extra={"model_init": lambda: Net()})
    trainer.train()
    first, callbacks = list(trainer.pdd_history), list(trainer.callback_handler.callbacks)
    trainer.train()
    assert trainer.pdd_history == first
    assert trainer.callback_handler.callbacks == callbacks
    assert not trainer.model._forward_hooks


def test_auto_find_batch_size_starts_over(tmp_path):
    class Small(Net):
        def forward(self, x, labels=None):
            if len(x) > 20:
                raise RuntimeError("CUDA out of memory.")
            return super().forward(x, labels)

    trainer = trained(tmp_path, model=Small(), auto_find_batch_size=True, per_device_train_batch_size=32)
    assert [record.round for record in trainer.pdd_history] == [1, 2, 3, 4, 5]
    assert sizes(trainer)[0] == 120


def test_hyperparameter_search(tmp_path):
    trainer = build(tmp_path, extra={"model_init": lambda: Net(), "eval_dataset": blobs(20)}, eval_strategy="epoch")
    best = trainer.hyperparameter_search(
        lambda trial: {"learning_rate": trial.suggest_float("learning_rate", 0.03, 0.1)}, n_trials=2, backend="optuna"
    )
    assert np.isfinite(best.objective)
    for trial in ("run-0", "run-1"):
        history = History.load(tmp_path / trial)
        assert (len(history), history[0].datapoints) == (5, 120)


@pytest.mark.parametrize("budget", [0.01, 0.05, 0.1, 0.13, 0.25, 0.5])
@pytest.mark.parametrize("rule", ["adaptive", "none"])
def test_a_budget_is_kept_and_the_schedule_completed(tmp_path, budget, rule):
    trainer = trained(tmp_path, PDDConfig(rule=rule, budget=budget), data=blobs(spread=3), num_train_epochs=10)
    assert 0.85 * budget * 1200 <= sum(sizes(trainer)) <= budget * 1200
    assert (trainer.state.epoch, trainer.lr_scheduler.get_last_lr()[0]) == (10, 0)


def test_a_budget_too_small_for_a_step_is_refused(tmp_path):
    with pytest.raises(ValueError, match="Raise the budget"):
        trained(tmp_path, PDDConfig(budget=1e-4))


@pytest.mark.parametrize("residue", [0.03, 1])
@pytest.mark.parametrize("norm", [False, True])
def test_classes_are_spread_evenly_over_batches_unless_batch_norm_could_lean_on_it(tmp_path, norm, residue):
    trainer = build(tmp_path, PDDConfig(residue=residue), model=Net(norm=norm), data=blobs(2400, spread=0.5))
    counts = []
    trainer.model.register_forward_pre_hook(
        lambda model, _, batch: counts.append(batch["labels"].bincount(minlength=3)), with_kwargs=True
    )
    trainer.train()
    assert (sizes(trainer)[-1] < 2400) == (residue < 1)
    variance = np.var(counts[2400 // 16 :], axis=0).mean() / (16 * 1 / 3 * 2 / 3)  # 1 in random batches
    assert 0.8 < variance < 1.2 if norm else variance < 0.5


def test_wrong_labels_stay_in_doubt(tmp_path):
    data = blobs(spread=0.3)
    for row in (7, 50, 99):
        data[row]["labels"] = (data[row]["labels"] + 1) % 3
    assert sorted(trained(tmp_path, data=data).pdd_doubtful_rows(3)) == [7, 50, 99]


def test_wrong_labels_rank_above_rows_that_are_merely_unclear(tmp_path):
    data, wrong = blobs(600, spread=0.7), range(0, 600, 29)
    for row in wrong:
        data[row]["labels"] = (data[row]["labels"] + 1) % 3
    assert len(set(trained(tmp_path, data=data, num_train_epochs=10).pdd_doubtful_rows(21)) & set(wrong)) >= 14


@pytest.mark.parametrize(
    ("strategy", "ordered", "followed"),
    [("random", True, True), ("random", False, False), ("sequential", True, False)],
)
def test_a_rules_order_replaces_a_plain_shuffle_only(tmp_path, strategy, ordered, followed):
    order = list(range(100, 20, -2))
    trainer = build(tmp_path, scripted(order, ordered=ordered), num_train_epochs=2, train_sampling_strategy=strategy)
    spy = Spy(trainer)
    trainer.train()
    assert sorted(spy.rows(1)) == sorted(order)
    assert (spy.rows(1) == order) == followed
