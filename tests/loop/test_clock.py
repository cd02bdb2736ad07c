"""The run has Trainer's steps, whatever it drops; and a plain loop gets the same rule."""

import copy

import pytest
import torch
from torch.utils.data import DataLoader
from toys import INTERVALS, Events, Net, Spy, blobs, build, flat, scripted, trained, trainer_and_loop, weights_of
from transformers import Trainer, TrainerCallback, default_data_collator

from hf_pdd import Engine, PDDConfig, PDDTrainer

DATA = blobs(700, spread=0.4)
CONFIGS = {
    "default": PDDConfig,
    "screening": lambda: PDDConfig(screen=True),
    "own rule": lambda: scripted(range(100), range(3)),
    "budget": lambda: PDDConfig(budget=0.3),
    "paper": lambda: PDDConfig.paper(warmup_rounds=0),
}


@pytest.mark.parametrize("settings", [{}, {"gradient_accumulation_steps": 3}, {"max_steps": 161}], ids=str)
@pytest.mark.parametrize("name", CONFIGS)
def test_a_callback_sees_what_it_sees_under_trainer(tmp_path, name, settings):
    def run(folder, **kwargs):
        extra = {"eval_dataset": blobs(20)}
        trainer = build(
            tmp_path / folder, data=DATA, extra=extra, num_train_epochs=5, **INTERVALS, **settings, **kwargs
        )
        seen = Events(trainer).seen
        trainer.train()
        if name == "paper":  # after its stop there are no gradients for this event to be about
            seen = [event for event in seen if event[0] != "on_pre_optimizer_step"]
        return trainer, seen, sorted(path.name for path in (tmp_path / folder).glob("checkpoint-*"))

    trainer, *ours = run("ours", config=CONFIGS[name]())
    assert ours == list(run("theirs", cls=Trainer)[1:])
    assert trainer.pdd_history.datapoints < 0.8 * trainer.pdd_history.full_datapoints


def test_an_idle_step_does_no_work_and_logs_the_real_steps_values(tmp_path):
    trainer = build(tmp_path, scripted(range(32)), num_train_epochs=2, logging_steps=1, weight_decay=0.1)
    spy, weights, gradients = Spy(trainer), [], []

    class Note(TrainerCallback):
        def on_pre_optimizer_step(self, *args, model, **kwargs):
            gradients.append(model.head.weight.grad.norm().item())

        def on_step_end(self, *args, model, **kwargs):
            weights.append(flat(copy.deepcopy(model)))

    trainer.add_callback(Note())
    trainer.train()
    assert len(spy.rounds[1]) == 2
    assert [not torch.equal(weights[step], weights[step - 1]) for step in range(8, 16)] == [
        True,
        False,
        False,
        False,
    ] * 2
    for values in ([entry[key] for entry in trainer.state.log_history[:16]] for key in ("loss", "grad_norm")):
        assert values[8:] == pytest.approx([values[8]] * 4 + [values[12]] * 4)
        assert min(values) > 0
    assert len(set(gradients)) == 10
    assert all(parameter.grad is None for parameter in trainer.model.parameters())


def test_tokens_and_operations_are_counted_for_real_batches_only(tmp_path):
    model = Net()
    model.main_input_name, model.num_parameters = "x", lambda **_: 10
    settings = {"num_train_epochs": 2, "include_num_input_tokens_seen": "all", "gradient_accumulation_steps": 3}
    state = trained(tmp_path, scripted(range(64)), model=model, **settings).state
    assert (state.num_input_tokens_seen, state.total_flos) == (5 * 184, 6 * 10 * 5 * 184)


def test_an_evaluation_with_the_prefix_train_is_left_alone(tmp_path):
    found = []

    class OnTrain(TrainerCallback):
        def on_epoch_end(self, *args, **kwargs):
            found.append(trainer.evaluate(DATA, metric_key_prefix="train"))

    settings = {"eval_strategy": "epoch", "save_strategy": "epoch", "load_best_model_at_end": True}
    extra = {"callbacks": [OnTrain()], "eval_dataset": blobs(20)}
    trainer = build(tmp_path, data=DATA, extra=extra, num_train_epochs=2, **settings)
    trainer.train()
    assert [m["train_samples_per_second"] * m["train_runtime"] for m in found] == pytest.approx([700] * 2, rel=0.02)
    assert not [key for metrics in found for key in metrics if "pdd" in key]
    trainer.evaluate(blobs(20), metric_key_prefix="test")
    trainer.evaluate(DATA, metric_key_prefix="train")
    trainer.create_model_card()
    assert "Test loss" in (tmp_path / "README.md").read_text()


def test_training_batches_have_trainers_sizes(tmp_path):
    """Each new size would be compiled anew."""
    trainer = build(tmp_path, data=DATA, num_train_epochs=10)
    spy = Spy(trainer)
    trainer.train()
    assert len({len(batches) for batches in spy.rounds}) > 2
    assert {len(rows) for batches in spy.rounds for rows, _ in batches} <= {16, 700 % 16}


@pytest.mark.parametrize("accumulation", [1, 2])
@pytest.mark.parametrize("name", ["default", "screening", "paper"])
def test_a_plain_loop_ends_on_the_trainers_weights(tmp_path, name, accumulation):
    trainer, model = trainer_and_loop(tmp_path, CONFIGS[name](), accumulation)
    assert torch.equal(flat(model), weights_of(trainer))


def test_a_plain_loop_resumes_from_the_middle_of_a_window(tmp_path):
    def run(saved=None):
        model, loader = Net(), DataLoader(DATA, 16, shuffle=True, collate_fn=default_data_collator)
        optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
        engine = Engine(model, loader, lambda model, batch: model(**batch)["loss"], 3, PDDConfig(screen=True))
        kept, count = None, 0
        if saved:
            model.load_state_dict(saved[0])
            optimizer.load_state_dict(saved[1])
            engine.load(tmp_path)
        for _ in engine.epochs():
            for step in engine.steps():
                for batch in step:
                    engine.backward(batch)
                    engine.step(optimizer)
                    optimizer.zero_grad()
                if (count := count + 1) == 50 and not saved:
                    kept = copy.deepcopy((model.state_dict(), optimizer.state_dict()))
                    engine.save(tmp_path)
        return flat(model), engine.history, kept

    weights, history, saved = run()
    resumed, resumed_history, _ = run(saved)
    assert torch.equal(resumed, weights)
    assert resumed_history == history


def test_a_plain_loop_takes_several_optimizers_and_labels_at_any_index():
    x, labels = torch.tensor([row["x"] for row in DATA]), torch.arange(700) % 3

    def run(make):
        model, loader = Net(), DataLoader(torch.utils.data.TensorDataset(x, labels, labels * 0), 16)
        engine = Engine(model, loader, lambda model, batch: model(*batch[:2])["loss"], 3, label_names=[1])
        optimizers = make(model)
        for step in (step for _ in range(3) for step in engine.steps() if step):
            engine.backward(*step)
            for optimizer in optimizers:
                engine.step(optimizer)
            model.zero_grad()
        assert engine.history.class_sizes == [234, 233, 233]
        assert engine.history.datapoints < 1800
        return flat(model)

    def adam(module):
        return torch.optim.AdamW(module.parameters(), 0.05)

    assert torch.equal(run(lambda model: [adam(model)]), run(lambda model: [adam(model.body), adam(model.head)]))
    assert run(lambda model: [adam(model.body), torch.optim.Adafactor(model.head.parameters())]).isfinite().all()


@pytest.mark.parametrize(
    ("calls", "message"),
    [
        (0, r"in place of loss\.backward"),
        (1, r"in place of optimizer\.step"),
        (2, "once for each batch"),
    ],
)
def test_a_plain_loop_that_goes_round_the_engine_stops_at_its_first_step(calls, message):
    loader = DataLoader(DATA, 16, collate_fn=default_data_collator)
    engine = Engine(Net(), loader, lambda model, batch: model(**batch)["loss"], 1)
    steps = engine.steps()
    (batch,) = next(steps)
    with pytest.raises(RuntimeError, match=message):
        for _ in range(calls):
            engine.backward(batch)
        next(steps)


@pytest.mark.parametrize(("length", "steps"), [({"epochs": 2}, [44, 44]), ({"max_steps": 50}, [44, 6])])
def test_a_plain_loop_cannot_outrun_its_engine(length, steps):
    model, loader = Net(), DataLoader(DATA, 16, collate_fn=default_data_collator)
    engine, taken = Engine(model, loader, lambda model, batch: model(**batch)["loss"], **length), []
    for epoch in engine.epochs():
        taken.append(0)
        for step in engine.steps():
            taken[epoch] += 1
            for batch in step:
                engine.backward(batch)
                engine.step(torch.optim.SGD(model.parameters(), 0))
    assert taken == steps
    assert engine.total_steps == sum(steps)
    assert not engine.epochs()
    with pytest.raises(RuntimeError, match=f"All {sum(steps)} steps have been taken"):
        next(engine.steps())


def test_an_engine_needs_the_runs_length():
    with pytest.raises(ValueError, match="as epochs or as max_steps"):
        Engine(Net(), DataLoader(DATA), None)


@pytest.mark.parametrize(("settings", "said"), [({}, True), ({"screen": True}, False), ({"budget": 0.5}, False)])
def test_the_first_line_says_when_a_small_model_cannot_save_in_the_first_epoch(tmp_path, capsys, settings, said):
    trained(tmp_path, PDDConfig(**settings), data=DATA, num_train_epochs=1)
    assert ("under a million parameters" in capsys.readouterr().out) == said


def test_an_engine_names_a_config_of_the_wrong_type():
    with pytest.raises(TypeError, match="config must be a PDDConfig, not a dict"):
        Engine(Net(), DataLoader(DATA), None, config={"budget": 0.3})


@pytest.mark.parametrize(
    ("config", "said"),
    [(PDDConfig.paper(), "%), 3/3 classes above 0.85; weakest"), (PDDConfig("none"), "%); weakest")],
)
def test_a_rounds_line_agrees_with_its_scores_while_nothing_is_dropped(tmp_path, capsys, config, said):
    trained(tmp_path, config, data=DATA, num_train_epochs=2)
    assert said in capsys.readouterr().out.partition("PDD round 2/2")[2]


def test_the_last_line_blames_screening_that_cost_most_of_the_saving(tmp_path, capsys):
    history = trained(tmp_path, PDDConfig(screen=True), data=blobs(2000, spread=0.9), num_train_epochs=1).pdd_history
    assert 0.8 < history.cost / history.full_datapoints < 1
    assert "its screening cost much of what it spared" in capsys.readouterr().out


@pytest.mark.parametrize("name", ["epochs", "accumulation", "max_steps"])
def test_an_engine_names_a_bad_count(name):
    with pytest.raises(ValueError, match=f"{name} must be a whole number above 0"):
        Engine(Net(), DataLoader(DATA), None, **{name: 0})


@pytest.mark.parametrize("lengths", [(40, 80, 120), (120, 80, 40)])
def test_a_sampler_that_changes_its_length_is_no_saving(tmp_path, lengths):
    class Curriculum(torch.utils.data.Sampler):
        epoch = 0

        def set_epoch(self, epoch):
            self.epoch = epoch

        def __len__(self):
            return lengths[self.epoch]

        def __iter__(self):
            return iter(range(len(self)))

    cls = type("Staged", (PDDTrainer,), {"_get_train_sampler": lambda *_: Curriculum()})
    history = trained(tmp_path, PDDConfig(rule="none"), cls=cls, num_train_epochs=3).pdd_history
    assert history.datapoints == history.full_datapoints == (40 + 48 + 48 if lengths[0] == 40 else 240)


@pytest.mark.parametrize(("epochs", "share"), [(3, 1 / 2), (5, 1 / 4)])
def test_every_row_comes_round_again_in_a_model_with_embeddings(tmp_path, epochs, share):
    def last_round(words):
        model = Net()
        model.words = words
        history = trained(tmp_path, model=model, data=blobs(2000, spread=0.45), num_train_epochs=epochs).pdd_history
        return history[-1].datapoints

    frozen, trainable = (last_round(torch.nn.Embedding(2, 2).requires_grad_(flag)) for flag in (False, True))
    assert last_round(None) < 2000 * share <= min(frozen, trainable)


def test_batch_norm_keeps_a_share_of_every_round_in_a_short_run(tmp_path):
    data = blobs(2000, spread=0.45)
    plain, normed = (trained(tmp_path, model=Net(norm=norm), data=data, num_train_epochs=3) for norm in (False, True))
    assert plain.pdd_history[-1].datapoints < 2000 / 3 <= normed.pdd_history[-1].datapoints
