"""An ordinary Trainer script for a text classifier, with one name changed.

python examples/banking77.py FOLDER    # with Banking77's train.csv and test.csv
"""

import sys

from datasets import load_dataset
from transformers import AutoModelForSequenceClassification, AutoTokenizer, TrainingArguments

from hf_pdd import PDDTrainer

MODEL = "sentence-transformers/all-MiniLM-L6-v2"

data = load_dataset("csv", data_files={split: f"{sys.argv[1]}/{split}.csv" for split in ("train", "test")})
names = sorted(set(data["train"]["category"]))
tokenizer = AutoTokenizer.from_pretrained(MODEL)
data = data.map(lambda row: {**tokenizer(row["text"], truncation=True), "label": names.index(row["category"])})

trainer = PDDTrainer(
    model=AutoModelForSequenceClassification.from_pretrained(MODEL, id2label=dict(enumerate(names))),
    args=TrainingArguments(
        "runs/banking77",
        num_train_epochs=4,
        learning_rate=3e-4,
        per_device_train_batch_size=32,
        train_sampling_strategy="group_by_length",
    ),
    train_dataset=data["train"],
    eval_dataset=data["test"],
    processing_class=tokenizer,
    compute_metrics=lambda result: {"accuracy": (result.predictions.argmax(1) == result.label_ids).mean()},
)
trainer.train()
print(trainer.evaluate())
