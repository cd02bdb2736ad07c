"""Writing a benchmark's tables, with the command and the hardware that gave them."""

import argparse
import re
import shlex
import sys
from pathlib import Path

from . import hardware

RESULTS = Path(__file__).parent / "results"


def parser_for(doc: str, name: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=doc, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("--out", type=Path, default=RESULTS / f"{name}.md", help="default: %(default)s")
    return parser


def write_page(path: Path, title: str, *sections: str) -> None:
    module = sys.modules["__main__"].__spec__.name
    # Only the last part of a path, since the page is committed.
    flags = (re.sub(r"(^|=)/.*/", r"\1data/", arg) for arg in sys.argv[1:])
    setting = f"`python -m {shlex.join([module, *flags])}`\n\n{hardware.description()}"
    page = "\n\n".join(part.strip() for part in (f"# {title}", setting, *sections)) + "\n"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(page, encoding="utf-8")
    print(f"\n{page}")
