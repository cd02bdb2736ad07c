"""Trainer, PDDTrainer and a shortened Trainer on scikit-learn's digits, warped. It downloads nothing.

As in most real data, some classes are common and some rare. A shorter run sees too little of the rare ones.
"""

import tempfile

import torch
from sklearn.datasets import load_digits
from torch import nn
from transformers import PrinterCallback, Trainer, TrainingArguments, set_seed

from hf_pdd import PDDTrainer

EPOCHS = 8


class Classifier(nn.Sequential):
    def __init__(self) -> None:
        blocks = [(nn.Conv2d(a, b, 3, 2, 1), nn.GroupNorm(4, b), nn.ReLU()) for a, b in ((1, 32), (32, 64), (64, 128))]
        super().__init__(*(layer for block in blocks for layer in block), nn.Flatten(), nn.Linear(512, 10))

    def forward(self, pixels: torch.Tensor, labels: torch.Tensor) -> dict[str, torch.Tensor]:
        logits = super().forward(pixels)
        return {"loss": nn.functional.cross_entropy(logits, labels), "logits": logits}


def warped(images: torch.Tensor, labels: torch.Tensor, count: int, imbalance: float) -> list[dict]:
    """Random draws, each turned, stretched and moved. A 0 is `imbalance` times as likely as a 9."""
    drawn = torch.multinomial(imbalance ** (-labels / 9), count, replacement=True)
    grid = nn.functional.affine_grid(1.2 * torch.eye(2, 3) + 0.2 * torch.randn(count, 2, 3), [count, 1, 16, 16], False)
    pixels = nn.functional.grid_sample(images[drawn], grid, align_corners=False)
    return [{"pixels": image, "labels": label} for image, label in zip(pixels, labels[drawn].tolist(), strict=True)]


def train(name: str, trainer_class: type[Trainer], rows: list, test: list, max_steps: int = -1) -> tuple[str, int]:
    """A line of the table, and the steps taken."""
    set_seed(0)
    model, batches = Classifier(), []
    with tempfile.TemporaryDirectory() as folder:
        args = TrainingArguments(
            folder,
            num_train_epochs=EPOCHS,
            max_steps=max_steps,
            per_device_train_batch_size=64,
            per_device_eval_batch_size=512,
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
    torch.set_num_threads(1)  # More gain little on so small a network, and on a busy machine they stall each other.
    set_seed(0)
    images, labels = map(torch.tensor, load_digits(return_X_y=True))
    images, held_out = images.float().view(-1, 1, 8, 8) / 16, torch.arange(len(labels)) % 4 == 0
    rows = warped(images[~held_out], labels[~held_out], 30_000, imbalance=100)
    test = warped(images[held_out], labels[held_out], 10_000, imbalance=1)

    full, _ = train("Trainer", Trainer, rows, test)
    pdd, steps = train("PDDTrainer", PDDTrainer, rows, test)
    control, _ = train("Trainer, PDD's steps", Trainer, rows, test, max_steps=steps)
    print(f"\n{'':<22}{'Accuracy':>9}{'Datapoints':>12}{'Time':>10}", full, pdd, control, sep="\n")
    print("\nThe test digits are equally common. The last line is the control: a plain run, shortened.")


if __name__ == "__main__":
    main()
