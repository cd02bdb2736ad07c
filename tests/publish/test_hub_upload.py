"""The real client against the stand-in: what goes up, what never does, and what a failure leaves."""

import shutil
from pathlib import Path

import pytest
import torch
import yaml
from huggingface_hub import ModelCard, snapshot_download
from huggingface_hub.errors import HfHubHTTPError
from small_runs import NAMES, TEXTS, text_model, text_trainer, trained
from stand_in_hub import READ_TOKEN, TOKEN, StoredRepo
from transformers import AutoModelForSequenceClassification, Trainer, TrainerCallback, pipeline

from hf_pdd import PDDConfig, PDDTrainer
from hf_pdd.cli import main

REPO = "alice/pets"
PUSH = {"push_to_hub": True, "hub_model_id": REPO}
STRAY = b"nobody else may read this"


def test_pushed_model_loads_and_predicts_the_same(hub, tmp_path):
    trainer = trained(tmp_path, hub_model_id="pets")
    expected = torch.tensor(trainer.predict(trainer.eval_dataset).predictions[: len(TEXTS)]).softmax(-1)
    assert not hub.requests

    trainer.push_to_hub()

    answers = pipeline("text-classification", model=REPO, device="cpu")(TEXTS)
    assert [answer["label"] for answer in answers] == [NAMES[c] for c in expected.argmax(-1)]
    assert [answer["score"] for answer in answers] == pytest.approx(expected.amax(-1).tolist(), abs=1e-5)
    assert f'model="{REPO}"' in ModelCard.load(REPO).text
    assert {"figures/datapoints.png", "pdd_history.json"} <= set(hub.repos[REPO].files)


@pytest.mark.parametrize(
    ("strategy", "folders"),
    [
        ("end", set()),
        ("every_save", set()),
        ("checkpoint", {"last-checkpoint"}),
        ("all_checkpoints", {"checkpoint-3", "checkpoint-6"}),
    ],
)
def test_neither_token_nor_stray_files_leave(hub, tmp_path, monkeypatch, strategy, folders):
    monkeypatch.delenv("HF_TOKEN")
    for name in (".env", "train.csv", "settings.yaml", "data/rows.json", "figures/rows.png", "checkpoint-3/notes.txt"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(STRAY)
    saving = {"save_strategy": "steps", "save_steps": 3, "num_train_epochs": 2, "hub_always_push": True}
    observe = {"pdd_config": PDDConfig(rule="none")}
    trainer = trained(tmp_path, **PUSH, **saving, hub_strategy=strategy, hub_token=TOKEN, trainer_kwargs=observe)
    assert bool(hub.commits) == (strategy != "end")
    trainer.save_model()

    files = hub.repos[REPO].files
    assert {"model.safetensors", "training_args.bin", "tokenizer.json", "README.md"} <= set(files)
    assert {name.split("/")[0] for name in files if "/" in name} == folders | {"figures"}
    assert [name for name, data in hub.uploaded() if STRAY in data or TOKEN.encode() in data] == []
    assert [path for path in tmp_path.rglob("*") if path.is_file() and TOKEN.encode() in path.read_bytes()] == []
    assert trainer.args.hub_token == TOKEN
    assert not list(tmp_path.glob(".pdd_upload*"))


def test_a_recipes_settings_go_up_redacted(hub, tmp_path):
    settings = {"dataset": str(tmp_path), "hub_token": TOKEN, "learning_rate": 0.02}
    (tmp_path / "settings.yaml").write_text(yaml.safe_dump(settings))
    trained(tmp_path, **PUSH).push_to_hub(command=["hf-pdd", "train", "x", "--config", str(tmp_path / "my.yaml")])
    files = hub.repos[REPO].files
    assert yaml.safe_load(files["settings.yaml"]) == {"dataset": "path/to/dataset", "learning_rate": 0.02}
    assert b"hf-pdd train x --config settings.yaml" in files["README.md"]


def test_a_token_in_the_runs_own_file_stops_the_upload(hub, tmp_path):
    trainer = trained(tmp_path, **PUSH)
    trainer.model.config.note = TOKEN
    with pytest.raises(ValueError, match=r"config\.json holds your Hugging Face token"):
        trainer.push_to_hub()
    assert not hub.commits


@pytest.mark.parametrize("exists", [False, True])
@pytest.mark.parametrize(("token", "cause"), [(None, "none was found"), ("hf_wrong", "401"), (READ_TOKEN, "403")])
def test_bad_credentials_show_before_training(hub, tmp_path, monkeypatch, token, cause, exists):
    monkeypatch.delenv("HF_TOKEN")
    if exists:
        hub.repos[REPO] = StoredRepo()
    with pytest.raises(PermissionError, match=f"{cause}.*hf auth login"):
        text_trainer(tmp_path, **PUSH, hub_token=token)


def test_private_is_honoured_or_refused(hub, tmp_path):
    text_trainer(tmp_path, **PUSH, hub_private_repo=True)
    assert hub.repos[REPO].private
    hub.repos[REPO].private = False
    with pytest.raises(ValueError, match="exists and is public"):
        text_trainer(tmp_path, **PUSH, hub_private_repo=True)


def test_a_revision_gets_its_own_branch(hub, tmp_path):
    job = trained(tmp_path, **PUSH, hub_revision="trial").push_to_hub(blocking=False)
    assert REPO in job.result().commit_url
    assert "model.safetensors" in hub.repos[REPO].branches["trial"]
    assert not hub.repos[REPO].files


def test_random_state_of_another_process_goes_up_with_the_checkpoint_only(hub, tmp_path):
    class Overtaken(PDDTrainer):
        def _save(self, output_dir=None, state_dict=None):
            super()._save(output_dir, state_dict)
            torch.save({}, f"{output_dir}/rng_state_1.pth")

    trained(tmp_path, cls=Overtaken, **PUSH, save_strategy="epoch", num_train_epochs=1, hub_strategy="checkpoint")
    assert [name for name in hub.repos[REPO].files if "state_1" in name] == ["last-checkpoint/rng_state_1.pth"]


def test_other_processes_do_not_push(hub, tmp_path):
    class SecondProcess(PDDTrainer):
        def is_world_process_zero(self):
            return False

    assert trained(tmp_path, cls=SecondProcess, **PUSH, save_strategy="epoch").push_to_hub() is None
    assert not hub.requests


@pytest.mark.parametrize("failing", ["repos/create", "PUT /blobs", "/commit/"])
def test_a_failed_upload_is_retried_from_the_command_line(hub, tmp_path, capsys, failing):
    (tmp_path / ".env").write_bytes(STRAY)
    trainer = trained(tmp_path, hub_model_id=REPO, hub_private_repo=True)
    hub.fail = failing
    with pytest.raises((HfHubHTTPError, RuntimeError), match=f"hf-pdd push {tmp_path} --repo {REPO}"):
        trainer.push_to_hub()
    with pytest.raises(SystemExit, match="hf-pdd: error"):
        main(["push", str(tmp_path), "--repo", "alice/again"])
    assert not hub.commits

    hub.fail = None
    main(["push", str(tmp_path), "--repo", "alice/again"])

    assert "alice/again/commit/" in capsys.readouterr().out
    assert hub.repos["alice/again"].private
    assert ".env" not in hub.repos["alice/again"].files
    assert 'model="alice/again"' in ModelCard.load("alice/again").text
    loaded = AutoModelForSequenceClassification.from_pretrained("alice/again")
    torch.testing.assert_close(loaded.state_dict(), trainer.model.state_dict())


def test_a_failed_checkpoint_upload_is_reported_and_training_goes_on(hub, tmp_path):
    hub.fail = "/commit/"
    with pytest.warns(UserWarning, match="hf-pdd push .*checkpoint-"):
        trainer = trained(tmp_path, **PUSH, save_strategy="epoch")
    assert trainer.pdd_history.finished

    hub.fail = None
    last = tmp_path / f"checkpoint-{trainer.state.global_step}"
    with pytest.warns(UserWarning, match=f"{last.name} is pushed"):
        main(["push", str(tmp_path), "--repo", REPO])
    assert "What PDD did" in ModelCard.load(REPO).text
    assert hub.repos[REPO].files["model.safetensors"] == (last / "model.safetensors").read_bytes()


def test_weights_saved_after_the_card_are_pushed_with_their_own_results(hub, tmp_path):
    with pytest.raises(SystemExit, match="holds no model"):
        main(["push", str(tmp_path), "--repo", REPO])
    trainer = text_trainer(tmp_path)
    trainer.evaluate()
    trainer.create_model_card(license="mit")
    trainer.train()
    loss = trainer.evaluate()["eval_loss"]
    trainer.save_model()
    main(["push", str(tmp_path), "--repo", REPO])
    data = ModelCard.load(REPO).data
    assert (data.license, data.eval_results[0].metric_value) == ("mit", loss)


def test_a_slow_upload_survives_rotation_and_the_last_checkpoint_follows(hub, tmp_path):
    class OpenAtTheEnd(TrainerCallback):
        def on_train_end(self, *args, **kwargs):
            hub.accepting_commits.set()

    hub.accepting_commits.clear()
    saving = {"save_strategy": "epoch", "save_total_limit": 1, "hub_strategy": "checkpoint"}
    trainer = trained(tmp_path, **PUSH, **saving, trainer_kwargs={"callbacks": [OpenAtTheEnd()]})

    first, last = hub.commits
    assert b"had not finished" in first["README.md"] and b"had not finished" not in last["README.md"]
    weights = (tmp_path / f"checkpoint-{trainer.state.global_step}" / "model.safetensors").read_bytes()
    assert last["last-checkpoint/model.safetensors"] == last["model.safetensors"] == weights


def test_a_pushed_checkpoint_resumes_from_its_download(hub, tmp_path):
    class Crash(TrainerCallback):
        def on_save(self, args, state, control, **kwargs):
            raise KeyboardInterrupt

    saving = {"save_strategy": "steps", "save_steps": 4, "num_train_epochs": 5}
    whole = trained(tmp_path / "whole", **saving)
    cut = text_trainer(
        tmp_path / "cut", **PUSH, **saving, hub_strategy="checkpoint", trainer_kwargs={"callbacks": [Crash()]}
    )
    with pytest.raises(KeyboardInterrupt):
        cut.train()
    cut.push_in_progress.wait_until_done()
    shutil.rmtree(tmp_path / "cut")

    snapshot_download(REPO, allow_patterns="last-checkpoint/*", local_dir=tmp_path / "download")
    resumed = text_trainer(tmp_path / "resumed", **saving)
    resumed.train(resume_from_checkpoint=str(tmp_path / "download" / "last-checkpoint"))

    assert resumed.pdd_history == whole.pdd_history
    torch.testing.assert_close(resumed.model.state_dict(), whole.model.state_dict(), rtol=0, atol=0)


def test_a_card_edited_on_the_hub_is_kept(hub, tmp_path):
    files = hub.repos.setdefault(REPO, StoredRepo()).files
    files["README.md"] = b"---\nlicense: mit\n---\n"
    trainer = trained(tmp_path, **PUSH)
    trainer.push_to_hub()
    assert b"license: mit" in files["README.md"] and b"What PDD did" in files["README.md"]
    trainer.push_to_hub()
    assert b"license: mit" in files["README.md"]

    edited = files["README.md"] = files["README.md"].replace(b"## Results", b"My words.\n\n## Results")
    with pytest.warns(UserWarning, match="has been edited"):
        trainer.push_to_hub()
    assert files["README.md"] == edited
    assert b"What PDD did" in files["README.generated.md"]


class Theirs(Trainer):
    def save_model(self, output_dir=None, _internal_call=False):
        super().save_model(output_dir, _internal_call)
        torch.save(self.args, f"{output_dir or self.args.output_dir}/their_args.bin")
        with open(f"{self.args.output_dir}/log.txt", "ab") as log:
            log.write(STRAY)

    def _save(self, output_dir=None, state_dict=None):
        super()._save(output_dir, state_dict)
        torch.save(torch.ones(1), f"{output_dir or self.args.output_dir}/their_head.pt")

    def create_model_card(self, their_words="Their words."):
        with open(f"{self.args.output_dir}/README.md", "w") as card:
            card.write(f"---\ntags: [theirs]\n---\n{their_words}\n")


@pytest.mark.parametrize("bases", [(PDDTrainer, Theirs), (Theirs, PDDTrainer)])
def test_another_trainers_saving_still_runs(hub, tmp_path, bases, recwarn):
    (tmp_path / "log.txt").write_bytes(STRAY)
    trainer = trained(tmp_path, cls=type("Both", bases, {}), hub_model_id=REPO, hub_token=TOKEN)
    trainer.save_model()
    for _ in range(2):
        trainer.push_to_hub(their_words="Other words.")

    files = hub.repos[REPO].files
    assert {"their_args.bin", "their_head.pt"} <= set(files)
    assert [name for name, data in hub.uploaded() if STRAY in data or TOKEN.encode() in data] == []
    assert files["README.md"].count(b"Other words.") == 1
    assert files["README.md"].count(b"What PDD did") == (bases[0] is PDDTrainer)
    assert not [warning for warning in recwarn if "edited" in str(warning.message)]


@pytest.mark.parametrize("agrees", [False, True])
@pytest.mark.parametrize("first", [False, True])
def test_another_trainers_push_runs_and_decides(hub, tmp_path, first, agrees):
    class Deciding(Trainer):
        def push_to_hub(self, reason, **kwargs):
            return super().push_to_hub(reason, **kwargs) if agrees else "declined"

    (tmp_path / "log.txt").write_bytes(STRAY)
    stock, bases = Trainer.push_to_hub, (Deciding, PDDTrainer) if first else (PDDTrainer, Deciding)
    answer = trained(tmp_path, cls=type("Both", bases, {}), hub_model_id=REPO).push_to_hub("A reason")
    assert (answer != "declined") == ("model.safetensors" in dict(hub.uploaded())) == agrees
    assert "log.txt" not in dict(hub.uploaded())
    assert Trainer.push_to_hub is stock


@pytest.mark.parametrize("name", ["Oxford Pets", "café & thé"])
def test_a_data_sets_name_need_not_be_an_id(hub, tmp_path, name):
    trained(tmp_path, hub_model_id=REPO, eval_strategy="epoch").push_to_hub(dataset=name)
    card = ModelCard.load(REPO)
    assert card.data.eval_results[0].dataset_name == name
    card.data.eval_results[0].dataset_type = name
    with pytest.raises(ValueError, match="fails to match"):
        card.validate()


def test_a_card_that_a_save_writes_is_not_taken_for_an_edit(tmp_path, recwarn):
    class WritesCards(Theirs):
        def _save(self, output_dir=None, state_dict=None):
            super()._save(output_dir, state_dict)
            Theirs.create_model_card(self)

    trainer = trained(tmp_path, cls=type("Both", (PDDTrainer, WritesCards), {}))
    trainer.save_model()
    trainer.create_model_card()
    assert [path.name for path in tmp_path.glob("README*")] == ["README.md"]
    assert "What PDD did" in (tmp_path / "README.md").read_text()
    assert not [warning for warning in recwarn if "edited" in str(warning.message)]
    (tmp_path / "README.md").write_text("My words.")
    trainer.save_model()
    assert (tmp_path / "README.md").read_text() == "My words."


def test_an_earlier_runs_weights_stay_behind(hub, tmp_path):
    from peft import LoraConfig, PeftModel, get_peft_model

    trained(tmp_path).save_model()
    base = text_model()
    base.config._name_or_path = str(tmp_path)
    lora = LoraConfig(task_type="SEQ_CLS", r=2, target_modules=["query"])
    trainer = trained(tmp_path, model=get_peft_model(base, lora), **PUSH)
    trainer.push_to_hub()
    trainer.push_to_hub()

    files = hub.repos[REPO].files
    assert "model.safetensors" not in files and "README.generated.md" not in files
    assert ModelCard.load(REPO).data.library_name == "peft"
    assert str(tmp_path).encode() not in files["README.md"]
    inputs = torch.tensor(trainer.eval_dataset["input_ids"][:3])
    loaded = PeftModel.from_pretrained(text_model(), REPO).eval()
    torch.testing.assert_close(loaded(input_ids=inputs).logits, trainer.model.eval()(input_ids=inputs).logits)


class SavesAlone(PDDTrainer):
    def save_model(self, output_dir=None, _internal_call=False):
        self._save(output_dir)
        Path(output_dir or self.args.output_dir, "head.json").write_text("{}")


def test_a_save_model_without_super_is_pushed_whole_and_saves_no_token(hub, tmp_path):
    trained(tmp_path, cls=SavesAlone, save_strategy="epoch", hub_token=TOKEN, **PUSH)
    assert {"model.safetensors", "head.json"} <= set(hub.repos[REPO].files)
    saved = list(tmp_path.rglob("training_args.bin"))
    assert saved
    assert not [path for path in saved if TOKEN.encode() in path.read_bytes()]


@pytest.mark.parametrize(
    "metadata",
    [
        "license: Apache 2",
        "datasets: [null]",
        "base_model: ../local/model",
        "model-index: [{name: a, results: [{task: {type: b}, metrics: [{type: c, value: 1}]}]}]",
    ],
)
def test_the_stand_in_refuses_bad_metadata(hub, tmp_path, metadata):
    (tmp_path / "README.md").write_text(f"---\n{metadata}\n---\nMine.")
    with pytest.warns(UserWarning, match="edited"), pytest.raises(ValueError, match="fails to match"):
        text_trainer(tmp_path, hub_model_id=REPO).push_to_hub()


def test_a_later_push_sends_a_subclasss_files_and_none_that_appeared_meanwhile(hub, tmp_path):
    class Logs(SavesAlone):
        def _save(self, *args):
            (tmp_path / "rows.csv").write_bytes(STRAY)
            super()._save(*args)

    trained(tmp_path, cls=Logs).save_model()
    main(["push", str(tmp_path), "--repo", REPO])
    assert "head.json" in hub.repos[REPO].files and "rows.csv" not in hub.repos[REPO].files


def test_a_save_that_fails_leaves_the_earlier_model_whole(tmp_path):
    trainer = trained(tmp_path)
    trainer.save_model()
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    trainer.train()
    trainer.processing_class = object()
    with pytest.raises(AttributeError):
        trainer.save_model()
    after = {path: path.read_bytes() for path in tmp_path.iterdir()}
    assert {path.name for path in before | after if before.get(path) != after.get(path)} <= {"pdd_history.json"}
