"""The gains of PDD and of progressive resizing, apart and together. Flags that are not listed go to the recipe.

python -m benchmarks.progressive --dataset /data/imagenet --start_size 128
"""

import tempfile

from hf_pdd.recipes import imagenet

from hf_pdd.report import tables
from hf_pdd.runner import Run, Settings
from hf_pdd.runner.compare import control_of, without_pdd
from hf_pdd.runner.run import prepare

from .markdown import parser_for, write_page


def main() -> None:
    parser = parser_for(__doc__, "progressive")
    parser.add_argument("--note", default="", help="a sentence about the data, for the page")
    parser.add_argument("--start_size", type=int, default=128)
    args, flags = parser.parse_known_args()

    def train(settings: Settings) -> dict:
        with tempfile.TemporaryDirectory() as scratch:
            settings = settings.but(output_dir=scratch, eval_strategy="no", save_strategy="no")
            return Run(settings, prepare(settings)).train()

    def pixels(result: dict) -> float:
        return result["datapoints"] * result.get("resize_pixel_share", 1)

    pdd = Settings.from_argv(imagenet.RECIPE, flags)
    plain = without_pdd(pdd)
    results = {
        "Full run": (full := train(plain)),
        "Resizing": train(plain.but(start_size=args.start_size)),
        "PDD": train(pdd),
        "PDD and resizing": train(pdd.but(start_size=args.start_size)),
    }
    for name in ("PDD", "PDD and resizing"):
        results[f"Control for {name}"] = train(control_of(plain, full, round(pixels(results[name]))))
    rows = [
        [
            name,
            f"{result['eval_accuracy']:.2%}",
            f"{full['datapoints'] / result['datapoints']:.2f}×",
            f"{result['datapoints'] / pixels(result):.2f}×",
            f"{pixels(full) / pixels(result):.2f}×",
        ]
        for name, result in results.items()
    ]
    write_page(
        args.out,
        "PDD and progressive resizing",
        f"One seed. A control is a plain run at full size, shortened to the same number of pixels. {args.note}",
        tables.table(["Run", "Accuracy", "Fewer datapoints", "Fewer pixels in each", "Fewer pixels in all"], rows),
    )


if __name__ == "__main__":
    main()
