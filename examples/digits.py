"""Trainer and PDDTrainer side by side: a small timm ResNet on scikit-learn's digits. It downloads nothing."""

import tempfile

import timm
import torch
from sklearn.datasets import load_digits
from transformers import PrinterCallback, Trainer, TrainingArguments, set_seed

from hf_pdd import PDDTrainer

EPOCHS = 30


class Classifier(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.resnet = timm.create_model("resnet10t", num_classes=10, in_chans=1, channels=(16, 32, 48, 64))

    def forward(self, pixels: torch.Tensor, labels: torch.Tensor) -> dict[str, torch.Tensor]:
        logits = self.resnet(torch.nn.functional.interpolate(pixels, size=24, mode="bilinear"))
        return {"loss": torch.nn.functional.cross_entropy(logits, labels), "logits": logits}


def train(name: str, trainer_class: type[Trainer], rows: list, test: list, max_steps: int = -1) -> tuple[str, int]:
    """A line of the table, and the steps taken."""
    set_seed(0)
    model, batches = Classifier(), []
    with tempfile.TemporaryDirectory() as folder:
        args = TrainingArguments(
            folder,
            num_train_epochs=EPOCHS,
            max_steps=max_steps,
            per_device_train_batch_size=32,
            learning_rate=3e-3,
            warmup_steps=0.05,
            save_strategy="no",
            disable_tqdm=True,
            dataloader_pin_memory=False,
        )
        trainer = trainer_class(model=model, args=args, train_dataset=rows)
        trainer.remove_callback(PrinterCallback)
        print(f"Training: {name}")
        with model.register_forward_hook(lambda _, __, output: batches.append(len(output["logits"]))):
            seconds = trainer.train().metrics["train_runtime"]
        logits, labels, _ = trainer.predict(test)
    return f"{name:<22}{(logits.argmax(1) == labels).mean():>9.1%}{sum(batches):>12,}{seconds:>8.1f} s", len(batches)


def main() -> None:
    images, labels = load_digits(return_X_y=True)
    pixels = torch.tensor(images, dtype=torch.float32).view(-1, 1, 8, 8) / 16
    rows = [{"pixels": image, "labels": int(label)} for image, label in zip(pixels, labels, strict=True)]
    test, rows = rows[::4], [row for number, row in enumerate(rows) if number % 4]

    full, _ = train("Trainer", Trainer, rows, test)
    pdd, steps = train("PDDTrainer", PDDTrainer, rows, test)
    control, _ = train("Trainer, PDD's steps", Trainer, rows, test, max_steps=steps)
    print(f"\n{'':<22}{'Accuracy':>9}{'Datapoints':>12}{'Time':>10}", full, pdd, control, sep="\n")
    print(f"\nOne test image is {1 / len(test):.1%}. The last line is the control: a plain run, shortened.")


if __name__ == "__main__":
    main()
