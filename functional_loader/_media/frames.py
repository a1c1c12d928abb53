"""Reads any frames of a video, equal to those of a decode from the start.

A video's table, from `scanning`, says which packet holds each frame and where decoding must begin.
So a read decodes only from the nearest key frame.
"""

import contextlib
import json
from array import array
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from functional_loader._media.containers import as_corruption, is_mp4, pyav
from functional_loader._media.encoded import (
    Encoded,
    InFile,
    InMemory,
    InStream,
    check_fits,
    corrupt,
    opened,
)
from functional_loader._media.packets import Codec, Packets
from functional_loader._media.pixels import View, filters_for, to_rgb
from functional_loader._media.scanning import COLUMNS, Facts, scan
from functional_loader._util.lru import Recent
from functional_loader._util.tensors import Array
from functional_loader.images.orientation import Orientation
from functional_loader.images.stored import Size
from functional_loader.storage.file_set import FileSet
from functional_loader.storage.index_format import Index
from functional_loader.storage.indexes import index_of

_LARGE = 2**24
_tables: Recent[Index] = Recent(256)


class Video:
    """A video and its table. It holds no decoder and no descriptor.

    Attributes:
        size: The width and height of an upright frame.
        pixel_aspect: The width of an upright pixel over its height.
        keys: For each frame, the packet at which decoding must begin.
    """

    def __init__(self, encoded: Encoded, rows: Array, notes: Array) -> None:
        found = json.loads(notes.tobytes())
        if isinstance(found, str):
            raise OSError(found)
        self.facts = facts = Facts(*found)
        self._orientation = Orientation(*facts.orientation)
        self.size = self._orientation.turn_size((facts.width, facts.height))
        self.pixel_aspect = facts.pixel_aspect ** (-1 if self._orientation.swap else 1)
        positions, sizes, stamps = rows.T[:3]
        self._packets = Packets(
            encoded, positions, sizes, stamps, facts.codec and Codec(*facts.codec)
        )
        self._shown, self.keys, self._times = rows[: facts.frames].T[3:]

    def __len__(self) -> int:
        return self.facts.frames

    def time(self, frame: int) -> float:
        """The seconds from the first frame to this one."""
        return int(self._times[frame]) * self.facts.tick

    def nearest(self, seconds: Any) -> Array:
        """The frames that begin nearest to these times."""
        ticks = np.asarray(seconds) / self.facts.tick
        after = self._times.searchsorted(ticks).clip(0, len(self) - 1)
        before = (after - 1).clip(0)
        is_earlier = ticks - self._times[before] <= self._times[after] - ticks
        return np.asarray(np.where(is_earlier, before, after))

    def size_of(self, view: View) -> Size:
        """The width and height of the frames that `read` gives."""
        cut = view.cut(self.size, self.pixel_aspect)
        return cut.frame or cut.size

    def read(self, numbers: Array, view: View) -> Array:
        """These frames, in this order, as time × height × width × 3."""
        width, height = self.size_of(view)
        self._check_fits(len(numbers), view)
        out = np.empty((len(numbers), height, width, 3), np.uint8)
        self._convert(numbers, view, out)
        return out

    def read_each(self, numbers: Array, view: View) -> list[Array]:
        """The same as separate arrays, which saves a copy. A repeated frame is one array."""
        self._check_fits(len(numbers), view)
        out: list[Any] = [None] * len(numbers)
        self._convert(numbers, view, out)
        return out

    def _check_fits(self, count: int, view: View) -> None:
        width, height = self.size_of(view)
        what = f"{count:,} frames of {width} × {height} pixels"
        advice = "Ask for fewer frames, or for a smaller size=."
        check_fits("video", what, count * width * height * 3, advice)

    def _convert(self, numbers: Array, view: View, out: Array | list[Array]) -> None:
        """Decodes each of these frames once, and puts it in all its places in `out`."""
        cut, stored = view.cut(self.size, self.pixel_aspect), (self.facts.width, self.facts.height)
        filters = filters_for(cut, view.box is not None, stored, self._orientation)
        places: dict[int, list[int]] = {}
        for place, packet in enumerate(self._shown[numbers].tolist()):
            places.setdefault(packet, []).append(place)

        def keep(frame: Any) -> None:
            with as_corruption("video"):
                pixels = cut.framed(to_rgb(frame, filters, view.background))
            for place in places[frame.pts]:
                out[place] = pixels

        for key, wanted in self._runs(np.unique(numbers)):
            self._decode(key, wanted, keep)

    def _runs(self, numbers: Array) -> Iterator[tuple[int, set[int]]]:
        """Each key packet to jump to, with the wanted packets that are reached from there."""
        first, last, wanted = 0, -2, set[int]()
        for key, packet in np.stack([self.keys[numbers], self._shown[numbers]], 1).tolist():
            if key > last + 1:
                if wanted:
                    yield first, wanted
                first, wanted = key, set()
            wanted.add(packet)
            last = max(last, packet)
        if wanted:
            yield first, wanted

    def _decode(self, key: int, wanted: set[int], keep: Callable[[Any], None]) -> None:
        """Decodes from `key`, or else from further back: containers may flag false key frames."""
        origin, step = int(self.keys[0]), 1
        while key > origin:
            try:
                return self._decode_from(key, wanted, keep, jumps=True)
            except OSError:
                key = int(self.keys[max(0, self.keys.searchsorted(key) - step)])
                step *= 4
        return self._decode_from(origin, wanted, keep, jumps=False)

    def _decode_from(
        self, key: int, wanted: set[int], keep: Callable[[Any], None], *, jumps: bool
    ) -> None:
        """Calls `keep` with each wanted frame. After a jump, a real key frame must come first."""
        run, missing, begun = range(key, max(wanted) + 1), set(wanted), False
        frames = self._packets.decode(run, seek=jumps, only=wanted if self.facts.skips else None)
        with contextlib.closing(frames):
            for frame in frames:
                begun = begun or (frame.pts == key and frame.key_frame)
                if frame.is_corrupt and (begun or frame.pts in missing):
                    raise corrupt("video", f"packet {frame.pts} does not decode")
                if frame.pts in missing and (begun or not jumps):
                    keep(frame)
                    missing.remove(frame.pts)
        if missing:
            raise corrupt("video", f"packet {min(missing)} gives no frame")


def open_video(encoded: InMemory | InFile) -> Video:
    """The video, from a table that this process or the disk keeps, where one does."""

    def table() -> Index:
        if isinstance(encoded, InFile) and _is_worth_storing(encoded):
            return stored_tables(encoded.files.only([encoded.file]))
        return scan(encoded)

    index = _tables.get(encoded.key(), table)
    return Video(encoded, index.rows, index.notes)


def _is_worth_storing(encoded: InFile) -> bool:
    """A small local MP4 is scanned again for about the cost of one frame. Others are read whole."""
    with opened(encoded, "video") as file:
        return encoded.files.remote or encoded.size >= _LARGE or not is_mp4(file)


def stored_tables(files: FileSet) -> Index:
    """The tables of these files, from the cache of indexes. A bad file's notes are its error."""

    def scan_file(reader: Any, name: str, size: int) -> Index:
        try:
            return scan(InStream(reader.raw, size))
        except OSError as error:
            if error.errno:  # The machine's fault, which the next run may not meet.
                raise
            return Index.of_file(array("q"), COLUMNS, json.dumps(str(error)).encode())

    # Another release of FFmpeg may find other frames, or decode what this one cannot.
    return index_of(files, f"video-av{pyav().__version__}", scan_file)
