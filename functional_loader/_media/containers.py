"""Opens a file with PyAV, and refuses one that is truncated.

Decoders treat the end of a truncated file as its real end, so the length that the container states
is checked first. An MP4's packets are checked against its index. A transport stream and a bare MP3
or AAC stream state no length, so truncation cannot be noticed in them.

FFmpeg runs on the calling thread alone, and never opens another file or URL.
"""

import contextlib
from collections.abc import Iterator
from typing import Any, Literal

from functional_loader._media.encoded import File, corrupt
from functional_loader._util import extras
from functional_loader.images.stored import MAX_PIXELS

_MATROSKA, _SEGMENT = b"\x1a\x45\xdf\xa3", b"\x18\x53\x80\x67"
_CHUNKS_SEARCHED = 64
_OGG_HEADER, _LONGEST_OGG_PAGE = 27, 65_307


def truncated(kind: str) -> OSError:
    return OSError(
        f"{kind} file is truncated: it ends before the {kind} does. Copy or download it again."
    )


def check_whole(file: File, kind: str) -> None:
    """Raises if the container states that it is longer than the file."""
    stated = _STATED_SIZE.get(file.read_at(0, 4))
    if stated and stated(file) > file.size:
        raise truncated(kind)


def _chunks_end(file: File, order: Literal["little", "big"]) -> int:
    """Where the samples of a WAV, AIFF or AVI file end. Writers often get the outer size wrong."""
    start = 12
    for _ in range(_CHUNKS_SEARCHED):
        header = file.read_at(start, 12)
        size = int.from_bytes(header[4:8], order)
        if header[:4] in (b"data", b"SSND") or header[8:] == b"movi":
            # A program that writes to a pipe cannot know the size, and states about 2 or 4 GiB.
            is_unknown = 0x7F00_0000 <= size <= 0x8000_0000 or size >= 0xFFFF_F000
            return 0 if is_unknown else start + 8 + size
        start += 8 + size + size % 2
    return 0


def _segment_end(file: File) -> int:
    """Where a Matroska or WebM file's content ends. A live recording leaves that open."""
    head = file.read_at(0, 256)
    before, _, after = head.partition(_SEGMENT)
    if not after or not after[0]:
        return 0
    width = 9 - after[0].bit_length()  # The size's first set bit says how many bytes it has.
    unknown = 2 ** (7 * width) - 1
    size = int.from_bytes(after[:width]) & unknown
    return 0 if size == unknown else len(before) + len(_SEGMENT) + width + size


def last_ogg_page(file: File) -> bytes:
    """From its header to the end of the file."""
    tail = file.read_at(max(0, file.size - _LONGEST_OGG_PAGE), _LONGEST_OGG_PAGE)
    _, found, rest = tail.rpartition(b"OggS\0")
    return found and found + rest


def _last_page_end(file: File) -> int:
    """Where the last page of an Ogg file says that it ends."""
    page = last_ogg_page(file)
    if not page:
        return 0
    parts = int.from_bytes(page[_OGG_HEADER - 1 : _OGG_HEADER])
    return file.size - len(page) + _OGG_HEADER + parts + sum(page[_OGG_HEADER:][:parts])


_STATED_SIZE = {
    b"RIFF": lambda file: _chunks_end(file, "little"),
    b"FORM": lambda file: _chunks_end(file, "big"),
    _MATROSKA: _segment_end,
    b"OggS": _last_page_end,
}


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
def as_corruption(kind: str) -> Iterator[None]:
    """Reports FFmpeg's errors as those of a corrupt file."""
    try:
        yield
    except MemoryError:
        raise
    except pyav(kind).FFmpegError as error:
        # Not chained: FFmpeg's errno would tell `on_error` that the machine is at fault.
        raise corrupt(kind, error.strerror) from None


@contextlib.contextmanager
def best_stream(file: File, kind: str, *, index_only: bool = False) -> Iterator[Any]:
    """The "video" or "audio" stream that a player would choose."""
    av = pyav(kind)
    with as_corruption(kind), _open(file, kind, index_only) as container:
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
    """The part of an MP4 file that holds the packets in its index. Refuses a truncated file."""
    spans = [(entry.pos, entry.pos + entry.size) for entry in stream.index_entries] or [(0, 0)]
    stop = max(stop for _, stop in spans)
    if stop > file.size:
        raise truncated(stream.type)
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
    except av.FFmpegError:  # Even for want of memory: only a corrupt header asks for much.
        raise OSError(
            f"{kind} file is truncated, corrupt or in no format that FFmpeg reads: its "
            f"{file.size:,} bytes begin with {file.read_at(0, 16)!r}."
        ) from None
