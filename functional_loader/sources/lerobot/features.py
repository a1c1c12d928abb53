"""The features of a data set, each read by row. A camera's rows are decoded as they are read.

Every column can give an `excerpt`: one episode of it, which reads no table again.
"""

import copy
import io
import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from functional_loader._media.encoded import InFile, naming
from functional_loader._media.frames import Video, open_video
from functional_loader._media.pixels import View
from functional_loader._util.arrays import ArrayRows
from functional_loader._util.tensors import Array
from functional_loader.errors import SourceError
from functional_loader.images.decoding import Upright
from functional_loader.images.stored import Size
from functional_loader.sources.adapters.description import describe
from functional_loader.sources.arrow.rows import ArrowRows
from functional_loader.sources.lerobot.metadata import Episode
from functional_loader.sources.time_windows import Excerpt
from functional_loader.storage.block_reads import blaming, gather, survey
from functional_loader.storage.file_set import FileSet
from functional_loader.storage.file_source import RecordLayout


class Numbers(ArrayRows):
    def excerpt(self, episode: int, rows: slice) -> Excerpt:
        return Excerpt(ArrayRows(self.array[rows].copy()), rows.start)


class Tasks:
    def __init__(self, numbers: Array, texts: Mapping[int, str]) -> None:
        self._numbers, self._texts = numbers.ravel(), texts

    def __getitems__(self, rows: Sequence[int]) -> list[str]:
        return [self._texts[number] for number in self._numbers[rows].tolist()]

    def excerpt(self, episode: int, rows: slice) -> Excerpt:
        texts: Any = self.__getitems__(list(range(rows.start, rows.stop)))
        return Excerpt(texts, rows.start)


class _Camera:
    """`numbers` are what the data set calls the episodes in `layout`."""

    _is_array = True  # What it reads is new, so nothing need copy it.

    def __init__(self, name: str, layout: RecordLayout, numbers: Array, size: Size | None) -> None:
        self._name, self._layout, self._numbers, self._size = name, layout, numbers, size

    def __getitems__(self, rows: Sequence[int]) -> list[Array]:
        return gather(self._layout, rows, self._frames)

    def _frames(self, episode: int, places: list[int]) -> list[Array]:
        raise NotImplementedError

    def _where(self, episode: int) -> str:
        return f"Episode {self._numbers[episode]}, camera {self._name!r}"


class VideoCamera(_Camera):
    """`places` has a row for each episode: its file's number, and its first frame there."""

    def __init__(self, files: FileSet, places: Array, fps: float, *camera: Any) -> None:
        super().__init__(*camera)
        self._files, self._places, self._fps = files, places, fps

    def excerpt(self, episode: int, rows: slice) -> "VideoCamera":
        return self

    def _frames(self, episode: int, places: list[int]) -> list[Array]:
        file, first = self._places[episode].tolist()
        where = f"{self._where(episode)}, {self._files.shown(file)}"
        with naming(where):
            video = open_video(InFile(self._files, file))
            # Frames are counted, since the times drift in a file that joins many episodes.
            numbers = first + np.array(places)
            if self._has_another_rate(video, episode):
                numbers = np.round(numbers * video.facts.fps / self._fps).astype(np.int64)
            if numbers.max() >= len(video):
                raise SourceError(
                    f"{where}: the video has {len(video)} frames, but frame {max(places)} of the "
                    f"episode would be its frame {numbers.max()}. Leave it out with episodes=."
                )
            return video.read_each(numbers, View(self._size))

    def _has_another_rate(self, video: Video, episode: int) -> bool:
        one_for_one = len(video) in (1, self._layout.counts[episode])
        return not one_for_one and abs(video.facts.fps / self._fps - 1) > 0.1


class ImageCamera(_Camera):
    """`table` has a picture in each row, and `first_rows` says where each episode begins there."""

    def __init__(self, table: Any, first_rows: Array, *camera: Any) -> None:
        super().__init__(*camera)
        self._table, self._first_rows = table, first_rows

    def excerpt(self, episode: int, rows: slice) -> "ImageCamera":
        first, part = int(self._first_rows[episode]), copy.copy(self)
        part._table = Excerpt(self._table.read_block(first, first + rows.stop - rows.start), first)
        return part

    def _frames(self, episode: int, places: list[int]) -> list[Array]:
        rows = describe(self._table).read((self._first_rows[episode] + places).tolist())
        with naming(self._where(episode)):
            return [self._decode(row[self._name]) for row in rows]

    def _decode(self, stored: Any) -> Array:
        data = stored.get("bytes") if isinstance(stored, dict) else stored
        if not isinstance(data, bytes):
            raise OSError("the table holds no picture for this frame. Leave it out with episodes=.")
        image = Upright(data, exif=True)
        return image.resized((0, 0, *image.size), self._size) if self._size else image.whole()


# JOINED: Loads the episodes' numbers into arrays, so that a window anywhere costs no decoding.


class Tables(NamedTuple):
    """The rows of some episodes, one episode after another.

    Attributes:
        first_rows: Where each episode begins among all the rows of all the files.
    """

    columns: dict[str, Array]
    first_rows: Array


def load_tables(
    files: FileSet, episodes: Sequence[Episode], names: list[str], images: list[str]
) -> Tables:
    """The columns `names`. The files must also have the columns `images`, which are not read."""
    number_of = {files.name(file): file for file in range(len(files))}
    wanted = list(dict.fromkeys([*names, "episode_index"]))
    loaded = survey(files, lambda files, file: _load(files, file, wanted, images))
    before = np.cumsum([0, *(len(columns["episode_index"]) for columns in loaded)])
    runs, places = [_runs(columns["episode_index"].ravel()) for columns in loaded], []
    for episode in episodes:
        file = number_of[episode.table]
        places.append(
            (file, _rows_of(episode, runs[file].get(episode.number, []), files.shown(file)))
        )
    columns = {}
    for name in names:
        with blaming(lambda: f"The files of {files.root} disagree on the shape of a feature"):
            columns[name] = np.concatenate([loaded[file][name][rows] for file, rows in places])
        for stored in loaded:
            del stored[name]
    return Tables(columns, np.array([before[file] + rows.start for file, rows in places]))


def _load(files: FileSet, file: int, names: list[str], images: list[str]) -> dict[str, Array]:
    import pyarrow.parquet as pq

    with blaming(lambda: f"{files.shown(file)} is cut off, damaged or not a Parquet file"):
        # One request for a file of numbers, but none for the bytes of pictures.
        content = files.open(file) if images else io.BytesIO(files.content(file))
        reader = pq.ParquetFile(content, pre_buffer=False)
        if missing := set(names + images).difference(reader.schema_arrow.names):
            raise SourceError(
                f"{files.shown(file)} has no column {min(missing)!r}, which meta/info.json "
                f"promises. It has {reader.schema_arrow.names}. Choose among them with features=."
            )
        table = reader.read(names, use_threads=False)
        return {name: _as_array(table.select([name])) for name in names}


def _as_array(table: Any) -> Array:
    """A table's one column: of numbers where its rows have one shape, and of objects otherwise."""
    import pyarrow as pa

    values, shape = table.column(0).combine_chunks(), [table.num_rows]
    values = getattr(values, "storage", values)
    while hasattr(values, "value_lengths") and len(values) and not values.null_count:
        lengths = values.value_lengths().to_numpy()
        if np.ptp(lengths):
            break
        shape.append(int(lengths[0]))
        values = values.flatten()
    is_number = pa.types.is_integer, pa.types.is_floating, pa.types.is_boolean
    if any(test(values.type) for test in is_number) and not values.null_count:
        numbers: Array = values.to_numpy(zero_copy_only=False)
        return numbers.reshape(shape)
    rows = ArrowRows(table).__getitems__(range(table.num_rows))
    return np.fromiter((row[table.column_names[0]] for row in rows), object, len(rows))


def _runs(numbers: Array) -> dict[int, list[slice]]:
    """For each episode in a file, the runs of rows that have its number."""
    starts = np.flatnonzero(np.diff(numbers, prepend=-1)).tolist()
    runs: dict[int, list[slice]] = {}
    for start, stop in itertools.pairwise([*starts, len(numbers)]):
        runs.setdefault(int(numbers[start]), []).append(slice(start, stop))
    return runs


def _rows_of(episode: Episode, runs: list[slice], file: str) -> slice:
    lengths = [run.stop - run.start for run in runs]
    if lengths != [episode.length]:
        found = sum(lengths) if len(runs) < 2 else f"them in {len(runs)} places"
        raise SourceError(
            f"Episode {episode.number} should have {episode.length} frames in a row, but {file} "
            f"has {found}. Leave it out with episodes=."
        )
    return runs[0]
