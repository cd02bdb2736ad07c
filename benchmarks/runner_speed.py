"""The default rule against rule="none" and the control, through the recipes' runner, on all of Fashion-MNIST.

Finished runs are reused. The times are the first seed's, so run that one on an idle machine.
"""

import time
from pathlib import Path
from statistics import fmean

import torch
from hf_pdd.recipes import fashion_mnist

from hf_pdd.report import tables
from hf_pdd.runner import Run, Settings
from hf_pdd.runner.compare import control_of, run_once
from hf_pdd.runner.images import prepare_images
from hf_pdd.runner.workload import Workload
from hf_pdd.vision.models import ImageModel

from .hardware import FAST_BF16
from .markdown import parser_for, write_page
from .networks import SmallCNN

SETTINGS = {
    "model": "SmallCNN",
    "per_device_train_batch_size": 128,
    "learning_rate": 0.1,
    "decay_norms": True,
    "channels_last": True,
    "bf16": FAST_BF16,
    "eval_strategy": "no",
    "save_strategy": "no",
    "disable_tqdm": True,
}


def data_seconds_a_row(settings: Settings, workload: Workload) -> float:
    """One pass of sampling, fetching and augmenting, without the network."""
    trainer = Run(settings.but(output_dir=str(settings.output_dir / "unused")), workload).trainer
    start = time.perf_counter()
    for batch in trainer.get_train_dataloader():
        trainer.batch_transform(batch["pixel_values"], training=True)
    return (time.perf_counter() - start) / len(workload.train)


def main() -> None:
    parser = parser_for(__doc__, "runner_speed")
    parser.add_argument("dataset")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--runs", type=Path, default=Path("runs/runner_speed"))
    options = parser.parse_args()
    torch.set_num_threads(1)
    settings = Settings(fashion_mnist.RECIPE, dataset=options.dataset, output_dir=str(options.runs), **SETTINGS)
    model = ImageModel.of_network(lambda names: SmallCNN(len(names), channels=1), 28, channels=1)
    workload = prepare_images(settings.options, model)

    def arms(seed: int) -> dict[str, dict]:
        def named(name: str, **changes: str) -> Settings:
            return settings.but(seed=seed, output_dir=str(options.runs / f"{name}-{seed}"), **changes)

        full, ours = run_once(named("none", rule="none"), workload), run_once(named("default"), workload)
        control = run_once(control_of(named("control", rule="none"), full, ours["datapoints"]), workload, plain=True)
        return {'rule="none"': full, "Default rule": ours, "Control": control}

    seeds, data = [arms(seed) for seed in options.seeds], data_seconds_a_row(settings, workload)
    rows = [
        [
            name,
            ", ".join(f"{100 * seed[name]['eval_accuracy']:.2f}" for seed in seeds),
            f"{100 * fmean(seed[name]['eval_accuracy'] for seed in seeds):.2f}",
            f"{fmean(seed[name]['datapoints'] for seed in seeds):,.0f}",
            f"{first['train_runtime']:.1f}",
            f"{data * first['datapoints'] / first['train_runtime']:.1%}",
        ]
        for name, first in seeds[0].items()
    ]
    header = ["Run", "Test accuracy by seed", "Mean", "Datapoints", "Seconds, first seed", "Data path's share"]
    write_page(options.out, "Fashion-MNIST through the runner", tables.table(header, rows))


if __name__ == "__main__":
    main()
