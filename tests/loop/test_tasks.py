"""Multi-label classification, token classification and segmentation."""

import numpy as np
import pytest
import torch
import transformers
from sklearn.metrics import f1_score
from toys import Net, Spy, TaskNet, blobs, build, same_weights, scripted, sizes, task_rows, trained

from hf_pdd import PDDConfig, Selection
from hf_pdd.introspect.model import infer_task
from hf_pdd.tasks import Example, MultiLabel, Segmentation, Token

TASKS = ["multi_label", "token", "segmentation"]


def classes_in(task, labels):
    return set(np.flatnonzero(labels)) if task == "multi_label" else set(labels[labels >= 0].tolist())


@pytest.mark.parametrize("task", TASKS)
def test_scores_are_scikit_learns_over_each_rows_latest_prediction(tmp_path, task):
    data = task_rows(task)
    trainer = build(tmp_path, model=TaskNet(task), data=data, num_train_epochs=12)
    spy = Spy(trainer)
    trainer.train()
    assert trainer.pdd_history.task == task
    assert sizes(trainer)[-1] < 60

    labels, latest = torch.stack([row["labels"] for row in data]), torch.zeros_like(spy.logits(0))
    for index, record in enumerate(trainer.pdd_history):
        latest[spy.rows(index)] = spy.logits(index)
        if task == "multi_label":
            truth, guess = labels, latest > 0
        else:
            guess = latest.argmax(2 if task == "token" else 1)
            guess = guess if task == "token" else guess.repeat_interleave(2, 1).repeat_interleave(2, 2)
            truth, guess = labels[labels >= 0], guess[labels >= 0]
        assert record.scores == pytest.approx(f1_score(truth, guess, average=None, zero_division=0))


def test_half_of_every_round_is_kept_where_weights_do_not_fade(tmp_path):
    def last_round(task):
        trainer = trained(tmp_path, model=TaskNet(task), data=task_rows(task, 800, spread=0.2), num_train_epochs=5)
        return sizes(trainer)[-1]

    assert last_round("segmentation") < 400 <= last_round("token") < 800


@pytest.mark.parametrize("task", TASKS)
def test_the_paper_drops_a_row_only_when_all_its_classes_have_passed(tmp_path, task):
    data = task_rows(task, 200)
    for row in data:
        row["x"][..., 2] = 0  # class 2 leaves no mark of its own
    config = PDDConfig.paper(warmup_rounds=0, threshold=0.8)
    trainer = build(tmp_path, config, model=TaskNet(task), data=data, num_train_epochs=3, learning_rate=0.02)
    spy = Spy(trainer)
    trainer.train()

    learned, kept = set(trainer.pdd_history[1].learned_classes), set(spy.rows(2))
    held = [classes_in(task, row["labels"]) for row in data]
    assert learned
    assert len(kept) < 200
    assert all(row in kept for row in range(200) if held[row] - learned)
    for class_id in learned:
        assert sum(class_id in held[row] for row in kept) >= sum(class_id in classes for classes in held) // 10


@pytest.mark.parametrize("task", [MultiLabel(400), Token(2), Segmentation(2)], ids=TASKS)
def test_background_does_not_hide_a_rare_class(task):
    """Two rows with the same sure background; the model misses the rare class in the first alone."""
    labels = torch.zeros(2, 400, dtype=torch.long)
    labels[:, :4] = 1
    logits = torch.where(labels == 1, 9.0, -9.0)
    logits[0, :4] = -9
    if not isinstance(task, MultiLabel):
        logits = torch.stack([-logits, logits], 2)
    if isinstance(task, Segmentation):
        logits, labels = logits.transpose(1, 2).reshape(2, 2, 20, 20), labels.view(2, 20, 20)
    missed, found = task.measure(logits, labels, labels)["doubt"]
    assert missed > 0.45
    assert found < 0.01


BERT = {"vocab_size": 9, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}


def segformer_case(size, channels=3):
    stages = {"depths": [1], "sr_ratios": [1], "hidden_sizes": [8], "patch_sizes": [7], "strides": [4]}
    rest = {"num_attention_heads": [1], "mlp_ratios": [1], "decoder_hidden_size": 8, "num_encoder_blocks": 1}
    model = transformers.SegformerForSemanticSegmentation(
        transformers.SegformerConfig(num_labels=channels, **stages, **rest)
    )
    mask = torch.full((size, size), 255)
    mask[: size // 2] = 1
    return model, {"pixel_values": torch.randn(3, size, size), "labels": mask}


REAL = {
    "multi_label": lambda: (
        transformers.BertForSequenceClassification(transformers.BertConfig(num_labels=3, **BERT)),
        {"input_ids": [1, 2], "labels": [0.0, 1.0, 0.0]},
    ),
    "token": lambda: (
        transformers.BertForTokenClassification(transformers.BertConfig(num_labels=3, **BERT)),
        {"input_ids": [1, 2, 3], "labels": [-100, 1, 1]},
    ),
    "segmentation": lambda: segformer_case(16),
}


@pytest.mark.parametrize("bf16", [False, True])
@pytest.mark.parametrize("task", TASKS)
def test_transformers_heads_are_recognised_and_weighted(tmp_path, task, bf16):
    model, row = REAL[task]()
    config = scripted(Selection(np.arange(4), np.zeros(4)))
    trainer = trained(tmp_path, config, model=model, data=[row] * 8, num_train_epochs=2, logging_steps=1, bf16=bf16)
    assert (trainer.pdd_history.task, trainer.pdd_history.class_sizes) == (task, [0, 8, 0])
    assert [entry["grad_norm"] > 0 for entry in trainer.state.log_history[:2]] == [True, False]


def test_segmentation_with_one_channel_has_two_classes(tmp_path):
    model, row = segformer_case(16, channels=1)
    history = trained(tmp_path, model=model, data=[row] * 8).pdd_history
    assert (history.class_sizes, history[-1].scores) == ([0, 8], [0, 1])


FIXED_SIZE = ("selector.memory.transitions", "selector.running")


def test_state_does_not_grow_with_pixels(tmp_path):
    def stored_bytes(size):
        model, row = segformer_case(size)
        trained(tmp_path, model=model, data=[row] * 8, num_train_epochs=1, save_strategy="epoch")
        with np.load(tmp_path / "checkpoint-1" / "pdd_state.npz") as state:
            return sum(
                state[key].nbytes for key in state if key.startswith("selector") and not key.startswith(FIXED_SIZE)
            )

    assert max(stored_bytes(16), stored_bytes(128)) < 8 * (32 + 3 * 20)


def test_one_hot_labels_need_the_task_named(tmp_path, capsys):
    data = [{**row, "labels": np.eye(3)[row["labels"]].tolist()} for row in blobs()]
    assert trained(tmp_path, data=data).pdd_history.datapoints == 5 * 120
    assert "fits two tasks" in capsys.readouterr().out.splitlines()[0]
    named = trained(tmp_path, PDDConfig(task="single_label"), model=Net(), data=data)
    assert named.pdd_history[0].scores == trained(tmp_path).pdd_history[0].scores


def with_labels(data, change):
    return [{**row, "labels": change(row["labels"])} for row in data]


class Casting(TaskNet):
    def forward(self, x, labels):
        return super().forward(x, labels.float() if self.task == "multi_label" else labels.long())


@pytest.mark.parametrize(
    ("task", "dtype"), [("multi_label", torch.bool), ("token", torch.float32), ("segmentation", torch.float32)]
)
def test_the_type_of_the_labels_makes_no_difference(tmp_path, task, dtype):
    data = task_rows(task)
    usual = trained(tmp_path, model=Casting(task), data=data)
    cast = trained(tmp_path, model=Casting(task), data=with_labels(data, lambda labels: labels.to(dtype)))
    assert same_weights(usual, cast)


def task_of(model, logits, labels):
    return infer_task(Example(model, {}, len(labels), labels, (), logits, "logits", False))


def test_one_logit_for_each_token_is_two_classes():
    logits, labels = torch.tensor([[[3.0], [-3.0], [3.0]]]), torch.tensor([[1, 0, 0]])
    task = task_of(torch.nn.Identity(), logits, labels)
    values = task.measure(logits, labels, labels)
    counts = [values[name] for name in ("true_positives", "false_positives", "false_negatives")]
    assert torch.stack(counts, 2).tolist() == [[[1, 0, 1], [1, 1, 0]]]
    assert task.usual_loss(logits, labels) == pytest.approx((3 + 3 * np.log1p(np.exp(-3))) / 3)


@pytest.mark.parametrize(("logits", "labels"), [((2, 3, 1), (2, 3)), ((2, 1, 4, 4), (2, 4, 4))])
def test_one_output_against_counts_is_not_classification(logits, labels):
    assert task_of(torch.nn.Identity(), torch.zeros(logits), torch.full(labels, 7.0)).name == "regression"


def test_upernets_ignore_index_is_read():
    model = torch.nn.Identity()
    model.config = transformers.UperNetConfig(loss_ignore_index=0)
    assert task_of(model, torch.zeros(2, 3, 4, 4), torch.ones(2, 4, 4).long()).ignore_index == 0


@pytest.mark.parametrize("task", TASKS)
def test_a_collator_may_sort_and_may_not_shuffle(tmp_path, task):
    def run(arrange):
        extra = {"data_collator": lambda rows: transformers.default_data_collator(arrange(rows))}
        config, model = scripted(np.arange(9)), TaskNet(task)
        model.body = torch.nn.Linear(4, 16)  # without dropout, whose masks go by place in the batch
        trained(tmp_path, config, model=model, data=task_rows(task), extra=extra, num_train_epochs=1)
        return config.rule.seen[0]["losses"]

    assert run(lambda rows: sorted(rows, key=lambda row: row["x"].sum())) == pytest.approx(run(list), abs=1e-3)
    with pytest.raises(ValueError, match="reorders or removes rows"):
        run(lambda rows: [rows[i] for i in torch.randperm(len(rows))])
