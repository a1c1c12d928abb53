"""Opens a file with PyAV, on the calling thread alone, and closes it whatever happens."""

import contextlib
from collections.abc import Iterator
from typing import Any

from functional_loader import extras
from functional_loader.images.stored import MAX_PIXELS
from functional_loader.sources.media.cut_off import cut_off
from functional_loader.sources.media.inputs import File, damaged

_MP4_BOXES = (b"ftyp", b"moov", b"mdat", b"free", b"wide", b"skip")
# A playlist would make FFmpeg open the files and URLs that it lists.
_NOTHING_ELSE = {"protocol_whitelist": "none"}
# An MP4's index says all that is needed, so FFmpeg need not parse or decode packets to find out.
_INDEX_ONLY = {"probesize": "32", "fflags": "+noparse+nofillin"}
DECODER_OPTIONS = {"max_pixels": str(MAX_PIXELS), "threads": "1"}


def pyav(kind: str = "video") -> Any:
    return extras.require("av", kind, f"Decoding {kind}")


def is_mp4(file: File) -> bool:
    return file.read_at(4, 4) in _MP4_BOXES


@contextlib.contextmanager
def as_damage(kind: str) -> Iterator[None]:
    """Blames the file for FFmpeg's errors."""
    try:
        yield
    except MemoryError:
        raise
    except pyav(kind).FFmpegError as error:
        # Not chained: FFmpeg's errno would tell `on_error` that the machine is at fault.
        raise damaged(kind, error.strerror) from None


@contextlib.contextmanager
def best_stream(file: File, kind: str, *, index_only: bool = False) -> Iterator[Any]:
    """The "video" or "audio" stream that a player would choose."""
    av = pyav(kind)
    with as_damage(kind), _open(file, kind, index_only) as container:
        stream = container.streams.best(kind)
        if stream is None or stream.disposition & av.stream.Disposition.attached_pic:
            raise OSError(f"file has no {kind} stream. Leave it out of the data.")
        if stream.codec_context is None:
            raise OSError(f"{kind} is in a codec that PyAV cannot decode. Encode it again.")
        for other in container.streams:
            if other.index != stream.index:
                other.discard = av.stream.Discard.all
        stream.codec_context.thread_count = 1
        yield stream


def indexed_bytes(stream: Any, file: File) -> range:
    """The part of an MP4 file that holds the packets in its index. Refuses a cut-off file."""
    spans = [(entry.pos, entry.pos + entry.size) for entry in stream.index_entries] or [(0, 0)]
    stop = max(stop for _, stop in spans)
    if stop > file.size:
        raise cut_off(stream.type)
    return range(min(spans)[0], stop)


def _open(file: File, kind: str, index_only: bool) -> Any:
    av = pyav(kind)
    # Old files' tags are seldom UTF-8. Later releases of PyAV forgive that unasked.
    lenient = {"metadata_errors": "replace"} if av.__version__.startswith("18.") else {}
    file.seek(0)
    try:
        return av.open(
            file,
            "r",
            options=DECODER_OPTIONS | ({"skip_frame": "all"} if index_only else {}),
            container_options=_NOTHING_ELSE | (_INDEX_ONLY if index_only else {}),
            **lenient,
        )
    except av.FFmpegError:  # Even for want of memory: only a damaged header asks for much.
        raise OSError(
            f"{kind} file is truncated, damaged or in no format that FFmpeg reads: its "
            f"{file.size:,} bytes begin with {file.read_at(0, 16)!r}."
        ) from None
