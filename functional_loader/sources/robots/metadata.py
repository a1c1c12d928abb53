"""Reads `meta/` of LeRobot's formats 2.0, 2.1 and 3.0 into one form. No stated total is trusted."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from functional_loader.errors import SourceError
from functional_loader.sources.json_lines import parsed_lines
from functional_loader.sources.robots.folder import Folder, json_of
from functional_loader.sources.storage.block_reads import blaming


class Episode(NamedTuple):
    """Where an episode is stored.

    Attributes:
        videos: For each camera that has one: its file, and the episode's first second there.
    """

    number: int
    length: int
    table: str
    videos: dict[str, tuple[str, float]]


class Metadata(NamedTuple):
    fps: float
    features: dict[str, dict[str, Any]]
    episodes: dict[int, Episode]
    tasks: dict[int, str]


def read_metadata(folder: Folder) -> Metadata:
    info = json_of(folder.files(["meta/info.json"]))
    with blaming(lambda: f"meta/ of {folder.shown} is damaged, or lacks an entry"):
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
        videos = {key: (info["video_path"].format(**place, video_key=key), 0.0) for key in cameras}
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
            videos = {
                key: (path("video_path", row, f"videos/{key}", video_key=key), float(start))
                for key in cameras
                if (start := row.get(f"videos/{key}/from_timestamp")) is not None
            }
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
