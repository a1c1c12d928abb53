"""The features of a data set, each read by row. A camera's rows are decoded as they are read.

Every column can give an `excerpt`: one episode of it, which reads no table again.
"""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from functional_loader._media.encoded import InFile, naming
from functional_loader._media.frames import Video, open_video
from functional_loader._media.pixels import View
from functional_loader._util.arrays import ArrayRows
from functional_loader._util.tensors import Array
from functional_loader.errors import SourceError
from functional_loader.images.crops import Resize
from functional_loader.images.decoding import Upright
from functional_loader.sources.adapters.description import describe
from functional_loader.sources.time_windows import Excerpt
from functional_loader.storage.block_reads import gather
from functional_loader.storage.file_set import FileSet
from functional_loader.storage.file_source import RecordLayout

_BY_COUNT = "To pair row k with frame k, pass sources.allow(root, 'timestamps') as the root."


class Numbers(ArrayRows):
    """A feature that is held in memory."""

    def excerpt(self, episode: int, rows: slice) -> Excerpt:
        return Excerpt(ArrayRows(self.array[rows].copy()), rows.start)


class Tasks:
    """The text of each row's task."""

    def __init__(self, numbers: Array, texts: Mapping[int, str]) -> None:
        self._numbers, self._texts = numbers.ravel(), texts

    def __getitems__(self, rows: Sequence[int]) -> list[str]:
        return [self._texts[number] for number in self._numbers[rows].tolist()]

    def excerpt(self, episode: int, rows: slice) -> Excerpt:
        texts: Any = self.__getitems__(list(range(rows.start, rows.stop)))
        return Excerpt(texts, rows.start)


class _Camera:
    """The base of a camera. `numbers` are the data set's numbers for the episodes in `layout`."""

    _is_array = True  # What it reads is new, so nothing need copy it.

    def __init__(
        self, name: str, layout: RecordLayout, numbers: Array, size: Resize | None
    ) -> None:
        self._name, self._layout, self._numbers, self._size = name, layout, numbers, size

    def __getitems__(self, rows: Sequence[int]) -> list[Array]:
        return gather(self._layout, rows, self._frames)

    def _frames(self, episode: int, places: list[int]) -> list[Array]:
        raise NotImplementedError

    def _where(self, episode: int) -> str:
        return f"Episode {self._numbers[episode]}, camera {self._name!r}"


class VideoCamera(_Camera):
    """A camera whose frames are in video files.

    Args:
        places: A row for each episode: its file's number, its first frame there, and its number of
            frames there, or -1 if that is the whole file.
        timestamps: Each row's time within its episode. Without them, rows and frames are counted.
    """

    def __init__(
        self, files: FileSet, places: Array, fps: float, timestamps: Array | None, *camera: Any
    ) -> None:
        super().__init__(*camera)
        self._files, self._places, self._fps, self._timestamps = files, places, fps, timestamps

    def excerpt(self, episode: int, rows: slice) -> "VideoCamera":
        return self

    def _frames(self, episode: int, places: list[int]) -> list[Array]:
        file, first, span = self._places[episode].tolist()
        where = f"{self._where(episode)}, {self._files.shown(file)}"
        with naming(where):
            video = open_video(InFile(self._files, file))
            # A video with just one frame for each row needs no timestamps, which may be inexact.
            is_one_for_one = (len(video) if span < 0 else span) == self._layout.counts[episode]
            steps = np.array(places) if is_one_for_one else self._steps(episode, where)[places]
            # Frames are counted from the episode's first, since times drift in a long file.
            numbers = first + steps
            if self._has_another_rate(video, episode):
                numbers = np.round(numbers * video.facts.fps / self._fps).astype(np.int64)
            if numbers.max() >= len(video):
                advice = (
                    "" if steps.tolist() == places else f" That is by its timestamp. {_BY_COUNT}"
                )
                raise SourceError(
                    f"{where}: the video has {len(video)} frames, but frame {max(places)} of the "
                    f"episode would be its frame {numbers.max()}. Leave it out with episodes=."
                    f"{advice}"
                )
            return video.read_each(numbers, View(self._size))

    def _steps(self, episode: int, where: str) -> Array:
        """For each row of an episode, how many frames after the episode's start it was recorded."""
        start, stop = self._layout.bounds[episode : episode + 2].tolist()
        if self._timestamps is None:
            return np.arange(stop - start)
        times = self._timestamps[start:stop].astype(np.float64)
        if not (times[0] * self._fps > -0.5 and np.all(np.diff(times) > 0)):
            raise SourceError(
                f"{where}: the episode's timestamps do not rise from 0 or more, and the video does "
                f"not have one frame for each row. {_BY_COUNT}"
            )
        return np.round(times * self._fps).astype(np.int64)

    def _has_another_rate(self, video: Video, episode: int) -> bool:
        one_for_one = len(video) in (1, self._layout.counts[episode])
        return not one_for_one and abs(video.facts.fps / self._fps - 1) > 0.1


class ImageCamera(_Camera):
    """A camera with an encoded picture in each row of `table`.

    `first_rows` says where each episode begins there.
    """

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
        return self._size(data) if self._size else Upright(data, exif=True).whole()
