"""Small scripts, shaped like transformers' and TRL's examples, for the tasks without classes and for a stream."""

import datasets
import numpy as np
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers
from toys import arguments, blobs, build
from trl import RewardConfig, RewardTrainer, SFTConfig, SFTTrainer

from hf_pdd import PDDConfig, PDDTrainer

ROWS = 960
WORDS = ["[PAD]", "[EOS]", *"abcdefghijklmn"]
SIZES = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
USUAL = {"learning_rate": 0.01, "num_train_epochs": 3}


def tokenizer():
    words = Tokenizer(models.WordLevel({word: index for index, word in enumerate(WORDS)}, "[PAD]"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="[PAD]", eos_token="[EOS]")


def bert(head, **config):
    transformers.set_seed(0)
    return head(transformers.BertConfig(vocab_size=16, **SIZES, **config))


def llama(head=transformers.LlamaForCausalLM, **config):
    transformers.set_seed(0)
    return head(transformers.LlamaConfig(**{"vocab_size": 16, "pad_token_id": 0, "eos_token_id": 1} | SIZES | config))


def drawn(row):
    rng = np.random.default_rng(0)
    return [row(rng) for _ in range(ROWS)]


def script(model, rows, collator=None, **own):
    """A function that builds the trainer, or Trainer itself if that is given as `cls`."""

    def make(folder, **settings):
        extra = {"data_collator": collator} if collator else {}
        return build(folder, model=model(), data=rows(), extra=extra, **USUAL | own | settings)

    return make


def answer(rng):
    tokens, at = rng.integers(5, 16, 8), int(rng.integers(7))
    tokens[at : at + 2] = 3, 4
    return {"input_ids": tokens.tolist(), "start_positions": at, "end_positions": at + 1}


def choice(rng):
    count = 5 if rng.random() < 0.05 else 4
    right = int(rng.integers(count))
    return {"input_ids": [[3 if c == right else 4, int(rng.integers(5, 16))] for c in range(count)], "labels": right}


def pad_choices(rows):
    most = max(len(row["input_ids"]) for row in rows)
    tokens = [row["input_ids"] + [[0, 0]] * (most - len(row["input_ids"])) for row in rows]
    return {"input_ids": torch.tensor(tokens), "labels": torch.tensor([row["labels"] for row in rows])}


def rating(rng):
    word = int(rng.integers(2, 16))
    return {"input_ids": [word, int(rng.integers(2, 16))], "labels": word / 4 + 0.3 * rng.normal() * (word < 5)}


def completion(rng):
    word, other = map(int, rng.integers(2, 9, 2))
    return {"input_ids": [other, word, word + 7, 1], "labels": [-100, -100, word + 7, 1]}


def translation(rng):
    word = int(rng.integers(2, 9))
    return {"input_ids": [word, 1], "labels": [word + 7, 1]}


def t5():
    transformers.set_seed(0)
    sizes = {"d_model": 32, "d_kv": 16, "d_ff": 32, "num_layers": 1, "num_heads": 2, "dropout_rate": 0}
    return transformers.T5ForConditionalGeneration(
        transformers.T5Config(vocab_size=16, decoder_start_token_id=0, **sizes)
    )


def lora():
    import peft

    config = peft.LoraConfig(r=8, target_modules="all-linear", modules_to_save=["lm_head"], task_type="CAUSAL_LM")
    return peft.get_peft_model(llama(initializer_range=0.2), config)


class TwoHeads(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.topic, self.mood = torch.nn.Linear(4, 3), torch.nn.Linear(4, 2)

    def forward(self, x, topic, mood):
        first, second, loss = self.topic(x[:, :4]), self.mood(x[:, :4]), torch.nn.functional.cross_entropy
        return loss(first, topic) + loss(second, mood), first, second


def two_columns():
    return [{"x": row["x"], "topic": row["labels"], "mood": int(row["x"][3] > 0)} for row in blobs(ROWS)]


def trl_script(trainer, trl_config, model, row):
    def make(folder, cls=PDDTrainer, config=None, **settings):
        given = vars(arguments(folder, **USUAL | settings))
        names = [*USUAL, *settings, "save_strategy", "disable_tqdm", "use_cpu", "per_device_train_batch_size"]
        args = trl_config(
            str(folder), bf16=False, activation_checkpointing=False, **{name: given[name] for name in names}
        )
        both = type("Both", (PDDTrainer, trainer), {}) if cls is PDDTrainer else trainer
        rows = datasets.Dataset.from_list(drawn(row))
        extra = {"pdd_config": config} if config else {}
        return both(model=model(), args=args, train_dataset=rows, processing_class=tokenizer(), **extra)

    return make


def prompt(rng):
    word, other = rng.integers(2, 9, 2)
    return {"prompt": f"{WORDS[other]} {WORDS[word]}", "completion": f" {WORDS[word + 7]} "}


def preference(rng):
    good, bad, other = WORDS[rng.integers(2, 8)], WORDS[rng.integers(8, 16)], WORDS[rng.integers(2, 16)]
    return {"chosen": f"{other} {good} ", "rejected": f"{other} {bad} "}


def stream(folder, cls=PDDTrainer, **settings):
    def jitter(row):
        return {"x": (torch.tensor(row["x"]) + 0.1 * torch.randn(5)).tolist()}

    rows = datasets.Dataset.from_list(blobs(700, spread=0.4)).to_iterable_dataset(4).shuffle(0, buffer_size=50)
    config = PDDConfig(screen=True) if cls is PDDTrainer else None
    return build(folder, config, cls=cls, data=rows.map(jitter), **{"max_steps": 120} | settings)


CASES = {
    "question_answering": script(lambda: bert(transformers.BertForQuestionAnswering), lambda: drawn(answer)),
    "multiple_choice": script(lambda: bert(transformers.BertForMultipleChoice), lambda: drawn(choice), pad_choices),
    "regression": script(
        lambda: bert(transformers.BertForSequenceClassification, num_labels=1, hidden_dropout_prob=0),
        lambda: drawn(rating),
    ),
    "several_heads": script(TwoHeads, two_columns, label_names=["topic", "mood"], learning_rate=0.1),
    "completion": script(llama, lambda: drawn(completion)),
    "completion with LoRA": script(lora, lambda: drawn(completion)),
    "completion by seq2seq": script(t5, lambda: drawn(translation)),
    "fused_completion": trl_script(SFTTrainer, SFTConfig, lambda: llama(tie_word_embeddings=True), prompt),
    "pairs": trl_script(
        RewardTrainer,
        RewardConfig,
        lambda: llama(transformers.LlamaForSequenceClassification, num_labels=1),
        preference,
    ),
    "single_label streamed": stream,
}
