"""Text in columns."""

from collections.abc import Sequence


def table(header: Sequence[str], rows: Sequence[Sequence[str]], markdown: bool = True) -> str:
    """Padded, so that the Markdown form also reads well in a terminal. The plain form aligns numbers to the right."""
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    if markdown:
        lines = [header, ["-" * width for width in widths], *rows]
        return "".join(f"| {' | '.join(map(str.ljust, line, widths, strict=True))} |\n" for line in lines)
    padded = (
        [line[0].ljust(widths[0]), *map(str.rjust, line[1:], widths[1:], strict=True)] for line in [header, *rows]
    )
    return "\n".join("  " + "  ".join(line).rstrip() for line in padded)
