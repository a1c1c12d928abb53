"""Formats text, numbers, tables and progress for people to read."""

from collections.abc import Iterable, Sequence
from typing import Any

from functional_loader.errors import printable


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


def table(lines: Iterable[Sequence[str]], sides: str) -> str:
    """Aligned columns. `sides` has "<" for each left-aligned column, and ">" for each other."""
    cells = [list(map(printable, line)) for line in lines]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    layout = "  ".join(f"{{:{side}{width}}}" for side, width in zip(sides, widths, strict=False))
    return "\n".join(layout.format(*line).rstrip() for line in cells)


def progress_bar(description: str, total: int | None, unit: str) -> Any:
    """A tqdm bar on standard error: use it in `with`, and call `update(amount)`.

    It shows only on a terminal, and only once the work has taken a second.
    """
    from tqdm import tqdm

    class Bar(tqdm):  # type: ignore[type-arg]
        monitor_interval = 0  # tqdm's monitor is a thread that would outlive the bar.

    return Bar(
        desc=description,
        total=total,
        unit=unit,
        unit_scale=True,
        delay=1,
        leave=False,
        disable=None,
    )
