"""A progress bar that shows only on a terminal, and only once the work has proved slow."""

from typing import Any


def progress_bar(description: str, total: int | None, unit: str) -> Any:
    """A tqdm bar on standard error: use it in `with`, and call `update(amount)`."""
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
