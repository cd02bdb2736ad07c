"""What a run tells its user, `predict`, and the recipes and options beyond plain classification."""

import json
import logging
from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import soundfile
import torch
from hf_pdd.recipes import audio_classification, cifar10, completion, multi_label_classification, text_classification
from hf_pdd.recipes import token_classification as tokens
from PIL import Image
from sklearn import metrics
from task_cases import llama, tokenizer
from tiny_data import TINY, WORDS, read_json, write_bert
from transformers import AutoTokenizer, Wav2Vec2Config, Wav2Vec2FeatureExtractor, Wav2Vec2Model, pipeline

from hf_pdd.cli import main
from hf_pdd.publish.folder import run_files
from hf_pdd.report import figures
from hf_pdd.runner import Run, Settings, train
from hf_pdd.runner.compare import verdict

NAMES = list(WORDS.values())


def sheet(path):
    return pd.read_csv(path, dtype=str, keep_default_na=False)


def text_flags(dataset, *more):
    quick = "--learning_rate", 0.01, "--num_train_epochs", 10, "--save_strategy", "no", "--output_dir", "out"
    return [*TINY, *map(str, ("--model", write_bert(Path("bert")), "--dataset", dataset, *quick, *more))]


def predicted(source, *more):
    Path("new_labels.csv").unlink(missing_ok=True)
    main(["predict", "out", str(source), "--output", "new_labels.csv", *more])
    return sheet("new_labels.csv")


def test_a_text_run_leaves_its_answers(capsys, caplog):
    caplog.set_level(logging.INFO, "hf_pdd")
    rows = [(f"{'the ' * (row % 5)}{NAMES[row % 3]}", NAMES[row % 3]) for row in range(90)]
    rows[10] = "=north", "seven"
    pd.DataFrame(rows, columns=["text", "label"]).to_csv("train.csv", index=False)
    rows[3] = "north", "agent"
    pd.DataFrame(rows[:10], columns=["text", "label"]).to_csv("dev.csv", index=False)
    argv = text_flags("train.csv", "--eval_dataset", "dev.csv", "--dataloader_drop_last")
    run = Run(Settings.from_argv(text_classification.RECIPE, argv))
    results = run.train()

    assert "Rows: 90 to train on, and 10 to" in caplog.text and "'seven' 31, 'north' 30, 'agent' 29" in caplog.text
    assert "{'" not in capsys.readouterr().out
    doubtful, answers = sheet("out/doubtful_rows.csv"), sheet("out/predictions.csv")
    assert doubtful.iloc[0].tolist()[:4] == ["train.csv:12", "'=north", "seven", "north"]
    assert run.trainer.pdd_doubtful_table(1).iloc[0].tolist()[:3] == [10, "seven", "north"]
    assert answers["source"].tolist() == [f"dev.csv:{line}" for line in range(2, 12)]
    assert answers["prediction"].tolist() == [text.split()[-1] for text, _ in rows[:10]]
    pair = answers["label"], answers["prediction"]
    assert results["eval_macro_f1"] == pytest.approx(metrics.f1_score(*pair, average="macro")) != 1
    scores = pd.read_csv("out/class_scores.csv").set_index("class").sort_index()
    np.testing.assert_allclose(scores.T, metrics.precision_recall_fscore_support(*pair, average=None), atol=1e-4)

    sent = run_files(Path("out"))
    assert "figures/confusion.png" in sent and not [name for name in sent if name.endswith(".csv")]
    assert "| agent | 1.000 | 0.750 | 0.857 | 4 |" in Path("out/README.md").read_text()
    main(["report", "out", "--no_figures"])
    report = capsys.readouterr().out
    assert "train.csv:12" in report and "paper's rule" not in report

    pd.testing.assert_frame_equal(predicted("dev.csv", "--batch_size", "3"), answers.drop(columns="label"))
    Path("lines.txt").write_text("seven, the\n\nnorth\n")
    assert predicted("lines.txt")[["source", "prediction"]].to_numpy().tolist()[1] == ["lines.txt:3", "north"]
    with pytest.raises(SystemExit, match="exists"):
        main(["predict", "out", "dev.csv", "--output", "dev.csv"])


@pytest.mark.parametrize("more", [[], ["--lora_r", "2", "--class_weights"]])
def test_images_are_predicted_as_they_were_evaluated(photos, more):
    argv = [*TINY, "--dataset", str(photos), "--output_dir", "out", "--num_train_epochs", "2", *more]
    train(cifar10.RECIPE, argv)
    (photos / "val/cat/broken.jpg").touch()
    answers, again = sheet("out/predictions.csv"), predicted(photos / "val").set_index("source")
    assert again.loc[str(photos / "val/cat/broken.jpg"), "prediction"] == ""
    again = again.loc[answers["source"]]
    assert again["prediction"].tolist() == answers["prediction"].tolist()
    assert again["probability"].astype(float).tolist() == pytest.approx(answers["probability"].astype(float), abs=1e-3)
    assert pipeline("image-classification", "out")(answers["source"][0])[0]["label"] == answers["prediction"][0]


@pytest.mark.parametrize("form", ["rows.jsonl", "rows.csv", "lists.csv"])
def test_multi_label(form):
    held = [[name for bit, name in enumerate(NAMES) if row >> bit & 1] for row in range(8)] * 10
    frame = pd.DataFrame({"text": [" ".join(["the", *names]) for names in held], "labels": held})
    frame.to_json("rows.jsonl", orient="records", lines=True)
    frame.to_csv("lists.csv", index=False)
    frame.assign(labels=frame["labels"].str.join(", ")).to_csv("rows.csv", index=False)

    results = train(multi_label_classification.RECIPE, text_flags(form, "--num_train_epochs", 40))

    assert results["eval_accuracy"] == results["eval_f1"] == 1 and len(sheet("out/doubtful_rows.csv")) == 72
    scores = pipeline("text-classification", "out", top_k=None)("the north seven")[0]
    assert {answer["label"] for answer in scores if answer["score"] > 0.5} == {"north", "seven"}
    assert predicted(form)["prediction"].tolist() == ["; ".join(sorted(names)) for names in held]


def test_a_new_multi_label_head_starts_at_the_labels_base_rates():
    def biases(names, *flags):
        held = [[name for place, name in enumerate(names) if row % (2 << place) == 0] for row in range(80)]
        pd.DataFrame({"text": ["the"] * 80, "labels": held}).to_json("rows.jsonl", orient="records", lines=True)
        argv = text_flags("rows.jsonl", "--eval_dataset", "rows.jsonl", *flags)
        model = Run(Settings.from_argv(multi_label_classification.RECIPE, argv)).trainer.model
        return model, model.classifier.bias.sigmoid().tolist()

    model, rates = biases("abc")
    assert rates == pytest.approx([1 / 2, 1 / 4, 1 / 8], abs=0.01)

    model.classifier.bias.data.zero_()
    model.save_pretrained("tuned")
    AutoTokenizer.from_pretrained(model.name_or_path).save_pretrained("tuned")
    assert biases("abc", "--model", "tuned")[1] == [0.5] * 3
    assert biases("ab", "--model", "tuned")[1] == pytest.approx([1 / 2, 1 / 4], abs=0.01)


def test_tokens():
    tags = {"the": "O", "north": "B-place", "agent": "B-person", "seven": "I-person"}
    sentences = [["the", "north"], ["agent", "seven", "the"], ["the", "agent", "seven", "north"]] * 20
    rows = [{"tokens": words, "ner_tags": [tags[word] for word in words]} for words in sentences]
    pd.DataFrame(rows).to_csv("rows.csv", index=False)
    assert train(tokens.RECIPE, text_flags("rows.csv"))["eval_f1"] == 1
    assert [found["entity"] for found in pipeline("token-classification", "out")("the north")] == ["B-place"]
    Path("lines.txt").write_text("north the agent\n")
    assert predicted("lines.txt")["prediction"].tolist() == ["B-place O B-person"]

    rows[4]["ner_tags"] = ["O"]
    Path("rows.json").write_text(json.dumps(rows))
    with pytest.raises(SystemExit, match=r"rows\.json:5 has 3 words and 1 tags"):
        train(tokens.RECIPE, text_flags("rows.json", "--output_dir", "other"))


def test_audio(caplog):
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 16}
    convolutions = {"conv_dim": [16, 16], "conv_kernel": [32, 8], "conv_stride": [16, 8], "layerdrop": 0}
    torch.manual_seed(0)
    Wav2Vec2Model(Wav2Vec2Config(**sizes, **convolutions, feat_extract_norm="layer")).save_pretrained("w2v")
    Wav2Vec2FeatureExtractor().save_pretrained("w2v")

    def tone(pitch, rate, seconds=0.3):
        return np.sin(2 * np.pi * pitch * np.arange(int(rate * seconds)) / rate).astype(np.float32) / 2

    for name, pitch in (("low", 200), ("high", 2000)):
        Path("sounds", name).mkdir(parents=True)
        for row, rate in enumerate([8000, 44100] * 8):
            soundfile.write(f"sounds/{name}/{row}.wav", np.tile(tone(pitch, rate, 0.2 + row / 99), (2, 1)).T, rate)
    Path("sounds/low/empty.wav").touch()

    assert train(audio_classification.RECIPE, text_flags("sounds", "--model", "w2v"))["eval_accuracy"] == 1
    assert "empty.wav" in caplog.text
    assert pipeline("audio-classification", "out")(tone(2000, 16000))[0]["label"] == "high"
    assert Counter(predicted("sounds")["prediction"]) == {"high": 16, "low": 16, "": 1}


@pytest.mark.parametrize("more", [[], ["--lora_r", 8, "--early_stopping_patience", 99, "--save_strategy", "epoch"]])
def test_completions(more):
    llama(initializer_range=0.3).save_pretrained("llama")
    tokenizer().save_pretrained("llama")
    rows = [(f"{'a ' * (row % 3)}{'bcd'[row % 7 % 3]}", f"n {'efg'[row % 7 % 3]}") for row in range(200)]
    pd.DataFrame(rows, columns=["prompt", "answer"]).to_csv("rows.csv", index=False)
    results = train(completion.RECIPE, text_flags("rows.csv", "--model", "llama", "--num_train_epochs", 6, *more))
    answers = sheet("out/predictions.csv")
    assert results["eval_accuracy"] == 1 and answers["label"].equals(answers["prediction"])
    assert predicted("rows.csv")["prediction"].tolist() == [answer for _, answer in rows]
    snippet, names = Path("out/README.md").read_text().split("```python")[1].partition("```")[0], {}
    assert '"Your prompt" + "\\n"' in snippet
    exec(snippet.replace("YOUR_NAME/out", "out").replace("Your prompt", "a c"), names)
    assert names["answer"][0]["generated_text"].strip() == "n f"


def two_columns():
    rows = [("the", NAMES[row % 3], NAMES[row % 3]) for row in range(60)]
    pd.DataFrame(rows, columns=["subject", "body", "label"]).to_csv("rows.csv", index=False)
    return "rows.csv", "--text_columns", "subject", "body"


def test_lora_trains_an_adapter_and_saves_a_plain_model():
    run = Run(Settings.from_argv(text_classification.RECIPE, text_flags(*two_columns(), "--lora_r", 2)))
    trained = [name for name, parameter in run.trainer.model.named_parameters() if parameter.requires_grad]
    assert trained and all("lora_" in name or "classifier" in name for name in trained)
    assert run.train()["eval_accuracy"] == 1
    assert not Path("out/adapter_config.json").exists()
    assert pipeline("text-classification", "out")("the\nagent")[0]["label"] == "agent"
    assert predicted("rows.csv")["prediction"].tolist() == NAMES * 20


def test_early_stopping_keeps_the_best_model():
    more = "--early_stopping_patience", 2, "--save_strategy", "epoch", "--num_train_epochs", 40
    results = train(text_classification.RECIPE, text_flags(*two_columns(), *more))
    assert results["eval_macro_f1"] == 1 and results["pdd_rounds"] < 20
    Path("out/all_results.json").unlink()  # as after a kill just before the end
    assert train(text_classification.RECIPE, text_flags(*two_columns(), *more))["steps"] == results["steps"]


def test_compare_notices_other_texts_under_the_same_labels():
    argv = ["compare", "text_classification", *text_flags(*two_columns(), "--num_train_epochs", 1)]
    main(argv)
    Path("rows.csv").write_text(Path("rows.csv").read_text().replace("the,", "north,"))
    with pytest.raises(SystemExit, match="on other data"):
        main(argv)


@pytest.mark.parametrize(("more", "answer"), [([], "common"), (["--class_weights"], "rare")])
def test_class_weights_tip_an_ambiguous_row_to_the_rare_class(more, answer):
    rows = [("north", "common")] * 80 + [("agent", "common")] * 12 + [("agent", "rare")] * 8
    pd.DataFrame(rows, columns=["text", "label"]).to_csv("rows.csv", index=False)
    train(text_classification.RECIPE, text_flags("rows.csv", "--eval_dataset", "rows.csv", *more))
    assert sheet("out/predictions.csv")["prediction"].iloc[-1] == answer


def test_a_metric_that_does_not_exist_is_refused_before_training():
    with pytest.raises(SystemExit, match=r"not f1. Did you mean macro_f1"):
        train(text_classification.RECIPE, text_flags(*two_columns(), "--metric_for_best_model", "f1"))
    assert not Path("out/pdd_history.json").exists()


def test_an_error_in_the_first_step_is_a_message(photos, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "backward", lambda *args, **kwargs: torch.ones(2) @ torch.ones(3))
    with pytest.raises(SystemExit, match="error: RuntimeError: inconsistent tensor size"):
        train(cifar10.RECIPE, [*TINY, "--dataset", str(photos)])


def test_a_comparison_that_dropped_nothing_says_so_and_can_be_reported(photos, capsys):
    main(["compare", "cifar10", *TINY, "--dataset", str(photos), "--num_train_epochs", "1", "--output_dir", "out"])
    assert "It saved no datapoints because" in capsys.readouterr().out
    main(["report", "out", "--no_figures"])
    report = capsys.readouterr().out
    assert "Verdict: PDD dropped next to nothing" in report and "pdd-42" in report
    assert read_json(Path("out/full-42/all_results.json"))["eval_macro_f1"] >= 0


@pytest.mark.parametrize(
    ("ours", "rows", "outcome"),
    [
        ([0.95], 20, "cannot be told from"),
        ([0.95], 5000, "is ahead of"),
        ([0.99, 0.99, 0.85], 5000, "cannot be told from"),
        ([0.85], 5000, "is behind"),
    ],
)
def test_the_verdict_allows_for_noise(ours, rows, outcome):
    plain = [{"eval_accuracy": 0.9, "datapoints": 100}] * len(ours)
    results = {"full": plain, "control": plain, "pdd": [{"eval_accuracy": value, "datapoints": 50} for value in ours]}
    assert f"{outcome} the full run" in verdict(results, rows)


def test_the_confusion_figure_stays_small_with_a_thousand_classes(monkeypatch):
    counts = Counter({(c, c): 40 for c in range(1000)} | {(c, c + 1): 1 for c in range(999)} | {(700, 3): 9})
    names, drawn, save = [f"class {c}" for c in range(1000)], [], figures._save
    monkeypatch.setattr(figures, "_save", lambda figure, path: drawn.append(figure) or save(figure, path))
    figures.draw_confusions(counts, names, np.full(1000, 50), Path("confusion.png"))
    labels = [label.get_text() for label in drawn[0].axes[0].get_yticklabels()]
    assert labels[:2] == ["class 700", "class 3"] and len(labels) == 20
    assert max(Image.open("confusion.png").size) < 1000
