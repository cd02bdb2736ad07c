"""Answers, choices, numbers, pairs, completions and streams."""

import numpy as np
import pytest
import torch
import transformers
from task_cases import CASES, ROWS, bert, completion, drawn, llama, script
from torch.nn import functional
from toys import Net, blobs, build, same_weights, trained
from transformers import Trainer

from hf_pdd import PDDConfig, PDDTrainer
from hf_pdd.cli import main

BCE = functional.binary_cross_entropy_with_logits


def final_loss(trainer):
    batches, model = list(zip(range(20), trainer.get_train_dataloader(), strict=False)), trainer.model.eval()
    return np.mean([trainer.compute_loss(model, batch).item() for _, batch in batches])


@pytest.mark.parametrize("name", CASES)
def test_it_saves_learns_resumes_exactly_and_reports(tmp_path, capsys, name):
    whole = CASES[name](tmp_path, save_strategy="steps", save_steps=115)
    start = final_loss(CASES[name](tmp_path))
    whole.train()
    history = whole.pdd_history
    assert history.task == name.split()[0] and history.datapoints < 0.9 * history.full_datapoints
    assert bool(history.class_names) == ("streamed" in name)

    plain = CASES[name](tmp_path / "plain", cls=Trainer)
    plain.train()
    assert final_loss(whole) < final_loss(plain) + 0.03 * start

    resumed = CASES[name](tmp_path / "resumed")
    resumed.train(str(tmp_path / "checkpoint-115"))
    assert same_weights(whole, resumed) and resumed.pdd_history == history

    whole.create_model_card()
    capsys.readouterr()
    main(["report", str(tmp_path)])
    for text in ((tmp_path / "README.md").read_text(), capsys.readouterr().out):
        assert f"{history.datapoints:,} datapoints" in text
        assert ("ardest class" in text) == ("metric" in text) == ("streamed" in name)


@pytest.mark.parametrize("name", [name for name in CASES if "streamed" not in name])
def test_screening_saves_in_a_single_epoch(tmp_path, monkeypatch, name):
    monkeypatch.setattr("hf_pdd.engine.clock.screening_cost", lambda *_: 0.05)  # as for a model of a real size
    trainer, graphs = CASES[name](tmp_path, num_train_epochs=1, per_device_train_batch_size=4), []
    for layer in (module for module in trainer.model.modules() if isinstance(module, torch.nn.Embedding)):
        layer.register_forward_hook(
            lambda layer, _, output: graphs.append(not layer.training and output.requires_grad)
        )
    trainer.train()
    progress = trainer._pdd_run.progress
    assert trainer.pdd_history.screened and not progress.screen_failed and trainer.pdd_history.datapoints < ROWS
    assert sum(graphs) <= 4  # only the pass that finds the head keeps the body's graph


def test_the_screen_gathers_no_metrics_and_leaves_trls_logs_alone(tmp_path):
    trainer, modes = CASES["fused_completion"](tmp_path, config=PDDConfig(screen=True), num_train_epochs=1), []
    trainer.accelerator.gather_for_metrics = lambda value: modes.append(trainer.model.training) or value
    trainer.train()
    assert trainer.pdd_history.screened and modes and all(modes) and not trainer._metrics["eval"]


class TopicAndTags(torch.nn.Module):
    """Sure of every topic, and of all its 16 tags. The first tag of each odd row is wrong."""

    def __init__(self):
        super().__init__()
        self.head = torch.nn.Linear(2, 2)
        self.head.weight.data = 9 * torch.eye(2)

    def forward(self, guess, topic, tags):
        topics, tagged = (self.head(functional.one_hot(ids, 2).float()) for ids in (topic, guess))
        loss = functional.cross_entropy(topics, topic) + functional.cross_entropy(tagged.mT, tags)
        return {"loss": loss, "topics": topics, "tagged": tagged}


def test_one_wrong_tag_makes_a_row_with_two_heads_a_miss(tmp_path):
    rows = [{"guess": [row % 2] + [0] * 15, "topic": 0, "tags": [0] * 16} for row in range(120)]
    trainer = trained(tmp_path, model=TopicAndTags(), data=rows, label_names=["topic", "tags"], learning_rate=0)
    assert (trainer._pdd_run.selector.tally.predictions < 0).tolist() == [False, True] * 60


def test_open_ended_text_is_trainers_run(tmp_path, capsys):
    def text(rng):
        tokens = rng.integers(2, 16, 8).tolist()
        return {"input_ids": tokens, "labels": tokens}

    ours, plain = (script(llama, lambda: drawn(text))(tmp_path, cls=cls) for cls in (PDDTrainer, Trainer))
    ours.train()
    assert (ours.pdd_history.datapoints, ours.pdd_history.screened) == (3 * ROWS, 0)
    assert "too few rows right" in capsys.readouterr().out
    plain.train()
    assert final_loss(ours) == pytest.approx(final_loss(plain), rel=0.01)


def test_a_completion_with_one_wrong_token_is_never_dropped(tmp_path):
    rows = drawn(completion)
    wrong = list(range(0, ROWS, 40))
    for row in wrong:
        rows[row]["labels"] = [*rows[row]["labels"][:3], 2]
    trainer, seen = script(llama, lambda: rows)(tmp_path), []
    trainer.model.register_forward_pre_hook(lambda _, __, given: seen.append(given["labels"]), with_kwargs=True)
    trainer.train()
    assert (torch.cat(seen)[:, 3] == 2).sum() == 3 * len(wrong)
    assert trainer.pdd_history[-1].datapoints < 0.8 * ROWS
    assert sorted(trainer.pdd_doubtful_rows(len(wrong))) == wrong


def test_state_does_not_grow_with_the_vocabulary(tmp_path):
    def stored(size):
        make = script(lambda: llama(vocab_size=size), lambda: drawn(completion))
        make(tmp_path, max_steps=3, save_strategy="steps").train()
        return (tmp_path / "checkpoint-3" / "pdd_state.npz").stat().st_size

    assert stored(20_000) < stored(16) + 100


def test_a_loss_without_logits_trains_every_row(tmp_path, capsys):
    class Fused(Net):
        def forward(self, x, labels):
            return {"loss": super().forward(x, labels)["loss"]}

    ours = trained(tmp_path, model=Fused())
    assert "drops no row" in capsys.readouterr().out.splitlines()[0] and ours.pdd_history.datapoints == 5 * 120
    assert same_weights(ours, trained(tmp_path, cls=Trainer, model=Fused()))


def test_a_masked_language_model_drops_nothing(tmp_path):
    def masked(rng):
        word = int(rng.integers(3, 16))
        return {"input_ids": [word, 2, word], "labels": [-100, word, -100]}

    trainer = script(lambda: bert(transformers.BertForMaskedLM), lambda: drawn(masked))(tmp_path)
    assert trainer.train().metrics["pdd_datapoints"] == 3 * ROWS


def test_rows_that_are_set_against_one_another_are_all_kept(tmp_path, capsys):
    class Ranking(Net):
        def forward(self, x, labels):
            scores = self.head(self.body(x[:, :4]))
            return {"loss": (scores @ scores.T - labels @ labels.T).square().mean(), "logits": scores}

    rows = [{**row, "labels": row["x"][:3]} for row in blobs()]
    ours = trained(tmp_path, model=Ranking(), data=rows)
    assert "against one another" in capsys.readouterr().out.splitlines()[0]
    assert same_weights(ours, trained(tmp_path, cls=Trainer, model=Ranking(), data=rows))


def test_the_papers_rule_needs_classes(tmp_path):
    trainer = CASES["regression"](tmp_path, config=PDDConfig.paper())
    with pytest.raises(ValueError, match="needs classes"):
        trainer.train()
    assert trainer.state.global_step == 0


def test_a_stream_is_read_in_its_order_and_only_a_window_is_held(tmp_path):
    class Counted(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter(blobs(4000))

    trainer, seen, held = build(tmp_path, PDDConfig(rule="none"), data=Counted(), max_steps=250), [], []
    trainer.model.register_forward_pre_hook(lambda _, __, given: seen.append(given["x"][:, 4]), with_kwargs=True)
    trainer.train()
    assert torch.cat(seen).tolist() == list(range(4000))

    trainer = build(tmp_path, data=Counted(), max_steps=250)
    trainer.model.register_forward_pre_hook(
        lambda *_: held.append(len(trainer._pdd.engine.source.loader.dataset._held))
    )
    trainer.train()
    assert 0 < max(held) < 1000


class Linear(torch.nn.Linear):
    def __init__(self, width, loss):
        torch.manual_seed(0)
        super().__init__(4, width)
        self.loss = loss

    def forward(self, x, labels):
        logits = super().forward(x[:, :4])
        return {"loss": self.loss(logits.squeeze(1), labels), "logits": logits}


@pytest.mark.parametrize(
    ("width", "loss", "label", "task"),
    [
        (1, functional.mse_loss, lambda x: x[0] * (x[0] > 2.8), "regression"),
        (1, BCE, lambda x: 0.05 + 0.9 * (x[0] > 1), "single_label"),
        (4, BCE, lambda x: [0.05 + 0.9 * (value > 1) for value in x[:4]], "multi_label"),
        (3, lambda z, y: (z - y[:, None]).abs().mean(), lambda x: x[0], "no_classes"),
        (
            3,
            lambda z, y: BCE(z, (y[:, None] > torch.arange(3)).float()),
            lambda x: int(x[4] == 90) * 3,
            "single_label",
        ),
    ],
)
def test_unusual_labels_are_recognised_or_left_alone(tmp_path, capsys, width, loss, label, task):
    rows = [{"x": row["x"], "labels": label(row["x"])} for row in blobs()]
    history = trained(tmp_path, model=Linear(width, loss), data=rows, per_device_train_batch_size=4).pdd_history
    assert history.task == task and len(history) == 5
    assert (f"rows ({task})" in capsys.readouterr().out.splitlines()[0]) == (task != "no_classes")
    assert width != 1 or task == "regression" or min(history.class_sizes) > 30


def test_a_stream_that_ends_within_the_last_batch(tmp_path):
    class Once(torch.utils.data.IterableDataset):
        rows = iter(blobs(312))

        def __iter__(self):
            return self.rows

    assert trained(tmp_path, data=Once(), max_steps=20).state.global_step == 20
