"""Rerun the paper's tables 2 to 6, and print our figures beside its own. Flags that are not listed go to the recipes.

python -m benchmarks.paper_tables
python -m benchmarks.paper_tables --small --datasets fashion_mnist cifar10=data/cifar10

Tables share their identical runs, and a second call takes up where an interrupted one stopped.
"""

from functools import cache
from importlib import import_module
from pathlib import Path

from accelerate import PartialState

from hf_pdd.report import tables
from hf_pdd.runner import Settings
from hf_pdd.runner.compare import control_of, run_once, without_pdd
from hf_pdd.runner.images import prepare_images
from hf_pdd.vision.models import ImageModel

from .markdown import parser_for, write_page
from .networks import SmallCNN

VARIANTS = {
    "Baseline": None,
    "Threshold 0.80": {"threshold": 0.8},
    "Threshold 0.85": {"threshold": 0.85},
    "Threshold 0.90": {"threshold": 0.9},
    "Threshold 0.95": {"threshold": 0.95},
    "No residue": {"residue": 0.0},
    "No swapout": {"swapout_rounds": 0},
    "No warm-up": {"warmup_rounds": 0},
}
TABLES = {
    2: ("thresholds", ["Baseline", "Threshold 0.85", "Threshold 0.95"]),
    3: ("ImageNet", ["Baseline", "Threshold 0.80", "Threshold 0.85", "Threshold 0.90"]),
    4: ("residue", ["Threshold 0.85", "No residue"]),
    5: ("swapout", ["Threshold 0.85", "No swapout"]),
    6: ("warm-up", ["Threshold 0.85", "No warm-up"]),
}
# The paper's accuracy, rounds and datapoints.
PAPER = {
    "mnist": {
        "Baseline": (0.99, 20, 1_080_000),
        "Threshold 0.85": (0.99, 6, 324_000),
        "Threshold 0.95": (0.99, 6, 324_000),
        "No residue": (0.99, 6, 324_000),
        "No swapout": (0.98, 6, 324_000),
        "No warm-up": (0.97, 1, 54_000),
    },
    "fashion_mnist": {
        "Baseline": (0.91, 20, 1_080_000),
        "Threshold 0.85": (0.88, 7, 334_265),
        "Threshold 0.95": (0.90, 17, 597_705),
        "No residue": (0.10, 7, 329_410),
        "No swapout": (0.86, 7, 334_265),
        "No warm-up": (0.87, 5, 138_886),
    },
    "svhn": {
        "Baseline": (0.92, 20, 1_318_640),
        "Threshold 0.85": (0.91, 6, 395_592),
        "Threshold 0.95": (0.91, 9, 477_939),
        "No residue": (0.92, 6, 395_592),
        "No swapout": (0.93, 6, 395_592),
        "No warm-up": (0.87, 3, 146_314),
    },
    "cifar10": {
        "Baseline": (0.77, 20, 900_000),
        "Threshold 0.85": (0.71, 9, 324_011),
        "Threshold 0.95": (0.75, 14, 544_913),
        "No residue": (0.15, 9, 319_497),
        "No swapout": (0.70, 9, 319_950),
        "No warm-up": (0.72, 9, 311_847),
    },
    "imagenet": {
        "Baseline": (0.73, 90, 109_544_850),
        "Threshold 0.80": (0.70, 90, 94_957_921),
        "Threshold 0.85": (0.72, 90, 103_996_872),
        "Threshold 0.90": (0.73, 90, 108_570_798),
    },
}
HEADER = ["Data set", "Run", "Accuracy", "Paper", "Control", "Rounds", "Paper", "Datapoints", "Of baseline", "Paper"]


class Study:
    """The runs on one data set."""

    def __init__(self, name: str, flags: list[str], small: bool, runs_dir: Path) -> None:
        recipe = import_module(f"hf_pdd.recipes.{name}").RECIPE
        settings = Settings.from_argv(recipe, ["--protocol", "paper", "--eval_strategy", "no", *flags])
        model = None
        if small:
            settings = settings.but(model="SmallCNN", train_fraction=settings.options.train_fraction / 10)
            model = ImageModel.of_network(lambda names: SmallCNN(len(names)), settings.options.image_size)
        self.name, self.settings, self.folder = name, settings, runs_dir / name
        self.workload = prepare_images(settings.options, model)
        self.baseline = self.run("Baseline", without_pdd(settings), plain=True)

    def run(self, label: str, settings: Settings, plain: bool) -> dict:
        folder = self.folder / label.lower().replace(" ", "-")
        return run_once(settings.but(output_dir=str(folder)), self.workload, plain)

    def row(self, variant: str) -> list[str]:
        changes, result, control = VARIANTS[variant], self.baseline, None
        if changes is not None:
            result, control = self.run(variant, self.settings.but(**changes), plain=False), self.baseline
        if result["datapoints"] < self.baseline["datapoints"]:
            shortened = control_of(without_pdd(self.settings), self.baseline, result["datapoints"])
            control = self.run(f"control {shortened.values['max_steps']}", shortened, plain=True)
        accuracy, rounds, datapoints = PAPER[self.name][variant]
        return [
            *(self.name, variant, f"{result['eval_accuracy']:.3f}", f"{accuracy:.2f}"),
            f"{control['eval_accuracy']:.3f}" if control else "",
            *(f"{result.get('pdd_rounds', result['epoch']):.0f}", str(rounds), f"{result['datapoints']:,}"),
            f"{result['datapoints'] / self.baseline['datapoints']:.0%}",
            f"{datapoints / PAPER[self.name]['Baseline'][2]:.0%}",
        ]


def main() -> None:
    parser = parser_for(__doc__, "paper_tables")
    parser.add_argument("--datasets", nargs="+", default=list(PAPER), metavar="NAME[=PATH]", help=", ".join(PAPER))
    parser.add_argument("--tables", nargs="+", type=int, choices=TABLES, default=list(TABLES))
    parser.add_argument("--small", action="store_true", help="a four-layer network on a tenth of the rows")
    parser.add_argument("--runs_dir", type=Path, default=Path("runs/paper"))
    parser.add_argument("--note", default="", help="a sentence about the data, for the page")
    args, flags = parser.parse_known_args()
    paths = {name: path for name, _, path in (item.partition("=") for item in args.datasets)}
    if unknown := paths.keys() - PAPER.keys():
        parser.error(f"The paper has no data set {min(unknown)}, only {', '.join(PAPER)}.")
    if args.small:
        paths.pop("imagenet", None)

    @cache
    def study(name: str) -> Study:
        dataset = ["--dataset", paths[name]] if paths[name] else []
        return Study(name, [*dataset, *flags], args.small, args.runs_dir / ("small" if args.small else "full"))

    sections = []
    for number in args.tables:
        title, variants = TABLES[number]
        names = [name for name in paths if (name == "imagenet") == (title == "ImageNet")]
        if rows := [study(name).row(variant) for name in names for variant in variants]:
            sections += [f"## Table {number}: {title}", tables.table(HEADER, rows)]
    if sections and PartialState().is_main_process:
        scale = "**Ours is a four-layer network on a tenth of the rows; the paper's is a ResNet-18 on all of them.** "
        write_page(
            args.out,
            "The paper's tables",
            f"{scale * args.small}One seed. The control is the accuracy of a plain run with the same number of "
            f"datapoints. {args.note}",
            *sections,
        )


if __name__ == "__main__":
    main()
