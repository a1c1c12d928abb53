"""Reads `meta/` of LeRobot's formats 2.0, 2.1 and 3.0 into one form: episodes, tasks, statistics.

The totals that `info.json` states are often out of date, so none is used.
"""

import io
import json
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from functional_loader._util.tensors import Array
from functional_loader.errors import SourceError
from functional_loader.sources.huggingface.hub import DatasetFolder
from functional_loader.sources.json_lines import parsed_lines
from functional_loader.storage.block_reads import blaming
from functional_loader.storage.file_set import FileSet
from functional_loader.storage.listing import PathLike
from functional_loader.storage.range_cache import RangeCache

# LeRobot opens the tag of its format's version. `main` may hold another format, or other data.
_VERSION_TAGS = ("v3.0", "v2.1", "v2.0")

Stats = dict[str, dict[str, Array]]


class Folder(DatasetFolder):
    """The folder of a LeRobot data set."""

    def __init__(self, root: PathLike, cache: RangeCache | None) -> None:
        super().__init__(root, cache, preferred=_VERSION_TAGS)

    def files(self, names: Sequence[str]) -> FileSet:
        if missing := [name for name in names if name not in self.names]:
            raise SourceError(
                f"{self.shown} has no {missing[0]}. Name the folder of a whole LeRobot data set, "
                "which holds meta/ and data/."
            )
        return super().files(names)

    def parquet(self, name: str) -> Any:
        """A pyarrow `ParquetFile`."""
        import pyarrow.parquet as pq

        with blaming(lambda: f"{name} of {self.shown} is truncated or corrupt"):
            return pq.ParquetFile(io.BytesIO(self.files([name]).content(0)), pre_buffer=False)


def json_of(file: FileSet) -> Any:
    with blaming(lambda: f"{file.shown(0)} is corrupt"):
        return json.loads(file.content(0))


class VideoSpan(NamedTuple):
    """Where an episode lies in a video file, in seconds. Format 2 states no end."""

    path: str
    start: float = 0.0
    stop: float | None = None


class Episode(NamedTuple):
    """Where an episode is stored.

    Attributes:
        table: The Parquet file that holds its rows.
        videos: Its video, for each camera that has one.
    """

    number: int
    length: int
    table: str
    videos: dict[str, VideoSpan]


class Metadata(NamedTuple):
    """What `meta/` states. Episodes and the texts of tasks are keyed by their numbers."""

    fps: float
    features: dict[str, dict[str, Any]]
    episodes: dict[int, Episode]
    tasks: dict[int, str]


def read_metadata(folder: Folder) -> Metadata:
    """The metadata of a data set in any of the formats."""
    info = json_of(folder.files(["meta/info.json"]))
    with blaming(lambda: f"meta/ of {folder.shown} is corrupt, or lacks an entry"):
        version, features = str(info["codebase_version"]), dict(info["features"])
        if not version.startswith(("v2.", "v3.")):
            raise SourceError(
                f"{folder.shown} is in LeRobot's format {version}, and only v2.0, v2.1 and v3 "
                "can be read. Convert it with LeRobot's own scripts."
            )
        cameras = [name for name, feature in features.items() if feature["dtype"] == "video"]
        is_v2 = version.startswith("v2.")
        listed = list((_episodes_v2 if is_v2 else _episodes_v3)(folder, info, cameras))
        episodes = {episode.number: episode for episode in listed}
        if len(episodes) < len(listed):
            raise ValueError("it lists an episode twice")
        tasks = _tasks_v2(folder) if is_v2 else _tasks_v3(folder)
        return Metadata(float(info["fps"]), features, episodes, tasks)


def _episodes_v2(folder: Folder, info: Any, cameras: list[str]) -> Iterator[Episode]:
    for row in parsed_lines(folder.files(["meta/episodes.jsonl"]), 0):
        number = int(row["episode_index"])
        place = {"episode_index": number, "episode_chunk": number // int(info["chunks_size"])}
        videos = {
            key: VideoSpan(info["video_path"].format(**place, video_key=key)) for key in cameras
        }
        yield Episode(number, int(row["length"]), info["data_path"].format(**place), videos)


def _episodes_v3(folder: Folder, info: Any, cameras: list[str]) -> Iterator[Episode]:
    def path(template: str, row: Any, prefix: str, **more: str) -> str:
        # Some writers name the columns with an underscore, and store every number as a float.
        keys = "chunk_index", "file_index"
        place = {k: int(row.get(f"{prefix}/{k}", row.get(f"{prefix}_{k}"))) for k in keys}
        return str(info[template].format(**place, **more))

    names = [n for n in folder.names if n.startswith("meta/episodes/") and n.endswith(".parquet")]
    for file in map(folder.parquet, sorted(names) or ["meta/episodes/chunk-000/file-000.parquet"]):
        columns = [name for name in file.schema_arrow.names if not name.startswith("stats/")]
        for row in file.read(columns, use_threads=False).to_pylist():
            videos = {}
            for key in cameras:
                start = row.get(f"videos/{key}/from_timestamp")
                if start is not None:
                    video = path("video_path", row, f"videos/{key}", video_key=key)
                    stop = row.get(f"videos/{key}/to_timestamp")
                    videos[key] = VideoSpan(video, float(start), stop)
            table = path("data_path", row, "data")
            yield Episode(int(row["episode_index"]), int(row["length"]), table, videos)


def _tasks_v2(folder: Folder) -> dict[int, str]:
    rows = parsed_lines(folder.files(["meta/tasks.jsonl"]), 0)
    return {int(row["task_index"]): row["task"] for row in rows}


def _tasks_v3(folder: Folder) -> dict[int, str]:
    """The text is a pandas index, which is stored as a column that may have no name of its own."""
    columns = folder.parquet("meta/tasks.parquet").read(use_threads=False).to_pydict()
    texts = columns["task" if "task" in columns else "__index_level_0__"]
    return dict(zip(map(int, columns["task_index"]), texts, strict=True))


def find_stats(folder: Folder) -> FileSet | None:
    """The file of statistics. Format 2.1 has them for each episode, and the others for the set."""
    names = [n for n in ("meta/episodes_stats.jsonl", "meta/stats.json") if n in folder.names]
    return folder.files(names[:1]) if names else None


def read_stats(file: FileSet) -> Stats:
    """The statistics of the whole data set, by feature and then by kind, such as "mean"."""
    with blaming(lambda: f"{file.shown(0)} is corrupt, or lacks an entry"):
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
