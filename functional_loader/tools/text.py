"""Users' text, numbers and tables, as they are shown to people."""

from collections.abc import Sequence


def shortened(text: str, most: int) -> str:
    return text if len(text) <= most else f"{text[: most - 3]}..."


def counted(number: int, thing: str) -> str:
    return f"{number:,} {thing}{'' if number == 1 else 's'}"


def duration(seconds: float) -> str:
    return _scaled(seconds * 1e6, ("us", "ms", "s"))


def size(count: float) -> str:
    return _scaled(count, ("B", "kB", "MB", "GB"))


def _scaled(value: float, units: Sequence[str]) -> str:
    while value >= 999.5 and len(units) > 1:
        value, units = value / 1000, units[1:]
    return f"{value:,.0f} {units[0]}" if value >= 100 else f"{value:.3g} {units[0]}"


def table(lines: Sequence[Sequence[str]]) -> list[str]:
    """The first column is set to the left, and the others to the right."""
    first, *widths = (max(map(len, column)) for column in zip(*lines, strict=True))
    return [
        "  ".join([head.ljust(first), *map(str.rjust, cells, widths)]).rstrip()
        for head, *cells in lines
    ]
