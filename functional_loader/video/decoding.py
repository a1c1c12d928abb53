"""Gives chosen frames of a video, and its true length."""

import dataclasses
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from functional_loader._media.encoded import as_encoded
from functional_loader._media.frames import open_video
from functional_loader._media.pixels import View
from functional_loader._util import arguments
from functional_loader._util.tensors import Array
from functional_loader.images.crops import Resize, as_resize


@dataclasses.dataclass(frozen=True)
class Info:
    """What a video really holds, whatever its header claims.

    Attributes:
        frames: The number of frames in a decode from the start.
        fps: The mean number of frames a second.
        seconds: `frames / fps`.
        height: Of an upright frame, in pixels.
        width: Of an upright frame, in pixels.
        pixel_aspect: The width of a pixel over its height, as a player shows it.
    """

    frames: int
    fps: float
    seconds: float
    height: int
    width: int
    pixel_aspect: float


def info(data: Any) -> Info:
    """Returns a video's length, rate and size. It takes and raises what `decode` does."""
    video = open_video(as_encoded(data))
    (width, height), fps = video.size, video.facts.fps
    return Info(len(video), fps, len(video) / fps, height, width, video.pixel_aspect)


def decode(
    data: Any,
    frames: Iterable[int] | None = None,
    *,
    size: int | tuple[int, int] | Resize | None = None,
) -> NDArray[np.uint8]:
    """Returns frames as upright RGB uint8, time × height × width × 3.

    Args:
        data: Encoded bytes, a path, a URL, or Hugging Face's dict of `bytes` and `path`.
        frames: Their numbers in a decode from the start, in any order and with any repeats. A
            negative one counts from the end. By default, all of them.
        size: The side, or the `(height, width)`, to which each frame is stretched. Or an
            `images.Resize`, which can keep its proportions.

    Raises:
        OSError: The file is empty, truncated, corrupt or no video, or the result is over 4 GiB.
        IndexError: The video has no such frame.

    Frames equal those of a decode from the start, whatever the edit lists, rates or headers. The
    stream is the one that a player chooses. Colour follows the file's matrix and range, or else
    BT.601. HDR is not tone-mapped, interlacing is not removed, and pixels that are not square stay
    as stored. Alpha is blended on white, except that the separate alpha of VP8 and VP9 is not read.
    A size that changes midway is scaled to the first frame's.

    The first use of a file lists its packets, and a read then decodes from the nearest key frame.
    For H.264, HEVC, AV1 and VP9 in MP4 or MOV, listing reads only the index. Other containers are
    read whole, and AVI, older codecs and interlaced video are decoded whole. For speed, store MP4
    with a key frame every second or two, at about the size that you train on.
    """
    view = View(as_resize("video.decode", size))
    video = open_video(as_encoded(data))
    numbers = np.arange(len(video)) if frames is None else _numbers(frames, len(video))
    return video.read(numbers, view)


def _numbers(frames: Any, length: int) -> Array:
    if isinstance(frames, range) and frames:
        _numbers([frames[0], frames[-1]], length)  # Before a vast range becomes an array.
    given = np.asarray(list(frames) if isinstance(frames, Iterable) else frames)
    if given.ndim != 1 or (given.size and given.dtype.kind not in "iu"):
        rule = "a list of frame numbers, such as [0] or range(16)"
        raise arguments.refusal("video.decode's frames", frames, rule)
    outside = given[(given < -length) | (given >= length)]
    if outside.size:
        raise IndexError(f"Frame {outside[0]} is out of range: the video has {length} frames.")
    return given.astype(np.int64) % length
