"""Tells from a file's own framing that its end is missing, which the decoders pass over in silence.

An MP4's packets are checked against its index, in `containers`. A transport stream and a bare MP3
or AAC stream state no length, so they may end anywhere.
"""

from typing import Literal

from functional_loader.sources.media.inputs import File

_MATROSKA, _SEGMENT = b"\x1a\x45\xdf\xa3", b"\x18\x53\x80\x67"
_CHUNKS_SEARCHED = 64
_OGG_HEADER, _LONGEST_OGG_PAGE = 27, 65_307


def cut_off(kind: str) -> OSError:
    return OSError(
        f"{kind} file is truncated: it ends before the {kind} does. Copy or download it again."
    )


def check_whole(file: File, kind: str) -> None:
    stated = _STATED_SIZE.get(file.read_at(0, 4))
    if stated and stated(file) > file.size:
        raise cut_off(kind)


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
    if not (page := last_ogg_page(file)):
        return 0
    parts = int.from_bytes(page[_OGG_HEADER - 1 : _OGG_HEADER])
    return file.size - len(page) + _OGG_HEADER + parts + sum(page[_OGG_HEADER:][:parts])


_STATED_SIZE = {
    b"RIFF": lambda file: _chunks_end(file, "little"),
    b"FORM": lambda file: _chunks_end(file, "big"),
    _MATROSKA: _segment_end,
    b"OggS": _last_page_end,
}
