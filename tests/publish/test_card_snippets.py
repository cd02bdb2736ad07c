"""The code on each kind of card loads a model that predicts what the trainer did."""

import re
from functools import partial

import peft
import pytest
import torch
import transformers
from huggingface_hub import ModelCard
from small_runs import TEXTS, TOKENIZER, arguments, text_model, text_rows
from task_cases import CASES
from toys import Net, blobs

from hf_pdd import PDDTrainer

REPO = "alice/model"
WORDS = {"input_ids": torch.tensor(TOKENIZER(TEXTS)["input_ids"])}


def lora():
    text_model().bert.push_to_hub("alice/base")
    base = transformers.AutoModelForSequenceClassification.from_pretrained("alice/base", num_labels=3)
    return peft.get_peft_model(base, peft.LoraConfig(task_type="SEQ_CLS", r=2)), text_rows(), WORDS, {}


def choices():
    ids = WORDS["input_ids"].view(3, 3, -1)
    rows = [{"input_ids": ids[row % 3], "labels": row % 3} for row in range(12)]
    return transformers.BertForMultipleChoice(text_model().config), rows, {"input_ids": ids}, {}


def timm_model():
    config = transformers.TimmWrapperConfig(architecture="test_resnet", num_labels=3)
    pixels = torch.randn(12, 3, 32, 32)
    rows = [{"pixel_values": image, "labels": row % 3} for row, image in enumerate(pixels)]
    return transformers.TimmWrapperForImageClassification(config), rows, {"pixel_values": pixels}, {}


def without_classes(name):
    trainer = CASES[name]("unused")
    rows = trainer.train_dataset[:12]
    inputs = {key: torch.tensor([row[key] for row in rows]) for key in rows[0] if not key.endswith("positions")}
    return trainer.model, rows, inputs, {}


KINDS = {
    **{name: partial(without_classes, name) for name in ("question_answering", "completion", "completion by seq2seq")},
    "pipeline": lambda: (text_model(), text_rows(), WORDS, {"processing_class": TOKENIZER}),
    "auto": lambda: (text_model(), text_rows(), WORDS, {}),
    "lora": lora,
    "multiple choice": choices,
    "timm": timm_model,
    "plain module": lambda: (Net(), blobs(12), {"x": torch.randn(4, 5)}, {}),
}


@pytest.mark.parametrize("kind", KINDS)
def test_the_snippet_predicts_as_the_trainer_did(hub, tmp_path, monkeypatch, kind):
    monkeypatch.chdir(tmp_path)
    key = "start_logits" if kind == "question_answering" else "logits"
    model, rows, inputs, keywords = KINDS[kind]()
    trainer = PDDTrainer(model, arguments(tmp_path, hub_model_id=REPO), train_dataset=rows, **keywords)
    trainer.train()
    trainer.push_to_hub()
    expected = model.eval()(**inputs)[key]

    snippets = re.findall(r"```python\n(.*?)```", ModelCard.load(REPO).text, re.DOTALL)
    assert len(snippets) == 1 + (kind == "timm")
    assert ('"alice/base"' in snippets[0]) == (kind == "lora")
    for code in snippets:
        names = {"model": Net()} if kind == "plain module" else {}
        exec(code, names)
        loaded = (names["predict"].model if "predict" in names else names["model"]).eval()
        logits = loaded(*inputs.values()) if "timm" in names else loaded(**inputs)[key]
        torch.testing.assert_close(logits, expected)
