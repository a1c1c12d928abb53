"""The features of a data set, each read by row. A camera's rows are decoded as they are read.

Every column can give an `excerpt`: one episode of it, which reads no table again.
"""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from functional_loader.errors import SourceError
from functional_loader.images.decoding import Upright
from functional_loader.images.stored import Size
from functional_loader.sources.adapters.arrays import ArrayRows
from functional_loader.sources.adapters.description import describe
from functional_loader.sources.formats.window_rows import Excerpt
from functional_loader.sources.media.frames import Video, open_video
from functional_loader.sources.media.inputs import InFile, naming
from functional_loader.sources.media.pixels import View
from functional_loader.sources.storage.block_reads import gather
from functional_loader.sources.storage.file_set import FileSet
from functional_loader.sources.storage.layout import RecordLayout
from functional_loader.tensors import Array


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
