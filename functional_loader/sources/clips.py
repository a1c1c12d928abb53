"""Every clip of long videos as a record. A block is a stretch of one video, decoded once."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from functional_loader._media.encoded import InFile, naming
from functional_loader._media.frames import Video, stored_tables
from functional_loader._media.pixels import View
from functional_loader._util import arguments, hashing
from functional_loader._util.strings import bounds_of
from functional_loader._util.tensors import Array
from functional_loader.images.crops import Resize, as_resize
from functional_loader.sources.protocol import Source
from functional_loader.storage.block_reads import JoinedBlocks, as_blocks, overlaps
from functional_loader.storage.file_set import FileSet
from functional_loader.storage.file_source import FileSource, checked_indices
from functional_loader.storage.listing import PathLike, Paths
from functional_loader.storage.range_cache import DEFAULT_LIMIT

_BLOCK_BYTES = 2**26  # Blocks decide the order under `shuffle(blocks=)`, so this is a format.


class Clips(FileSource[dict[str, Any]]):
    """The clips of videos, as `{"video": frames, "path": the file's name, "start": a number}`.

    `video` is as `video.decode` gives it, and `start` is the number of its first frame. A video
    that is shorter than a clip gives one, which repeats its last frame. A file that cannot be
    opened gives one record, which fails when it is read.

    Args:
        paths: A file, a folder, a glob or a list of them; paths or URLs.
        frames: The number of frames in a clip.
        stride: The distance between the frames within a clip, as in `video.RandomClip`.
        every: The distance from one clip's start to the next one's. By default, `frames * stride`.
        size: The side, or the `(height, width)`, to which frames are stretched, or an
            `images.Resize`.
        cache: A local folder that keeps what is read from an object store.
        cache_limit: The most bytes that `cache` holds.
    """

    _SUFFIXES = (
        *(".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".ts", ".mts", ".m2ts"),
        *(".mpg", ".mpeg", ".flv", ".wmv", ".ogv", ".3gp"),
    )
    _REQUIRES = "av", "video"

    def __init__(
        self,
        paths: Paths,
        frames: int,
        stride: int = 1,
        *,
        every: int | None = None,
        size: int | tuple[int, int] | Resize | None = None,
        cache: PathLike | None = None,
        cache_limit: int = DEFAULT_LIMIT,
    ) -> None:
        self._frames = arguments.count("Clips's frames", frames)
        self._stride = arguments.count("Clips's stride", stride)
        self._span = (self._frames - 1) * self._stride + 1
        self._every = self._frames * self._stride
        if every is not None:
            self._every = arguments.count("Clips's every", every)
        self._view = View(as_resize("Clips", size))
        super().__init__(paths, cache=cache, cache_limit=cache_limit)

    def _open(self, files: FileSet) -> list[int]:
        self._tables = tables = stored_tables(files)
        self._first_rows, self._first_notes = bounds_of(tables.counts), bounds_of(tables.note_sizes)
        blocks = []
        for file in range(len(files)):
            try:
                blocks.append(list(self._block_sizes(self._video(file))))
            except OSError:
                blocks.append([1])
        self._blocks = as_blocks(np.concatenate(blocks))
        return list(map(sum, blocks))

    def __getitems__(self, indices: Sequence[int]) -> list[dict[str, Any]]:
        # One clip at a time: `read_block` is what shares the decoding, in bounded memory.
        located = map(self._layout.locate, checked_indices(indices, len(self)).tolist())
        return [self._decode(file, clip, clip + 1)[0] for file, clip in located]

    @property
    def blocks(self) -> Array | int:
        """The number of clips in each stretch, whose frames take at most 64 MiB."""
        return self._blocks

    @property
    def identity(self) -> str:
        """A digest of the files' relative names, their numbers of clips, and the clips' spacing."""
        return f"{hashing.digest(super().identity, self._frames, self._stride, self._every):016x}"

    def read_block(self, start: int, stop: int) -> Source:
        """Records `start` to `stop`, decoded together. Clips that overlap share their frames."""
        return JoinedBlocks([self._decode(*clips) for clips in overlaps(self._layout, start, stop)])

    def record_name(self, index: int) -> str:
        """The clip's file, and its first frame."""
        file, clip = self._layout.locate(index)
        return f"{self._files.name(file)}, from frame {clip * self._every}"

    def _video(self, file: int) -> Video:
        rows = slice(*self._first_rows[file : file + 2])
        notes = slice(*self._first_notes[file : file + 2])
        return Video(InFile(self._files, file), self._tables.rows[rows], self._tables.notes[notes])

    def _decode(self, file: int, first: int, stop: int) -> "_Stretch":
        with naming(self._files.shown(file)):
            video, starts = self._video(file), np.arange(first, stop) * self._every
            wanted = starts[:, None] + np.arange(self._frames) * self._stride
            numbers = wanted.clip(max=len(video) - 1)
            distinct, places = np.unique(numbers, return_inverse=True)
            frames = video.read(distinct, self._view)
        return _Stretch(frames, places.reshape(numbers.shape), self._files.name(file), starts)

    def _block_sizes(self, video: Video) -> Iterator[int]:
        """The number of clips in each block of a video.

        Where it can, a block ends just after a key frame, so that the next decodes little twice.
        """
        count = max(0, len(video) - self._span) // self._every + 1
        room = _BLOCK_BYTES // (3 * math.prod(video.size_of(self._view)))
        # Clips that overlap share frames, all of which lie on a grid of this spacing.
        grid = math.gcd(self._every, self._stride)
        length = (room - 1) * grid + 1  # Of the stretch whose frames on that grid fill the room.
        most = max(1, room // self._frames, (length - self._span) // self._every + 1)
        keys, first = video.keys[:: self._every][:count], 0
        while count - first > most:
            group = int(keys.searchsorted(keys[first + most]))
            stop = group if group > first else first + most
            yield stop - first
            first = stop
        yield count - first


class _Stretch:
    """Clips of one video. Clip `i` is `frames[places[i]]`."""

    def __init__(self, frames: Array, places: Array, path: str, starts: Array) -> None:
        self._frames, self._places, self._path, self._starts = frames, places, path, starts

    def __len__(self) -> int:
        return len(self._starts)

    def __getitem__(self, index: int) -> dict[str, Any]:
        video = self._frames[self._places[index]]
        return {"video": video, "path": self._path, "start": int(self._starts[index])}
