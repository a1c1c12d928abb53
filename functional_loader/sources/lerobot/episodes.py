"""Robot data in LeRobot's formats. Numbers are held in memory, and pictures decoded when read."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from functional_loader._util import hashing
from functional_loader._util.arrays import Columns
from functional_loader._util.extras import require
from functional_loader._util.tensors import Array
from functional_loader.errors import SourceError
from functional_loader.images.crops import Resize, as_resize
from functional_loader.sources.lerobot.features import (
    ImageCamera,
    Numbers,
    Tasks,
    VideoCamera,
)
from functional_loader.sources.lerobot.metadata import (
    Episode,
    Folder,
    Stats,
    find_stats,
    read_metadata,
    read_stats,
)
from functional_loader.sources.lerobot.selection import (
    check_files,
    chosen_episodes,
    chosen_features,
)
from functional_loader.sources.lerobot.tables import load_tables
from functional_loader.sources.parquet import Parquet
from functional_loader.sources.protocol import Source
from functional_loader.sources.time_windows import WindowRows, checked_offsets
from functional_loader.storage.block_reads import JoinedBlocks, as_blocks, overlaps
from functional_loader.storage.doubts import allowed_for
from functional_loader.storage.file_set import FileSet
from functional_loader.storage.file_source import RecordLayout, checked_index, checked_indices
from functional_loader.storage.listing import PathLike
from functional_loader.storage.range_cache import DEFAULT_LIMIT, RangeCache


class LeRobot:
    """A LeRobot data set of format 2.0, 2.1 or 3: a record for each frame, by feature name.

    Each record also has the text of its `task`. A camera gives RGB uint8, height × width × 3.

    Args:
        root: The folder that holds `meta/`: a path, an object store's URL, or
            `hf://datasets/<owner>/<name>`. The hub's data set is read at its newest version tag, as
            in LeRobot, unless the URL ends in a revision such as `@main`.
        windows: For each feature to stack, the distances in frames of its rows from the record's
            own. A row outside the episode is its first or last, and marked in `<feature>_is_pad`.
        features: The names of those to read, besides any in `windows`. By default, all.
        episodes: The numbers of those to read. By default, all.
        size: The side, or the `(height, width)`, to which every camera is stretched, or an
            `images.Resize`.
        cache: A local folder that keeps what is read from an object store.
        cache_limit: The most bytes that `cache` holds.

    Attributes:
        fps: The frames a second.
        features: For each feature that is read, its entry in `meta/info.json`.
        episodes: For each episode that is read, its number of frames.
        remote: Whether reads wait on a network.

    Everything but the cameras is loaded on opening. From the hub, the files of the chosen episodes
    and cameras are downloaded whole. A missing file, column or row is an error that names the
    episodes, and depth cameras are refused.

    A row's picture is the video's frame `round(from_timestamp * fps) + round(timestamp * fps)`. If
    the video has just one frame for each row, or under `allow(root, "timestamps")`, row k has the
    episode's frame k.
    """

    def __init__(
        self,
        root: PathLike,
        windows: Mapping[str, Iterable[int]] | None = None,
        *,
        features: Iterable[str] | None = None,
        episodes: Iterable[int] | None = None,
        size: int | tuple[int, int] | Resize | None = None,
        cache: PathLike | None = None,
        cache_limit: int = DEFAULT_LIMIT,
    ) -> None:
        require("pyarrow.parquet", "lerobot", "sources.LeRobot")
        self._offsets = {} if windows in (None, {}) else checked_offsets(windows, "windows")
        self._size = as_resize("LeRobot", size)
        self._files: list[FileSet] = []  # A resume and a cache check their contents.
        folder = Folder(root, RangeCache.optional(cache, cache_limit))
        if folder.tag:
            self._resume_advice = (
                f"Release 0.2 read {folder.shown} at main, and not at its tag {folder.tag}. To "
                "resume its state, write @main after the data set's name in the URL."
            )
        meta = read_metadata(folder)
        names = chosen_features(meta, features, self._offsets)
        chosen = chosen_episodes(meta, episodes)
        self.fps, self._stats_file = meta.fps, find_stats(folder)
        self.features = {name: meta.features[name] for name in names}
        self.episodes = {episode.number: episode.length for episode in chosen}
        self._shown, self._tasks = folder.shown, meta.tasks
        self._numbers = np.array(list(self.episodes))
        self._layout = RecordLayout(list(self.episodes.values()))

        check_files(folder, chosen, self._stored_as("video"))
        has_timestamps = "timestamp" in meta.features and "timestamps" not in allowed_for(root)
        by_time = has_timestamps and bool(self._stored_as("video"))
        columns, timestamps = self._table_columns(
            folder, chosen, by_time, cache=cache, cache_limit=cache_limit
        )
        for name in self._stored_as("video"):
            columns[name] = self._video(folder, chosen, name, timestamps)
        self._columns = {name: columns[name] for name in [*names, "task"]}
        self.remote = folder.remote and bool(self._stored_as("video") + self._stored_as("image"))
        if self._stored_as("image"):
            self.read_block = self._read_block

    def __len__(self) -> int:
        return len(self._layout)

    def __getitem__(self, index: int) -> dict[str, Any]:
        return self.__getitems__([checked_index(index, len(self))])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[dict[str, Any]]:
        rows = checked_indices(indices, len(self))
        return self._windows(self._columns, rows).__getitems__(range(len(rows)))

    def __repr__(self) -> str:
        return f"LeRobot({self._shown!r}, episodes={len(self.episodes)}, records={len(self)})"

    @property
    def blocks(self) -> Array | int:
        """The number of frames in each episode."""
        return as_blocks(self._layout.counts)

    @property
    def identity(self) -> str:
        """A digest of the episodes' numbers and lengths, and of the tasks' texts."""
        return f"{hashing.digest(list(self.episodes.items()), sorted(self._tasks.items())):016x}"

    @cached_property
    def stats(self) -> Stats:
        """The stored statistics of the whole data set, as in `stats["action"]["mean"]`."""
        return read_stats(self._stats_file) if self._stats_file else {}

    def record_name(self, index: int) -> str:
        """The record's episode, and its frame there."""
        episode, frame = self._layout.locate(index)
        return f"episode {self._numbers[episode]}, frame {frame}"

    def _stored_as(self, dtype: str) -> list[str]:
        return [name for name, feature in self.features.items() if feature["dtype"] == dtype]

    def _table_columns(
        self, folder: Folder, episodes: list[Episode], by_time: bool, **cache: Any
    ) -> tuple[dict[str, Any], Array | None]:
        """The features that the Parquet files hold and, if `by_time`, each row's timestamp."""
        files = folder.files(list(dict.fromkeys(episode.table for episode in episodes)))
        self._files.append(files)
        images, videos = self._stored_as("image"), self._stored_as("video")
        plain = [name for name in self.features if name not in images + videos]
        needed = {*plain, "task_index", "timestamp"} if by_time else {*plain, "task_index"}
        arrays, first_rows = load_tables(files, episodes, sorted(needed), images)
        if unknown := set(np.unique(arrays["task_index"]).tolist()).difference(self._tasks):
            raise SourceError(
                f"{self._shown} has frames of task {min(unknown)}, which its metadata does not "
                "list. Add the task's text there, or leave its episodes out with episodes=."
            )
        columns: dict[str, Any] = {"task": Tasks(arrays["task_index"], self._tasks)}
        for name in images:
            table = Parquet(list(map(files.location, range(len(files)))), [name], **cache)
            columns[name] = ImageCamera(table, first_rows, *self._camera(name))
        for name in plain:  # As in LeRobot, the metadata's type wins over the stored one.
            dtype, values = self.features[name]["dtype"], arrays[name]
            is_number = values.dtype != object and dtype.startswith(
                ("float", "int", "uint", "bool")
            )
            columns[name] = Numbers(values.astype(dtype, copy=False) if is_number else values)
        return columns, arrays["timestamp"].ravel() if by_time else None

    def _video(
        self, folder: Folder, episodes: list[Episode], name: str, timestamps: Array | None
    ) -> VideoCamera:
        require("av", "lerobot", "sources.LeRobot")
        spans = [episode.videos[name] for episode in episodes]
        paths, file_numbers = np.unique([span.path for span in spans], return_inverse=True)
        places = []
        for file, (_, start, stop) in zip(file_numbers.tolist(), spans, strict=True):
            frames = -1 if stop is None else round((stop - start) * self.fps)
            places.append((file, round(start * self.fps), frames))
        files = folder.files(paths.tolist())
        self._files.append(files)
        return VideoCamera(files, np.array(places), self.fps, timestamps, *self._camera(name))

    def _camera(self, name: str) -> tuple[Any, ...]:
        """The arguments that every kind of camera takes."""
        return name, self._layout, self._numbers, self._size

    def _windows(self, columns: dict[str, Any], rows: Array) -> WindowRows:
        episode, bounds = self._layout.locate_all(rows)[0], self._layout.bounds
        places = np.stack([rows, bounds[episode], bounds[episode + 1] - 1], axis=1)
        return WindowRows(Columns(columns), self._offsets, True, places)

    def _read_block(self, start: int, stop: int) -> Source:
        """Holds the episodes' pictures as they are encoded, so their row groups are read once."""
        parts = []
        for episode, first, last in overlaps(self._layout, start, stop):
            rows = slice(*self._layout.bounds[episode : episode + 2].tolist())
            columns = {
                name: column.excerpt(episode, rows) for name, column in self._columns.items()
            }
            parts.append(self._windows(columns, rows.start + np.arange(first, last)))
        return JoinedBlocks(parts)
