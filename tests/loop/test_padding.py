"""Text that is padded to a fixed length: the padding is left out, where that changes nothing."""

from unittest import mock

import numpy as np
import pytest
import torch
import transformers
from torch import nn
from torch.utils.data import DataLoader
from toys import build, same_weights, trained, weights_of

from hf_pdd import Engine, PDDConfig, PDDTrainer
from hf_pdd.engine import trim
from hf_pdd.introspect.model import takes_any_shape
from hf_pdd.introspect.padding import needed_width, trimmed

WIDTH = 64
CHECKED = 4  # rows; no other batch here has that many
BERT = {"vocab_size": 3, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
REFORMER = {
    "attn_layers": ["local"],
    "local_attn_chunk_length": 64,
    "axial_pos_shape": [8, 8],
    "axial_pos_embds_dim": [4, 4],
    "max_position_embeddings": 64,
}


def padded(row):
    ids, labels = row["input_ids"], row["labels"]
    spare = WIDTH - len(ids)
    labels = labels + [-100] * spare if isinstance(labels, list) else labels
    return {"input_ids": ids + [0] * spare, "attention_mask": [1] * len(ids) + [0] * spare, "labels": labels}


def pad_all(rows):
    return transformers.default_data_collator([*map(padded, rows)])


class Bag(nn.Module):
    """`pool` takes the module, the embeddings and the mask."""

    def __init__(self, pool, features=4):
        super().__init__()
        self.embedding, self.head, self.pool = nn.Embedding(3, 4), nn.Linear(features, 2), pool

    def forward(self, input_ids, attention_mask, labels):
        logits = self.head(self.pool(self, self.embedding(input_ids), attention_mask[..., None]))
        return {"loss": nn.functional.cross_entropy(logits, labels), "logits": logits}


def masked_mean(_, embedded, mask):
    return (embedded * mask).sum(1) / mask.sum(1)


def texts(count=1600, tokens=False):
    lengths = np.random.default_rng(0).integers(2, 40, count).tolist()
    return [{"input_ids": [1 + i % 2] * n, "labels": [i % 2] * n if tokens else i % 2} for i, n in enumerate(lengths)]


def run(tmp_path, make, tokens=False, in_collator=False, budget=None, screen=True, **settings):
    """The trainer, and the masks of the trained batches and of all others that the model got."""
    transformers.set_seed(0)
    model, rows, masks, seen = make(), texts(tokens=tokens), {True: [], False: []}, []
    model.register_forward_pre_hook(
        lambda module, _, given: seen.append((module.training, given["attention_mask"])), with_kwargs=True
    )
    data = {"data": rows, "extra": {"data_collator": pad_all}} if in_collator else {"data": [*map(padded, rows)]}
    settings = {"num_train_epochs": 1, "learning_rate": 0.01} | data | settings
    trainer = trained(tmp_path, PDDConfig(screen=screen, budget=budget), model=model, **settings)
    for training, mask in seen:
        masks[training and len(mask) != CHECKED].append(mask)
    return trainer, masks[True], masks[False]


def filled(masks):
    return sum(mask.sum() for mask in masks) / sum(mask.numel() for mask in masks)


def widths(masks):
    return {mask.shape[1] for mask in masks}


def bert(head=transformers.BertForSequenceClassification, **config):
    return head(transformers.BertConfig(**BERT | config))


@pytest.mark.parametrize("in_collator", [False, True])
def test_a_classifier_is_spared_the_padding_and_every_pass_is_counted(tmp_path, in_collator):
    trainer, steps, others = run(tmp_path, bert, in_collator=in_collator, num_train_epochs=3)
    history = trainer.pdd_history
    assert (history.datapoints, history.screened) == (sum(map(len, steps)), sum(map(len, others)))
    assert min(filled(steps), filled(others)) > 0.6  # a third with the padding
    assert sum(mask.sum() for mask in steps) > 0.9 * 20.5 * history.datapoints
    assert widths(steps) - {WIDTH} <= widths(mask for mask in others if len(mask) == CHECKED)


def test_the_weights_end_as_they_would_with_the_padding(tmp_path):
    """With nothing to drop, and in one epoch, the two runs have the same batches."""
    rows, ends = [*map(padded, texts(2400))], []
    for screen in (None, False):
        transformers.set_seed(0)
        model = bert(vocab_size=2**17, hidden_dropout_prob=0, attention_probs_dropout_prob=0)
        settings = {"num_train_epochs": 1, "optim": "sgd", "learning_rate": 0.5}
        ends.append(trained(tmp_path, PDDConfig(threshold=1, screen=screen), model=model, data=rows, **settings))
    assert ends[0].state.total_flos < 0.75 * ends[1].state.total_flos
    torch.testing.assert_close(weights_of(ends[0]), weights_of(ends[1]), atol=1e-3, rtol=0)


def compiled_in_part():
    model = bert()
    model.classifier.compile(backend="eager")
    return model


def compiled_forward():
    model = bert()
    model.classifier.forward = torch.compile(model.classifier.forward, backend="eager")
    return model


class WordDropout(PDDTrainer):
    def compute_loss(self, model, inputs, **kwargs):
        if model.training:
            inputs["input_ids"] = inputs["input_ids"] * (torch.rand(len(inputs["labels"]), WIDTH) < 0.9)
        return super().compute_loss(model, inputs, **kwargs)


KEEPING_THE_WIDTH = {
    "an output for each token": {"make": lambda: bert(transformers.BertForTokenClassification), "tokens": True},
    "a compiled module": {"make": compiled_in_part},
    "a compiled function": {"make": compiled_forward},
    "a user's module": {"make": lambda: Bag(masked_mean)},
    "a user's loss": {"make": bert, "cls": WordDropout},
    "NEFTune": {"make": bert, "neftune_noise_alpha": 5},
}


@pytest.mark.parametrize("case", KEEPING_THE_WIDTH)
def test_where_shapes_may_matter_only_the_screen_leaves_the_padding_out(tmp_path, case):
    modes = []
    with nn.modules.module.register_module_forward_pre_hook(lambda module, _: modes.append((module, module.training))):
        trainer, steps, others = run(tmp_path, **KEEPING_THE_WIDTH[case])
    assert widths(steps) == {WIDTH}
    assert filled(others[len(others) // 2 :]) > 0.7  # the first screen comes before any check
    assert modes.count((trainer.model, True)) == len(steps)  # no check looks like a step


@pytest.mark.parametrize("backend", [None, "eager"])
def test_a_compiler_around_the_model_needs_fixed_shapes(tmp_path, backend):
    trainer = build(tmp_path, model=bert(), torch_compile_backend=backend)
    assert takes_any_shape(trainer.model, trainer.accelerator) == (backend is None)
    assert not takes_any_shape(torch.compile(trainer.model, backend="eager"), None)


def in_blocks_of_16(module, embedded, mask):
    return masked_mean(module, embedded.unflatten(1, (-1, 16)).flatten(1, 2), mask)


def swaps_a_module_when_short(module, embedded, mask):
    if mask.shape[1] < WIDTH:
        module.dense = nn.Identity()
    return masked_mean(module, embedded, mask)


@pytest.mark.parametrize("learning_rate", [0.01, 1e-6])
@pytest.mark.parametrize(
    "make",
    [
        lambda: Bag(lambda _, embedded, mask: embedded.mean(1)),
        lambda: Bag(lambda _, embedded, mask: embedded.flatten(1), 4 * WIDTH),
        lambda: Bag(in_blocks_of_16),
        lambda: Bag(swaps_a_module_when_short),
    ],
    ids=["averages over it", "needs the whole width", "takes some widths", "changes without it"],
)
def test_a_model_that_depends_on_its_padding_keeps_it(tmp_path, make, learning_rate):
    trainer, steps, others = run(tmp_path, make, learning_rate=learning_rate)
    assert trainer.pdd_history.screened > 1000
    assert widths(steps) == widths(mask for mask in others if len(mask) != CHECKED) == {WIDTH}
    assert not hasattr(trainer.model, "dense")


def test_a_model_that_has_failed_is_not_checked_again(tmp_path):
    others = run(tmp_path, lambda: Bag(lambda _, embedded, mask: embedded.mean(1)))[2]
    assert sum(mask.shape[1] < WIDTH for mask in others) == 1


def test_a_model_that_comes_to_read_its_padding_gets_it_back(tmp_path):
    class Switch(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, model, **kwargs):
            if state.global_step == 50:
                model.pool = lambda _, embedded, mask: embedded.mean(1)

    others = run(tmp_path, lambda: Bag(masked_mean), num_train_epochs=2, extra={"callbacks": [Switch()]})[2]
    screened = [mask for mask in others if len(mask) != CHECKED]
    assert min(widths(screened)) < WIDTH and widths(screened[-10:]) == {WIDTH}


def test_dynamic_padding_is_not_checked(tmp_path):
    def collate(rows):
        batch = pad_all(rows)
        width = batch["attention_mask"].sum(1).max()
        return {name: value[:, :width] if value.ndim == 2 else value for name, value in batch.items()}

    assert CHECKED not in map(len, run(tmp_path, bert, data=texts(), extra={"data_collator": collate})[2])


@pytest.mark.parametrize("trim", [False, True])
def test_a_plain_loop_gets_narrower_batches_only_if_it_asks(trim):
    model, loader = bert(), DataLoader(texts(), 16, collate_fn=pad_all)
    pdd = Engine(model, loader, lambda model, batch: model(**batch).loss, 1, PDDConfig(screen=True), trim=trim)
    optimizer, masks = torch.optim.SGD(model.parameters(), 0.1), []
    for step in filter(None, pdd.steps()):
        masks.append(step[0]["attention_mask"])
        pdd.backward(step[0])
        pdd.step(optimizer)
        optimizer.zero_grad()
    assert (min(widths(masks)) < WIDTH) == trim


def test_a_loss_function_sees_training_mode_in_real_steps_alone(tmp_path):
    model, trained_on = bert(), []

    def loss(outputs, labels, num_items_in_batch=None):
        trained_on.extend(labels if model.training else [])
        return nn.functional.cross_entropy(outputs.logits, labels)

    trainer, steps, _ = run(tmp_path, lambda: model, extra={"compute_loss_func": loss})
    assert min(widths(steps)) < WIDTH and len(trained_on) == trainer.pdd_history.datapoints


def test_screen_false_leaves_the_batches_alone(tmp_path):
    _, steps, others = run(tmp_path, lambda: bert(vocab_size=2**17), screen=False)
    assert (widths(steps), others) == ({WIDTH}, [])


@pytest.mark.parametrize("budget", [0.3, 0.7, 0.9])
def test_the_check_stays_within_a_budget(tmp_path, budget):
    assert run(tmp_path, bert, budget=budget)[0].pdd_history.cost <= budget * 1600


def test_a_run_resumes_with_the_widths_that_it_had(tmp_path):
    whole = run(tmp_path, bert, save_strategy="steps", save_steps=23)[0]
    for step in (23, 46, 92):
        settings = {"num_train_epochs": 1, "learning_rate": 0.01, "data": [*map(padded, texts())]}
        resumed = build(tmp_path / "again", PDDConfig(screen=True), model=bert(), **settings)
        resumed.train(resume_from_checkpoint=str(tmp_path / f"checkpoint-{step}"))
        assert same_weights(resumed, whole)
        assert resumed.pdd_history.screened == whole.pdd_history.screened


@pytest.mark.parametrize(
    ("family", "config", "trims"),
    [
        *((name, {}, True) for name in ("roberta", "distilbert", "deberta-v2", "modernbert", "gpt2", "llama")),
        ("big_bird", {"block_size": 4, "num_random_blocks": 3}, False),
        ("reformer", REFORMER, False),
    ],
)
def test_transformers_own_models(tmp_path, family, config, trims):
    def model():
        settings = transformers.AutoConfig.for_model(family, **BERT | {"pad_token_id": 0} | config)
        return transformers.AutoModelForSequenceClassification.from_config(settings)

    trainer, steps, _ = run(tmp_path, model, data=[*map(padded, texts(400))])
    assert trainer.pdd_history.screened > 300
    assert (min(widths(steps)) < WIDTH) == trims


@pytest.mark.parametrize("seed", range(20))
def test_trimming_removes_padding_alone(seed):
    generator = torch.Generator().manual_seed(seed)
    inputs, targets = (torch.arange(40) < torch.randint(1, 41, (2, 1), generator=generator) for _ in range(2))
    labels = torch.randint(1000, (2, 40), generator=generator).where(targets, -100)
    batch = {"input_ids": inputs.long(), "attention_mask": inputs, "labels": labels, "weights": torch.ones(2)}
    batch, width = transformers.BatchEncoding(batch), -(-int(inputs.sum(1).max()) // 8) * 8
    assert needed_width(batch, 2, ["labels"]) == (None if width == 40 or targets[:, width:].any() else width)
    result = trimmed(batch, width)
    assert batch["attention_mask"] is inputs
    assert result["attention_mask"].equal(inputs[:, :width])
    assert result["labels"].equal(labels[:, :width])
    assert result["weights"].equal(batch["weights"])


def test_padding_stays_on_the_left_and_where_it_has_labels():
    ids = (torch.arange(40)[None] < 9).long()
    batch = {"input_ids": ids, "attention_mask": ids}
    assert needed_width(batch, 1, ["labels"]) == 16
    assert needed_width(batch | {"labels": ids}, 1, ["labels"]) is None
    assert needed_width({name: value.flip(1) for name, value in batch.items()}, 1, ["labels"]) is None


def test_rows_with_choices_of_several_lengths_are_screened(tmp_path):
    def collate(rows):
        batch = pad_all([{"input_ids": ids, "labels": 0} for row in rows for ids in row["input_ids"]])
        choices = {name: batch[name].view(len(rows), 2, WIDTH) for name in ("input_ids", "attention_mask")}
        return choices | {"labels": torch.tensor([row["labels"] for row in rows])}

    rows = [{"input_ids": [[1], [2, 2]], "attention_mask": [[1], [1, 1]], "labels": 1}] * 100
    settings = {"model": bert(transformers.BertForMultipleChoice), "extra": {"data_collator": collate}}
    assert trained(tmp_path, PDDConfig(screen=True), data=rows, num_train_epochs=1, **settings).pdd_history.screened


def test_rows_that_are_not_text_cost_one_exchange_between_processes_in_all(tmp_path):
    with mock.patch.object(trim, "gather", wraps=trim.gather) as gather:
        trainer = trained(tmp_path, PDDConfig(screen=True), num_train_epochs=5)
    assert trainer.pdd_history.screened and gather.call_count == 1
