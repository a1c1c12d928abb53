"""The stored statistics. Format 2.1 has them for each episode, and the others for the whole set."""

from typing import Any

import numpy as np

from functional_loader.sources.json_lines import parsed_lines
from functional_loader.sources.robots.folder import Folder, json_of
from functional_loader.sources.storage.block_reads import blaming
from functional_loader.sources.storage.file_set import FileSet
from functional_loader.tensors import Array

Stats = dict[str, dict[str, Array]]


def find_stats(folder: Folder) -> FileSet | None:
    names = [n for n in ("meta/episodes_stats.jsonl", "meta/stats.json") if n in folder.names]
    return folder.files(names[:1]) if names else None


def read_stats(file: FileSet) -> Stats:
    with blaming(lambda: f"{file.shown(0)} is damaged, or lacks an entry"):
        if file.name(0).endswith(".jsonl"):
            each = [row["stats"] for row in parsed_lines(file, 0)]
            names = dict.fromkeys(name for stats in each for name in stats)
            return {name: _pooled([one[name] for one in each if name in one]) for name in names}
        return {
            name: {kind: np.array(values) for kind, values in stats.items()}
            for name, stats in json_of(file).items()
            if isinstance(stats, dict)
        }


def _pooled(episodes: list[dict[str, Any]]) -> dict[str, Array]:
    """The statistics of several episodes together. Quantiles cannot be pooled."""
    least, most, means, deviations, counts = (
        np.array([stats[kind] for stats in episodes])
        for kind in ("min", "max", "mean", "std", "count")
    )
    mean = np.average(means, 0, counts.ravel())
    variance = np.average(deviations**2 + (means - mean) ** 2, 0, counts.ravel())
    extremes = {"min": least.min(0), "max": most.max(0)}
    return extremes | {"mean": mean, "std": np.sqrt(variance), "count": counts.sum(0)}
