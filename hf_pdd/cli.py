"""The `hf-pdd` command. Its imports are lazy, so that the light subcommands start fast."""

import argparse
import pkgutil
import sys
from collections.abc import Callable, Sequence
from importlib import import_module
from pathlib import Path

lazy from .publish.upload import push_run
lazy from .report import COMPARISON_NAME, FIGURES_DIR, figures, summary
lazy from .report import text as report
lazy from .runner import commands
lazy from .runner.predict import predict

_RECIPE_COMMANDS = {"train": "train a recipe", "compare": "train a recipe with and without PDD"}
_THRESHOLDS = [0.7, 0.8, 0.85, 0.9, 0.95, 0.99]


def _recipe_names() -> list[str]:
    modules = pkgutil.iter_modules(import_module("hf_pdd.recipes").__path__)
    return sorted(module.name for module in modules if not module.name.startswith("_"))


def _number(kind: type, low: float, high: float = float("inf")) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not low <= (value := kind(text)) <= high:
            limits = f"at least {low}" if high == float("inf") else f"between {low} and {high}"
            raise argparse.ArgumentTypeError(f"must be {limits}, not {text}")
        return value

    return number


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="hf-pdd", description="Progressive Data Dropout.", allow_abbrev=False)
    subparsers = parser.add_subparsers(dest="command", required=True)

    def add(name: str, purpose: str) -> argparse.ArgumentParser:
        description = f"{purpose[0].upper()}{purpose[1:]}."
        return subparsers.add_parser(name, help=purpose, description=description, allow_abbrev=False)

    recipes = _recipe_names()
    for name, purpose in _RECIPE_COMMANDS.items():
        command = add(name, purpose)
        command.add_argument("recipe", choices=recipes, metavar="RECIPE", help=f"one of: {', '.join(recipes)}")
        flags = f"the recipe's flags; `hf-pdd {name} RECIPE --help` lists them"
        command.add_argument("flags", nargs=argparse.REMAINDER, help=flags).required = False

    report = add("report", "summarise or compare runs, and draw their figures")
    report.add_argument(
        "run_dirs", nargs="+", metavar="RUN_DIR", help="a run's or a comparison's output_dir, or a checkpoint"
    )
    report.add_argument("--classes", type=_number(int, 1), default=20, help="classes to list (default: 20)")
    report.add_argument("--figures_dir", type=Path, help="where the figures go (default: RUN_DIR/figures)")
    report.add_argument("--no_figures", action="store_true", help="write no files")
    estimate = report.add_argument_group("the estimate for the paper's rule")
    share = _number(float, 0, 1)
    estimate.add_argument("--thresholds", type=share, nargs="+", help=f"default: {_THRESHOLDS}")
    estimate.add_argument("--residue", type=share, help="the share that a learned class keeps")
    estimate.add_argument("--warmup_rounds", type=_number(int, 0), help="rounds before the first that is judged")

    predict = add("predict", "label new rows or files with a recipe's model")
    predict.add_argument("run_dir", type=Path, metavar="RUN_DIR", help="the output_dir of a finished recipe")
    predict.add_argument(
        "source", type=Path, metavar="INPUT", help="a table, a text file, a file or a folder of files"
    )
    predict.add_argument("--output", type=Path, help="a new CSV file (default: standard output)")
    predict.add_argument("--batch_size", type=_number(int, 1), default=64, help="default: %(default)s")
    for name in ("text_column", "text_pair_column", "text_columns", "columns", "sheet", "encoding", "quotes"):
        several = "+" if name.endswith("columns") else None
        predict.add_argument(f"--{name}", nargs=several, default=argparse.SUPPRESS, help="as for training")

    push = add("push", "upload a saved run to the Hub, with the token from `hf auth login` or HF_TOKEN")
    push.add_argument("run_dir", type=Path, metavar="RUN_DIR", help="a run's output_dir, or a checkpoint")
    push.add_argument("--repo", required=True, metavar="ID", help="such as your-name/your-model")
    push.add_argument("--private", action=argparse.BooleanOptionalAction, help="default: as the run asked")
    push.add_argument("--revision", help="the branch (default: as the run asked)")
    return parser


def _report(args: argparse.Namespace) -> None:
    if len(args.run_dirs) == 1 and (comparison := Path(args.run_dirs[0], COMPARISON_NAME)).is_file():
        print(comparison.read_text(encoding="utf-8"))
        args.run_dirs = sorted(map(str, comparison.parent.glob("pdd-*")))
    histories = {run_dir: report.load(run_dir) for run_dir in args.run_dirs}
    started = {name: history for name, history in histories.items() if history}
    for name, history in histories.items():
        print(report.describe(name, history, args.classes), end="\n\n")
        for section in report.answers(name, args.classes) if len(histories) == 1 else ():
            print(section, end="\n\n")
        asked = (args.thresholds, args.residue, args.warmup_rounds) != (None, None, None)
        if (
            any(history.class_sizes)
            and len(histories) == 1
            and (asked or summary.rule_name(history) in ("paper", "none"))
        ):
            rule = report.paper_rule(history, residue=args.residue, warmup_rounds=args.warmup_rounds)
            print(report.estimates(history, rule, args.thresholds or _THRESHOLDS), end="\n\n")
    print(report.compare(histories), flush=True)
    if args.no_figures or not started:
        return

    written = []
    for place, (name, history) in enumerate(started.items(), 1):
        folder = args.figures_dir or Path(name, FIGURES_DIR)
        if args.figures_dir and len(histories) > 1:  # numbered, since two runs' folders may share a name
            folder /= f"{place}-{Path(name).absolute().name}"
        written += figures.draw_run(history, folder)
    if len(started) > 1:
        folder = args.figures_dir or Path(args.run_dirs[0], FIGURES_DIR)
        written.append(figures.draw_comparison(started, folder / "comparison.png"))
    print("\nFigures", *(f"  {path}" for path in written), sep="\n")


def _push(args: argparse.Namespace) -> None:
    try:
        print(push_run(args.run_dir, args.repo, args.private, args.revision, None).commit_url)
    except Exception as error:  # the client's errors have no common base class
        _fail(error)


def _fail(error: Exception) -> None:
    sys.exit("\n".join([f"hf-pdd: error: {error}", *getattr(error, "__notes__", [])]))


def main(argv: Sequence[str] | None = None) -> None:
    args = _parser().parse_args(argv)
    if args.command in _RECIPE_COMMANDS:
        run = getattr(commands, args.command)
        run(import_module(f"hf_pdd.recipes.{args.recipe}").RECIPE, args.flags)
    elif args.command == "predict":
        with commands.command_line():
            predict(**{name: value for name, value in vars(args).items() if name != "command"})
    elif args.command == "push":
        _push(args)
    else:
        try:
            _report(args)
        except (OSError, ValueError) as error:
            _fail(error)


if __name__ == "__main__":
    main()
