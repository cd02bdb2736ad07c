import re

import pytest
import torch
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt
from small_runs import history_of, text_model, text_trainer, trained
from transformers import AutoConfig, AutoModelForSequenceClassification

from hf_pdd import PDDConfig
from hf_pdd.publish.secrets import public_command


def card_of(trainer, **options):
    trainer.create_model_card(**options)
    return ModelCard.load(f"{trainer.args.output_dir}/README.md")


def results_of(card):
    return {result.metric_type: result.metric_value for result in card.data.eval_results or []}


def test_metadata_and_body(tmp_path):
    trainer = trained(tmp_path, trainer_kwargs={"pdd_config": PDDConfig.paper(threshold=0.7)})
    metrics = trainer.evaluate()
    card = card_of(trainer, license="mit", dataset="Pets", dataset_tags="alice/pets", finetuned_from="bob/bert")

    metadata = card.data.to_dict()
    del metadata["model-index"]
    assert metadata == {
        "base_model": "bob/bert",
        "datasets": ["alice/pets"],
        "library_name": "transformers",
        "license": "mit",
        "pipeline_tag": "text-classification",
        "tags": ["pdd"],
    }
    assert results_of(card) == {"accuracy": metrics["eval_accuracy"], "loss": metrics["eval_loss"]}
    assert "108 datapoints in 3 rounds, against 108" in card.text
    assert "| threshold | 0.7 |" in card.text
    images = re.findall(r"!\[.*\]\((.*)\)", card.text)
    assert len(images) == 3 and all((tmp_path / image).is_file() for image in images)
    assert card_of(trainer).content == card.content, "a later card remembers the arguments"


def test_nothing_local_empty_or_invented(tmp_path):
    model = text_model()
    model.save_pretrained(tmp_path / "base")
    trainer = trained(tmp_path, model=type(model).from_pretrained(tmp_path / "base"))
    trainer.evaluate()
    data = str(tmp_path / "data" / "pets")
    command = ["/venv/bin/hf-pdd", "train", "text", "--dataset", data, "--hub_token", "sesame"]
    command += ["--push_to_hub", "true", "--hub_model_id=alice/pets"]
    content = card_of(trainer, dataset=data, dataset_tags=data, command=command).content
    assert "hf-pdd train text --dataset path/to/dataset\n" in content
    for absent in (str(tmp_path.parent), "/venv", "sesame", "null", "None", "base_model", "fine-tuned", "datasets:"):
        assert absent not in content


def test_only_loaded_weights_have_a_base_model(hub, tmp_path):
    text_trainer(tmp_path, hub_model_id="alice/base").push_to_hub()
    loaded = AutoModelForSequenceClassification.from_pretrained("alice/base")
    scratch = AutoModelForSequenceClassification.from_config(AutoConfig.from_pretrained("alice/base"))
    assert card_of(text_trainer(tmp_path, model=loaded)).data.base_model == "alice/base"
    assert card_of(text_trainer(tmp_path, model=scratch)).data.base_model is None


def test_results_are_those_of_the_saved_weights(tmp_path):
    evaluating = {"eval_strategy": "epoch", "save_strategy": "epoch"}
    # Asking for the highest loss makes an early checkpoint the best.
    worst = {"load_best_model_at_end": True, "metric_for_best_model": "loss", "greater_is_better": True}
    trainer = trained(tmp_path, **evaluating, **worst, num_train_epochs=6)
    losses = [entry["eval_loss"] for entry in trainer.state.log_history if "eval_loss" in entry]
    assert max(losses) != losses[-1]
    assert results_of(card_of(trainer))["loss"] == max(losses) == trainer.evaluate()["eval_loss"]


def test_an_evaluation_of_other_weights_is_not_reported(tmp_path):
    trainer = trained(tmp_path)
    trainer.evaluate()
    trainer.train()
    trainer.state.log_history.insert(0, {"eval_loss": 0.1, "step": 1})
    card = card_of(trainer)
    assert not results_of(card) and "No evaluation" in card.text


def test_class_names_stay_text(tmp_path):
    names = [
        *("a|b", "<script>alert(1)</script>", "[x](http://a.b)", "**b**", "`c`", "$$\\frac$$", "{{ 7*7 }}"),
        *("www.a.b", "&amp; \\| _x_", "line\n\n# break"),
    ]
    trainer = text_trainer(tmp_path)
    trainer.pdd_history = history_of([[0.5] * 10], [4] * 10, names=names)
    tokens = MarkdownIt("commonmark").enable("table").parse(card_of(trainer).text)
    cells = [tokens[i + 2].children for i, token in enumerate(tokens) if token.type == "tr_open"]
    assert {child.type for cell in cells for child in cell} == {"text", "code_inline"}
    assert ["".join(child.content for child in cell) for cell in cells[1:11]] == [n.replace("\n", " ") for n in names]


def test_a_thousand_classes_make_a_short_card(tmp_path):
    trainer = text_trainer(tmp_path)
    trainer.pdd_history = history_of([[1 - c / 1000 for c in range(1000)]] * 90, [50] * 999 + [0])
    text = card_of(trainer).text
    assert re.findall(r"\| class (\d+) ", text) == [str(c) for c in range(998, 988, -1)]
    assert len(text.splitlines()) < 100


def test_an_edited_card_is_kept(tmp_path):
    trainer = text_trainer(tmp_path)
    path = tmp_path / "README.md"
    card_of(trainer)
    assert card_of(trainer, license="mit").data.license == "mit"
    path.write_text(edited := path.read_text().replace("license: mit", "license: other"))
    with pytest.warns(UserWarning, match="has been edited"):
        trainer.create_model_card(license="apache-2.0")
    assert path.read_text() == edited
    assert ModelCard.load(tmp_path / "README.generated.md").data.license == "apache-2.0"


def test_a_plain_module_with_its_own_optimizer(tmp_path):
    class Bag(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.bag = torch.nn.EmbeddingBag(11, 3)

        def forward(self, input_ids, labels, **unused):
            logits = self.bag(input_ids)
            return {"loss": torch.nn.functional.cross_entropy(logits, labels), "logits": logits}

    model = Bag()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.9)
    trainer = trained(tmp_path, model=model, trainer_kwargs={"optimizers": (optimizer, None)})
    trainer.save_model()
    card = card_of(trainer)
    assert card.data.library_name == "pytorch"
    for present in ("load_model(", "| optimizer | SGD |", "`learning_rate` | 0.5 |", "| momentum | 0.9 |", "feline"):
        assert present in card.text


@pytest.mark.parametrize(
    ("given", "published"),
    [
        ("run --hub_token abc --seed 1", "run --seed 1"),
        ("run --hub-token=abc --seed=1", "run --seed 1"),
        ("run --run_name hf_" + "a" * 34, "run"),
        ("run --pad_token x --report_to none", "run --pad_token x --report_to none"),
        ("/home/a/recipes/x.py --model org/net --dataset=~/x", "x.py --model org/net --dataset path/to/dataset"),
        (
            "run --dataset here --split here --output_dir o",
            "run --dataset path/to/dataset --split here --output_dir path/to/output_dir",
        ),
        (r"C:\a\x.py --model D:\nets\b", "x.py --model path/to/model"),
        ("run --dataset https://a:pw@b.c/d.csv?key=e", "run --dataset path/to/dataset"),
        ('run --extra {"file":"/home/a/b"}', "run --extra path/to/extra"),
        ('run --extra {"rate":0.1} --flip --push_to_hub --seeds 1 2', 'run --extra {"rate":0.1} --flip --seeds 1 2'),
    ],
)
def test_public_command(tmp_path, monkeypatch, given, published):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "here").mkdir()
    assert public_command(given.split()) == published.split()
