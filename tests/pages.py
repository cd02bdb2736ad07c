"""Reading the manual's pages."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[1]


def code_blocks(page):
    """Each Python or shell block's language and code."""
    return re.findall(r"```(python|bash)\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL)
