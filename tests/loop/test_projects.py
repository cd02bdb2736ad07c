"""Other people's models, data, loaders and mistakes."""

import copy
import itertools
from pathlib import Path

import datasets
import numpy as np
import peft
import pytest
import torch
import transformers
from PIL import Image
from torch.nn import functional
from torch.utils.data import BatchSampler, DataLoader, RandomSampler, Subset, TensorDataset, WeightedRandomSampler
from toys import Net, Spy, blobs, build, same_weights, scripted, sizes, trained
from transformers import Trainer, default_data_collator

from hf_pdd import History, PDDConfig, PDDTrainer, Selection
from hf_pdd.report.text import describe

NONE = PDDConfig(rule="none")
LABELS = np.arange(120) % 3
BERT = {"vocab_size": 30, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}


def texts():
    return [{"input_ids": [5 + row % 3] * (2 + row % 7), "label": row % 3} for row in range(48)]


def padded(rows):
    ids = torch.nn.utils.rnn.pad_sequence([torch.tensor(row["input_ids"]) for row in rows], batch_first=True)
    return {"input_ids": ids, "attention_mask": ids > 0, "labels": torch.tensor([row["label"] for row in rows])}


def signals(key, *shape):
    return [{key: torch.randn(shape) + row % 3, "label": row % 3} for row in range(48)]


def bert(**settings):
    return transformers.BertForSequenceClassification(transformers.BertConfig(**BERT | {"num_labels": 3} | settings))


def gpt2(head):
    return head(transformers.GPT2Config(vocab_size=30, n_embd=16, n_layer=1, n_head=2, num_labels=3, pad_token_id=0))


def resnet():
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1], num_labels=3)
    return transformers.ResNetForImageClassification(config)


def timm_model():
    config = transformers.TimmWrapperConfig(architecture="test_resnet", num_labels=3)
    return transformers.TimmWrapperForImageClassification(config)


def wav2vec2():
    convolutions = {"conv_dim": [8], "conv_stride": [4], "conv_kernel": [8], "num_conv_pos_embeddings": 4}
    settings = {"num_conv_pos_embedding_groups": 2, "mask_time_prob": 0.0, "num_labels": 3}
    return transformers.Wav2Vec2ForSequenceClassification(
        transformers.Wav2Vec2Config(**BERT, **convolutions, **settings)
    )


MODELS = {
    "bert": (bert, texts, padded),
    "gpt2": (lambda: gpt2(transformers.GPT2ForSequenceClassification), texts, padded),
    "lora": (lambda: peft.get_peft_model(bert(), peft.LoraConfig(task_type="SEQ_CLS")), texts, padded),
    "resnet": (resnet, lambda: signals("pixel_values", 3, 16, 16), None),
    "timm": (timm_model, lambda: signals("pixel_values", 3, 32, 32), None),
    "wav2vec2": (wav2vec2, lambda: signals("input_values", 64), None),
}


@pytest.mark.parametrize("bf16", [False, True])
@pytest.mark.parametrize("name", MODELS)
def test_weights_reach_every_parameter_of_real_models(tmp_path, name, bf16):
    make, data, collator = MODELS[name]
    config = scripted(Selection(np.arange(20), np.zeros(20)))
    settings = {"num_train_epochs": 2, "logging_steps": 1, "bf16": bf16, "learning_rate": 1e-3}
    trainer = trained(tmp_path, config, model=make(), data=data(), extra={"data_collator": collator}, **settings)
    assert sizes(trainer) == [48, 20]
    assert [entry["grad_norm"] > 0 for entry in trainer.state.log_history[:-1]] == [True] * 3 + [False] * 3
    assert config.rule.seen[0]["labels"].tolist() == LABELS[:48].tolist()


@pytest.mark.parametrize("bf16", [False, True])
@pytest.mark.parametrize("name", MODELS)
def test_real_models_are_screened_and_their_whole_loss_is_seen(tmp_path, capsys, name, bf16):
    make, data, collator = MODELS[name]
    settings = {"num_train_epochs": 2, "bf16": bf16, "extra": {"data_collator": collator}, "learning_rate": 1e-3}
    trainer = trained(tmp_path, PDDConfig(screen=True), model=make(), data=data(), **settings)
    assert [record.screened for record in trainer.pdd_history] == [32, 48]
    assert "drops no row" not in capsys.readouterr().out


@pytest.mark.parametrize("strategy", ["group_by_length", "batch_rebalance"])
def test_sampling_by_length_is_kept(tmp_path, strategy):
    def run(**kwargs):
        torch.manual_seed(0)
        settings = {"train_sampling_strategy": strategy, "per_device_train_batch_size": 4, "num_train_epochs": 2}
        data = datasets.Dataset.from_list(texts())
        return trained(tmp_path, model=bert(), data=data, extra={"data_collator": padded}, **settings, **kwargs)

    assert same_weights(run(config=NONE), run(cls=Trainer))
    assert sizes(run(config=scripted(range(21)))) == [48, 21]


def table():
    return datasets.Dataset.from_list(blobs())


def to_tensors(rows):
    return {"x": torch.tensor(rows["x"]), "labels": rows["labels"]}


DATA = {
    "select": lambda: table().select(range(119, 20, -1)),
    "shuffle": lambda: table().shuffle(seed=1),
    "concatenate": lambda: datasets.concatenate_datasets([table().select(range(60, 120)), table().select(range(60))]),
    "transform": lambda: table().with_transform(to_tensors),
    "torch format": lambda: table().with_format("torch"),
    "label": lambda: table().rename_column("labels", "label"),
    "subset": lambda: Subset(table(), range(119, 0, -2)),
}


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("name", DATA)
def test_row_numbers_are_the_data_sets_own(tmp_path, name, workers):
    data, config = DATA[name](), scripted([0, 5, 9], [1, 2])
    settings = {"dataloader_num_workers": workers, "dataloader_persistent_workers": bool(workers)}
    trainer = build(tmp_path, config, data=data, num_train_epochs=3, save_strategy="epoch", **settings)
    spy = Spy(trainer)
    trainer.train()
    originals = [int(data[row]["x"][4]) for row in range(len(data))]
    assert config.rule.seen[0]["labels"].tolist() == LABELS[originals].tolist()
    assert sorted(spy.rows(1)) == sorted(originals[row] for row in (0, 5, 9))
    assert sorted(spy.rows(2)) == sorted(originals[row] for row in (1, 2))


def test_only_trained_images_are_decoded(tmp_path, monkeypatch):
    decoded, decode = [], datasets.Image.decode_example
    monkeypatch.setattr(datasets.Image, "decode_example", lambda *a, **k: decoded.append(1) or decode(*a, **k))
    data = table().add_column("image", [datasets.Image().encode_example(Image.new("L", (2, 2)))] * 120)
    data = data.cast_column("image", datasets.Image()).with_transform(lambda r: {k: r[k] for k in ("x", "labels")})
    trainer = trained(tmp_path, data=data, remove_unused_columns=False, save_strategy="epoch")
    assert len(decoded) == sum(sizes(trainer))


def with_loader(make, base=PDDTrainer):
    return type("OwnLoader", (base,), {"get_train_dataloader": make})


def oversampler():
    return WeightedRandomSampler(np.where(LABELS == 0, 8.0, 1.0), 200)


LOADERS = {
    "weighted": lambda t: DataLoader(t.train_dataset, 10, sampler=oversampler(), collate_fn=default_data_collator),
    "prepared": lambda t: t.accelerator.prepare(DataLoader(t.train_dataset, 10, True, collate_fn=t.data_collator)),
    "own batches": lambda t: DataLoader(
        t.train_dataset,
        batch_sampler=[list(range(i, i + 4)) for i in range(0, 40, 4)] + [list(range(40, 80)), list(range(80, 120))],
        collate_fn=default_data_collator,
    ),
    "whole batches": lambda t: DataLoader(
        table().with_format("torch"), None, sampler=BatchSampler(RandomSampler(range(120)), 10, False)
    ),
}


@pytest.mark.parametrize("name", LOADERS)
def test_a_subclass_keeps_its_loader(tmp_path, name):
    plain = trained(tmp_path, cls=with_loader(LOADERS[name], Trainer), model=Net(dropout=0.1))
    assert same_weights(plain, trained(tmp_path, NONE, cls=with_loader(LOADERS[name]), model=Net(dropout=0.1)))

    trainer = build(tmp_path, scripted(range(0, 120, 2)), cls=with_loader(LOADERS[name]))
    spy = Spy(trainer)
    trainer.train()
    assert all(row % 2 == 0 for row in spy.rows(1))
    if name == "own batches":
        assert [len(rows) for rows, _ in spy.rounds[1]] == [4] * 5 + [40]


def test_a_weighted_sampler_keeps_its_odds_and_rows_are_scored_once(tmp_path):
    class Theirs(Trainer):
        def _get_train_sampler(self, *args):
            return oversampler()

    trainer = build(tmp_path, scripted(range(60)), cls=type("Both", (PDDTrainer, Theirs), {}))
    spy = Spy(trainer)
    trainer.train()
    assert np.mean(LABELS[spy.rows(1)] == 0) > 0.65
    assert trainer.pdd_history[0].datapoints == 200
    assert sum(trainer.pdd_history[0].class_rows) == len(set(spy.rows(0))) < 120


def test_tuple_batches_and_a_bare_module(tmp_path):
    class Mine(PDDTrainer):
        def get_train_dataloader(self):
            return DataLoader(TensorDataset(torch.tensor([r["x"][:4] for r in blobs()]), torch.tensor(LABELS)), 16)

        def compute_loss(self, model, inputs, **kwargs):
            return functional.cross_entropy(model(inputs[0]), inputs[1])

    trainer = trained(tmp_path, cls=Mine, model=torch.nn.Linear(4, 3), learning_rate=0.3)
    assert min(trainer.pdd_history[-1].scores) > 0.85


def test_a_teacher_is_not_scored(tmp_path):
    class Distil(PDDTrainer):
        def compute_loss(self, model, inputs, **kwargs):
            with torch.no_grad():
                model(x=-inputs["x"])
            copy.deepcopy(model)(x=-inputs["x"])
            return model(**inputs)["loss"]

    assert trained(tmp_path, cls=Distil).pdd_history == trained(tmp_path).pdd_history


def mixed(batch, share):
    soft = functional.one_hot(batch["labels"], 3).float()
    return {
        key: share * value + (1 - share) * value.roll(1, 0) for key, value in [("x", batch["x"]), ("labels", soft)]
    }


class Oracle(Net):
    """Predicts the mixture that it is given, so every row that is scored fairly is right."""

    def forward(self, x, labels=None):
        logits = (x[:, :3] / 2).clamp(min=1e-4).log() + 0 * self.head.bias
        return {"loss": self.criterion(logits, labels), "logits": logits}


@pytest.mark.parametrize("place", ["collator", "call", "inputs"])
def test_mixup_scores_each_row_against_its_own_label(tmp_path, place):
    class Mixing(PDDTrainer):
        def compute_loss(self, model, inputs, **kwargs):
            if place == "call":
                return model(**mixed(inputs, 0.35))["loss"]
            inputs.update(mixed(inputs, 0.35))
            return model(inputs["x"], inputs["labels"])["loss"]

    collator = {"extra": {"data_collator": lambda rows: mixed(default_data_collator(rows), 0.35)}}
    config = scripted(range(120))
    settings = collator if place == "collator" else {"cls": Mixing}
    trainer = trained(tmp_path, config, model=Oracle(), data=blobs(spread=0), num_train_epochs=1, **settings)
    assert config.rule.seen[0]["labels"].tolist() == LABELS.tolist()
    assert trainer.pdd_history[0].scores == [1, 1, 1]


COLLATORS = {
    "sorts": lambda rows: default_data_collator(sorted(rows, key=lambda row: row["x"][0])),
    "filters": lambda rows: default_data_collator([row for row in rows if row["x"][4] != 7]),
}


@pytest.mark.parametrize("name", COLLATORS)
def test_a_collator_may_sort_or_filter(tmp_path, name):
    config = scripted(range(120))
    trainer = build(tmp_path, config, num_train_epochs=1, extra={"data_collator": COLLATORS[name]})
    spy = Spy(trainer)
    trainer.train()
    rows = spy.rows(0)
    assert config.rule.seen[0]["predictions"][rows].tolist() == spy.logits(0).argmax(1).tolist()
    assert config.rule.seen[0]["labels"][rows].tolist() == LABELS[rows].tolist()
    assert sizes(trainer) == [len(rows)]


def test_a_collator_may_encode_the_labels(tmp_path):
    data = [{**row, "labels": "abc"[row["labels"]]} for row in blobs()]

    def encode(rows):
        return default_data_collator([{**row, "labels": "abc".index(row["labels"])} for row in rows])

    assert trained(tmp_path, data=data, extra={"data_collator": encode}).pdd_history == trained(tmp_path).pdd_history


@pytest.mark.parametrize("ignored", [-100, -1])
def test_ignored_labels_and_tiny_classes_do_not_block_the_stop(tmp_path, ignored):
    class Ignoring(Net):
        def criterion(self, logits, labels):
            return functional.cross_entropy(logits, labels, ignore_index=ignored)

    data = blobs(spread=0.1)
    data[0]["labels"], data[1]["labels"] = ignored, 3
    trainer = trained(tmp_path, PDDConfig.paper(), model=Ignoring(5), data=data, num_train_epochs=20)
    assert len(trainer.pdd_history) == 6
    assert trainer.pdd_history.class_sizes == [39, 39, 40, 1, 0]


def test_one_logit_for_two_classes(tmp_path):
    class Binary(Net):
        def criterion(self, logits, labels):
            return functional.binary_cross_entropy_with_logits(logits[:, 0], labels.float())

    trainer = trained(tmp_path, model=Binary(1), data=blobs(classes=2, spread=0.2))
    assert trainer.pdd_history[-1].learned_classes == [0, 1]


@pytest.mark.parametrize("fault", ["loss", "logits", "overflow"])
def test_a_failed_step_teaches_nothing(tmp_path, fault, monkeypatch):
    class Failing(PDDTrainer):
        def compute_loss(self, model, inputs, **kwargs):
            x = inputs["x"] * (torch.nan if fault == "logits" else 1)
            return model(x=x, labels=inputs["labels"])["loss"] + (torch.nan if fault == "loss" else 0)

    trainer = build(tmp_path, cls=Failing, model=Oracle(), data=blobs(spread=0), num_train_epochs=2)
    if fault == "overflow":
        monkeypatch.setattr(type(trainer.accelerator), "optimizer_step_was_skipped", True)
    trainer.train()
    assert [(r.datapoints, r.scores, r.learned_classes) for r in trainer.pdd_history] == [(120, [0, 0, 0], [])] * 2


def test_features_before_the_logits_are_not_taken_for_them(tmp_path):
    class WithFeatures(Net):
        def forward(self, x, labels):
            features = self.body(x[:, :4])
            logits = self.head(features)
            return self.criterion(logits, labels), features, logits

    assert trained(tmp_path, model=WithFeatures()).pdd_history == trained(tmp_path).pdd_history


@pytest.mark.parametrize("forwards", [True, False])
def test_a_step_may_skip_its_batch(tmp_path, forwards):
    class Guarded(PDDTrainer):
        def compute_loss(self, model, inputs, **kwargs):
            skip = self.state.global_step == 9
            loss = model(**inputs)["loss"] if forwards or not skip else None
            return torch.tensor(0.0, requires_grad=True) if skip else loss

    config = scripted(Selection(np.arange(120), np.ones(120)))
    trainer = trained(tmp_path, config, cls=Guarded, num_train_epochs=2)
    assert sizes(trainer) == [120, 120 if forwards else 104]
    assert np.isnan(config.rule.seen[1]["losses"]).sum() == (16 if forwards else 0)


def test_another_base_class_may_have_narrower_methods(tmp_path):
    class Theirs(Trainer):
        def train(self):
            return super().train()

        def _save(self, output_dir=None):
            super()._save(output_dir)

    trained(tmp_path, cls=type("Both", (PDDTrainer, Theirs), {}), max_steps=1, save_strategy="steps")
    assert (tmp_path / "checkpoint-1" / "model.safetensors").exists()


def test_a_data_set_that_grows_is_named(tmp_path):
    class Grow(transformers.TrainerCallback):
        def on_epoch_end(self, *args, **kwargs):
            data.append(data[0])

    data = blobs()
    with pytest.raises(ValueError, match="from 120 to 121 rows"):
        trained(tmp_path, data=data, extra={"callbacks": [Grow()]})


def relabelled(label, key="labels"):
    return [{"x": row["x"], key: label(row["labels"])} for row in blobs()]


class Bypass(Trainer):
    def compute_loss(self, model, inputs, **kwargs):
        return model.forward(**inputs)["loss"]


class Sorting(Trainer):
    def compute_loss(self, model, inputs, **kwargs):
        order = inputs["labels"].argsort()
        return functional.cross_entropy(model(inputs["x"][order])["logits"], inputs["labels"][order])


class FromOne(Trainer):
    def compute_loss(self, model, inputs, **kwargs):
        return functional.cross_entropy(model(inputs["x"])["logits"], inputs["labels"] - 1)


def shuffling(rows):
    return default_data_collator([rows[i] for i in torch.randperm(len(rows))])


REFUSALS = {
    "strings.*class_encode_column": lambda: {"data": relabelled("abc".__getitem__)},
    "strings, such as": lambda: {"data": relabelled("abc".__getitem__, "label")},
    "one array with a score for each of the 3": lambda: {"config": PDDConfig(metric=lambda **_: 0.5)},
    "keywords `predictions` and `references`": lambda: {"config": PDDConfig(metric=lambda truth, guess: truth)},
    "task='token' does not fit": lambda: {"config": PDDConfig(task="token")},
}


@pytest.mark.parametrize("message", REFUSALS)
def test_refusals_come_before_the_first_step(tmp_path, message):
    trainer = build(tmp_path, **REFUSALS[message]())
    with pytest.raises((ValueError, TypeError), match=message):
        trainer.train()
    assert trainer.state.global_step == 0


class OwnIterable(Trainer):
    def get_train_dataloader(self):
        return [default_data_collator(blobs())]


def packed():
    rows = [{"input_ids": [3 + row % 5, 4, 5 + row % 2], "labels": [row % 3, 1, row % 2]} for row in range(49)]
    torch.manual_seed(0)
    model = transformers.BertForTokenClassification(bert(num_labels=3).config)
    return {"model": model, "data": rows, "extra": {"data_collator": transformers.DataCollatorWithFlattening()}}


UNFOLLOWED = {
    "saw no logits": (Bypass, lambda: {"data": blobs(113)}),
    "label 3, but the model's logits stand for 3": (FromOne, lambda: {"data": relabelled(lambda label: label + 1)}),
    "reorders the batch": (Sorting, dict),
    "own way to iterate": (OwnIterable, dict),
    "packs sequences": (Trainer, packed),
    "cannot be repeated": (Trainer, lambda: {"extra": {"data_collator": shuffling}}),
    "where a stream's epochs end": (
        Trainer,
        lambda: {"data": table().to_iterable_dataset(), "max_steps": 20, "save_strategy": "epoch"},
    ),
}


@pytest.mark.parametrize("reason", UNFOLLOWED)
def test_what_cannot_be_followed_is_trained_as_trainer_would_unless_more_was_asked(tmp_path, capsys, reason):
    theirs, settings = UNFOLLOWED[reason]
    cls = PDDTrainer if theirs is Trainer else type("Both", (PDDTrainer, theirs), {})
    ours = trained(tmp_path, cls=cls, **settings())
    assert reason in capsys.readouterr().out.splitlines()[0]
    assert same_weights(ours, trained(tmp_path, cls=theirs, **settings()))
    for config in (PDDConfig(budget=0.5), PDDConfig.paper()):
        trainer = build(tmp_path, config, cls=cls, **settings())
        with pytest.raises(ValueError, match=reason):
            trainer.train()
        assert trainer.state.global_step == 0


def test_a_run_that_is_left_to_trainer_says_so_in_its_card_and_its_report(tmp_path):
    trained(tmp_path)
    trainer = trained(tmp_path, data=table().to_iterable_dataset(), max_steps=20, logging_strategy="epoch")
    trainer.create_model_card()
    folder = Path(trainer.args.output_dir)
    assert "could not act, so every row was trained on" in (folder / "README.md").read_text()
    assert "Trainer's own loop trained on every row" in describe("run", History.load(folder), 5)


def test_a_collator_that_starts_to_shuffle_ends_the_dropping(tmp_path, capsys):
    batches = itertools.count()

    def collate(rows):
        return default_data_collator(rows) if next(batches) < 3 else shuffling(rows)

    trainer = trained(tmp_path, extra={"data_collator": collate})
    assert "cannot be repeated" in capsys.readouterr().out
    assert trainer.state.global_step == trainer.state.max_steps
    assert trainer.pdd_history.datapoints == trainer.pdd_history.full_datapoints


def test_a_copied_training_loop_is_refused(tmp_path):
    class Copied(PDDTrainer):
        def _inner_training_loop(self, *args, **kwargs):
            return self.training_step()

    with pytest.raises(RuntimeError, match="would skip PDD"):
        build(tmp_path, cls=Copied)


def test_a_changed_upstream_hook_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(Trainer, "_run_epoch", lambda self, model, batches: None)
    with pytest.raises(RuntimeError, match="_run_epoch has changed"):
        build(tmp_path)
