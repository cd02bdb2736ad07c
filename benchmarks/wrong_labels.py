"""How many planted wrong labels head `doubtful_rows.csv`, beside cleanlab's ranking from three-fold predictions.

DATA is as for benchmarks.rules. Needs `pip install cleanlab`.
"""

import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
import transformers
from cleanlab.rank import get_label_quality_scores
from hf_pdd.recipes import image_classification, text_classification

from hf_pdd.report import tables
from hf_pdd.runner import Recipe, Run, Settings
from hf_pdd.runner.compare import without_pdd

from .hardware import FAST_BF16
from .markdown import parser_for, write_page
from .workload import MINILM

REDRAWN, FOLDS = 0.02, 3


def banking77(data: Path, folder: Path) -> tuple[Recipe, pd.DataFrame, dict[str, Any]]:
    transformers.AutoModel.from_pretrained(MINILM, num_hidden_layers=2).save_pretrained(folder / "model")
    transformers.AutoTokenizer.from_pretrained(MINILM).save_pretrained(folder / "model")
    rows = pd.read_csv(data / "banking77" / "train.csv").rename(columns={"category": "label"})
    return text_classification.RECIPE, rows, {"model": str(folder / "model"), "learning_rate": 5e-4}


def eurosat(data: Path, folder: Path) -> tuple[Recipe, pd.DataFrame, dict[str, Any]]:
    (folder / "images").symlink_to((data / "eurosat" / "train").absolute())
    files = sorted(folder.glob("images/*/*.jpg"))
    rows = pd.DataFrame({"file_name": [file.name for file in files], "label": [file.parent.name for file in files]})
    settings = {"image_size": 64, "crop_area": 0.0, "num_train_epochs": 3, "per_device_train_batch_size": 64}
    return image_classification.RECIPE, rows, settings | {"channels_last": True}


WORKLOADS = {"Banking77, two layers of MiniLM, 6 epochs": banking77, "EuroSAT, ResNet-18, 3 epochs": eurosat}


def measure(name: str, data: Path, folder: Path) -> list[str]:
    recipe, rows, given = WORKLOADS[name](data, folder)
    rng, (names, labels) = np.random.default_rng(0), np.unique(rows["label"], return_inverse=True)
    planted = rng.permutation(len(rows))[: round(REDRAWN * len(rows))]
    labels[planted] = (labels[planted] + rng.integers(1, len(names), len(planted))) % len(names)
    rows["label"] = names[labels]

    def settings(train: pd.DataFrame, evaluation: pd.DataFrame, run: str) -> Settings:
        train.to_csv(folder / "fit.csv", index=False)
        evaluation.to_csv(folder / "held.csv", index=False)
        files = {"dataset": str(folder / "fit.csv"), "eval_dataset": str(folder / "held.csv")}
        quiet = {"eval_strategy": "no", "save_strategy": "no", "disable_tqdm": True, "bf16": FAST_BF16}
        return Settings(recipe, **given, **files, **quiet, output_dir=str(folder / run))

    start, run = time.process_time(), Run(settings(rows, rows[:64], "pdd"))
    run.train()
    ours, top = time.process_time() - start, pd.read_csv(folder / "pdd" / "doubtful_rows.csv")[: len(planted)]
    found = top["source"].isin(run.workload.identify("train", planted)[0]).mean()

    start, folds, probabilities = (
        time.process_time(),
        rng.permutation(len(rows)) % FOLDS,
        np.zeros((len(rows), len(names))),
    )
    for fold in range(FOLDS):
        run = Run(without_pdd(settings(rows[folds != fold], rows[folds == fold], str(fold))), plain=True)
        run.trainer.train()
        run.trainer.preprocess_logits_for_metrics = run.trainer.compute_metrics = None
        logits = torch.tensor(run.trainer.predict(run.workload.eval).predictions)
        probabilities[folds == fold] = logits.softmax(1)[:, np.argsort(run.workload.class_names)]
    theirs = np.isin(np.argsort(get_label_quality_scores(labels, probabilities))[: len(planted)], planted).mean()
    return [
        name,
        str(len(planted)),
        f"{found:.1%}",
        f"{ours:.0f}",
        f"{theirs:.1%}",
        f"{time.process_time() - start:.0f}",
    ]


def main() -> None:
    parser = parser_for(__doc__, "wrong_labels")
    parser.add_argument("data", type=Path, metavar="DATA")
    options, lines = parser.parse_args(), []
    torch.set_num_threads(1)
    for name in WORKLOADS:
        with tempfile.TemporaryDirectory() as folder:
            lines.append(measure(name, options.data, Path(folder)))
            print(lines[-1], flush=True)
    note = (
        f"{REDRAWN:.0%} of the training labels are changed to another class at random, with one seed. Found is the "
        "share of them among as many top rows.\nThe recipe's CPU seconds are for its whole run, model included; "
        f"cleanlab's are for {FOLDS} plain runs with the same settings, and its default score."
    )
    header = ["Workload", "Planted", "Found by the recipe", "CPU s", "Found by cleanlab", "CPU s"]
    write_page(options.out, "Finding wrong labels", note, tables.table(header, lines))


if __name__ == "__main__":
    main()
