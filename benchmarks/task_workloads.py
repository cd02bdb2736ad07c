"""The workloads without classes. Each is cut down until three seeds of three methods fit on a CPU."""

import ast
import json
import re
from collections.abc import Callable
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any

import datasets
import numpy as np
import pandas as pd
import torch
import transformers
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from . import scoring
from .workload import BY_LENGTH, MINILM, Data, Workload, first_token_only, held_out, read_sst2, two_layers


def _tokenizer(name: str = MINILM) -> Any:
    return transformers.AutoTokenizer.from_pretrained(name)


def _pooled(head: Any, **config: Any) -> Callable[[], nn.Module]:
    return lambda: first_token_only(two_layers(head, **config))


def _stsb(root: Path) -> Data:
    tokenizer = _tokenizer()

    def read(split: str) -> list[dict]:
        table = pd.read_csv(root / "stsb" / f"stsb-en-{split}.csv", header=None)
        return [{**tokenizer(a, b, truncation=True, max_length=64), "labels": score} for a, b, score in table.values]

    # All six layers: two reach a correlation of 0.4, at which nothing is dropped.
    def model() -> nn.Module:
        network = transformers.AutoModelForSequenceClassification.from_pretrained(MINILM, num_labels=1)
        network.base_model.embeddings.requires_grad_(False)
        return first_token_only(network)

    splits = map(read, ("train", "dev", "test"))
    return Data(*splits, model, keywords={"processing_class": tokenizer}, score=scoring.correlation)


def _openbookqa(root: Path) -> Data:
    tokenizer = _tokenizer()

    def encode(row: dict[str, str]) -> dict:
        _, question, *choices, _ = re.split(r"the question: |\s*Answer(?:\d| format): ", row["instruction"])
        tokens = tokenizer([question] * len(choices), choices, truncation=True, max_length=24)
        return {**tokens, "label": int(row["answer"][-1]) - 1}

    train, test = (
        [*map(encode, json.loads((root / "openbookqa" / f"{split}.json").read_bytes()))] for split in ("train", "test")
    )
    keywords = {"data_collator": transformers.DataCollatorForMultipleChoice(tokenizer)}
    return Data(*held_out(train), test, _pooled(transformers.AutoModelForMultipleChoice), keywords=keywords)


def _subjqa(root: Path) -> Data:
    """The questions that have an answer, each with a stretch of its review that holds it somewhere."""
    tokenizer, rng = _tokenizer(), np.random.default_rng(0)

    def encode(question: str, review: str, span: str) -> dict | None:
        start, end = ast.literal_eval(span)
        cut = review.rfind(" ", 0, max(start - int(rng.integers(200)), 0)) + 1
        tokens = tokenizer(question, review[cut:], truncation="only_second", max_length=80)
        first, last = (tokens.char_to_token(at - cut, sequence_index=1) for at in (start, end - 1))
        return {**tokens, "start_positions": first, "end_positions": last} if first and last else None

    def read(split: str) -> list[dict]:
        domains = "electronics", "grocery", "restaurants", "tripadvisor"
        table = pd.concat(pd.read_csv(root / "subjqa" / name / "splits" / f"{split}.csv") for name in domains)
        table = table[table["human_ans_spans"] != "ANSWERNOTFOUND"]
        return [*filter(None, (encode(*row) for row in table[["question", "review", "human_ans_indices"]].values))]

    def overlap(model: nn.Module, batch: Any) -> Tensor:
        output, start, end = model(**batch), batch["start_positions"], batch["end_positions"]
        spans = output.start_logits[:, :, None].float() + output.end_logits[:, None]
        best = spans.masked_fill(torch.ones_like(spans[0]).triu() == 0, -torch.inf).flatten(1).argmax(1)
        first, last = torch.unravel_index(best, spans.shape[1:])
        return 2 * (last.minimum(end) - first.maximum(start) + 1).clamp(min=0) / (last - first + end - start + 2)

    model = partial(two_layers, transformers.AutoModelForQuestionAnswering)
    return Data(*map(read, ("train", "dev", "test")), model, keywords={"processing_class": tokenizer}, judge=overlap)


def _read_snips(root: Path) -> list[list[tuple[list[str], list[str], str]]]:
    """Each split's words, tags and intents."""

    def read(split: str) -> list:
        files = (root / "snips" / split / name for name in ("seq.in", "seq.out", "label"))
        lines = zip(*(file.read_text(encoding="utf-8").splitlines() for file in files), strict=True)
        return [(words.split(), tags.split(), intent) for words, tags, intent in lines]

    return [*map(read, ("train", "valid", "test"))]


def _pad(rows: list[dict]) -> dict[str, Tensor]:
    rows = [{**row, "attention_mask": [1] * len(row["input_ids"])} for row in rows]
    batch = {}
    for name in rows[0]:
        values, blank = [torch.tensor(row[name]) for row in rows], 0 if name.startswith(("input", "att")) else -100
        batch[name] = pad_sequence(values, True, blank) if values[0].ndim else torch.stack(values)
    return batch


class IntentAndSlots(nn.Module):
    def __init__(self, intents: int, tags: int) -> None:
        super().__init__()
        self.encoder = two_layers(transformers.AutoModel, add_pooling_layer=False)
        self.intent, self.slots = (nn.Linear(self.encoder.config.hidden_size, size) for size in (intents, tags))

    def forward(self, input_ids: Tensor, attention_mask: Tensor, intent: Tensor, slots: Tensor) -> dict[str, Tensor]:
        states, loss = self.encoder(input_ids, attention_mask).last_hidden_state, nn.functional.cross_entropy
        intents, tags = self.intent(states[:, 0]), self.slots(states)
        return {"loss": loss(intents, intent) + loss(tags.mT, slots), "intents": intents, "tags": tags}


def _snips_heads(root: Path) -> Data:
    tokenizer, splits = _tokenizer(), _read_snips(root)
    intents = sorted({intent for _, _, intent in splits[0]})
    names = sorted({tag for rows in splits for _, tags, _ in rows for tag in tags})

    def encode(words: list[str], tags: list[str], intent: str) -> dict:
        tokens = tokenizer(words, is_split_into_words=True)
        slots = scoring.first_pieces(tokens.word_ids(), [*map(names.index, tags)])
        return {"input_ids": tokens["input_ids"], "intent": intents.index(intent), "slots": slots}

    def all_right(model: nn.Module, batch: Any) -> Tensor:
        output = model(**batch)
        return (output["intents"].argmax(1) == batch["intent"]) & _exact(output["tags"], batch["slots"])

    model, splits = partial(IntentAndSlots, len(intents), len(names)), [[encode(*row) for row in s] for s in splits]
    return Data(*splits, model, keywords={"data_collator": _pad}, judge=all_right)


def _exact(logits: Tensor, labels: Tensor) -> Tensor:
    """For a completion, this is whether greedy decoding would give it."""
    return ((logits.argmax(2) == labels) | (labels < 0)).all(1)


def _sst2_pairs(root: Path) -> Data:
    """A favourable phrase is preferred to an unfavourable one."""
    from trl import RewardConfig, RewardTrainer

    tokenizer = _tokenizer()
    tokenizer.eos_token = tokenizer.sep_token

    def pairs(table: pd.DataFrame) -> list[dict]:
        table = table.sample(min(len(table), 10_000), random_state=0)
        sides = (
            tokenizer([*table["text"][table["label"] == label]], truncation=True, max_length=24) for label in (1, 0)
        )
        return [{"chosen_ids": a, "rejected_ids": b} for a, b in zip(*(s["input_ids"] for s in sides), strict=False)]

    def preferred(model: nn.Module, batch: Any) -> Tensor:
        return torch.gt(*model(**batch).logits[:, 0].chunk(2))

    train, test = map(pairs, read_sst2(root))
    return Data(
        *map(datasets.Dataset.from_list, (*held_out(train), test)),
        _pooled(transformers.AutoModelForSequenceClassification, num_labels=1),
        keywords={"processing_class": tokenizer},
        judge=preferred,
        trainer=RewardTrainer,
        arguments=RewardConfig,
    )


def _narrowed(splits: list[list[dict]], load: Callable[[], Any]) -> tuple[list[list[dict]], Callable[[], nn.Module]]:
    """Cut the vocabulary down to the tokens that occur. It would otherwise be most of the work."""
    used = np.unique([0, *(token for rows in splits for row in rows for ids in row.values() for token in ids)])

    def model() -> nn.Module:
        network = load()
        weights = network.get_input_embeddings().weight.detach()[used]
        network.resize_token_embeddings(len(used))
        network.get_input_embeddings().weight.data.copy_(weights)
        return network

    def renumbered(row: dict) -> dict:
        return {name: np.searchsorted(used, ids).tolist() for name, ids in row.items()}

    return [[*map(renumbered, rows)] for rows in splits], model


def _snips_json(root: Path) -> Data:
    tokenizer, splits = _tokenizer("google-t5/t5-small"), _read_snips(root)

    def pieces(words: list[str], tags: list[str], intent: str) -> list[str]:
        """The JSON text, in which every second piece is a value."""
        slots = groupby(zip(words, tags, strict=True), lambda pair: pair[1][2:])
        values = [(name, " ".join(word for word, _ in group)) for name, group in slots if name]
        return [f'{{"intent": "{intent}', "", *(p for name, text in values for p in (f'", "{name}": "', text)), '"}']

    # T5 has no tokens for braces, so the text between the values gets new ones. Each starts from its own words.
    added = sorted({piece for rows in splits for row in rows for piece in pieces(*row)[::2]})
    words = tokenizer([" ".join(re.findall("[A-Z]?[a-z]+|}", piece)) for piece in added], add_special_tokens=False)
    tokenizer.add_tokens(added)
    encoded = [
        [
            {
                "input_ids": tokenizer(" ".join(row[0]))["input_ids"],
                "labels": tokenizer("".join(pieces(*row)))["input_ids"],
            }
            for row in rows
        ]
        for rows in splits
    ]

    def load() -> nn.Module:
        network = transformers.T5ForConditionalGeneration.from_pretrained(tokenizer.name_or_path)
        network.resize_token_embeddings(len(tokenizer), mean_resizing=False)
        weights = network.get_input_embeddings().weight.data
        weights[-len(added) :] = torch.stack([weights[ids].sum(0) / len(ids) ** 0.5 for ids in words["input_ids"]])
        return network

    def exact(model: nn.Module, batch: Any) -> Tensor:
        return _exact(model(**batch).logits, batch["labels"])

    encoded, model = _narrowed(encoded, load)
    return Data(*encoded, model, keywords={"data_collator": _pad}, judge=exact)


def _gsm8k(root: Path) -> Data:
    from trl import SFTConfig, SFTTrainer

    tokenizer = _tokenizer("distilbert/distilgpt2")

    def read(split: str, count: int) -> list[dict]:
        table = pd.read_json(root / "gsm8k" / f"{split}.jsonl", lines=True)[:count]
        return [
            {"input_ids": tokenizer(f"{q}\n{a}", truncation=True, max_length=96)["input_ids"]} for q, a in table.values
        ]

    def losses(model: nn.Module, batch: Any) -> Tensor:
        logits, labels = (
            model(batch["input_ids"], attention_mask=batch["attention_mask"]).logits,
            batch["labels"][:, 1:],
        )
        return nn.functional.cross_entropy(logits[:, :-1][labels >= 0].float(), labels[labels >= 0], reduction="none")

    load = partial(transformers.AutoModelForCausalLM.from_pretrained, tokenizer.name_or_path, n_layer=1)
    splits, model = _narrowed([*held_out(read("train", 400)), read("test", 100)], load)
    splits = [datasets.Dataset.from_list([row | {"labels": row["input_ids"]} for row in rows]) for rows in splits]
    keywords = {"processing_class": tokenizer, "data_collator": _pad}
    return Data(*splits, model, keywords=keywords, judge=losses, trainer=SFTTrainer, arguments=SFTConfig)


_TRL = {"activation_checkpointing": False}

TASK_WORKLOADS = {
    "regression": Workload("STS-B (regression)", _stsb, 3, 2e-4, 32, "Pearson's r", arguments=BY_LENGTH),
    "choices": Workload("OpenBookQA (multiple choice)", _openbookqa, 2, 3e-4, 16),
    "answers": Workload("SubjQA (extractive question answering)", _subjqa, 2, 3e-4, 16, "token F1"),
    "heads": Workload(
        "SNIPS, intent and slots (two heads)",
        _snips_heads,
        3,
        1e-3,
        32,
        "rows with intent and slots all right",
        arguments=BY_LENGTH | {"label_names": ["intent", "slots"]},
    ),
    "pairs": Workload("SST-2 as preference pairs (RewardTrainer)", _sst2_pairs, 3, 3e-4, 16, arguments=_TRL),
    "to_json": Workload(
        "SNIPS, text to JSON (completions)", _snips_json, 3, 1e-3, 32, "exact match", arguments=BY_LENGTH, seeds=(0,)
    ),
    "open_ended": Workload("GSM8K (SFTTrainer)", _gsm8k, 2, 3e-4, 8, "100 × loss, so lower is better", arguments=_TRL),
}
