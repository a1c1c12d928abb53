"""Feeds a run of a video's packets to a new decoder. Each frame is labelled with its packet.

Each run has its own, so a frame cannot depend on what was decoded before it.
"""

import contextlib
import itertools
from array import array
from collections.abc import Container, Generator, Iterator
from typing import Any, NamedTuple

import numpy as np

from functional_loader._media.containers import (
    DECODER_OPTIONS,
    as_damage,
    best_stream,
    check_whole,
    cut_off,
    indexed_bytes,
    is_mp4,
    pyav,
)
from functional_loader._media.encoded import Encoded, opened
from functional_loader._util.tensors import Array
from functional_loader.images.stored import MAX_PIXELS

COPIED_SETTINGS = ("width", "height", "colorspace", "color_range", "color_primaries", "color_trc")
_PACKETS_AT_ONCE = 256


class Codec(NamedTuple):
    """What it takes to decode packets without their container.

    Attributes:
        extradata: The stream's header, in hexadecimal.
        settings: Attributes of PyAV's decoder.
    """

    name: str
    extradata: str
    settings: dict[str, int]

    def new_decoder(self) -> Any:
        decoder = pyav().CodecContext.create(self.name, "r")
        decoder.thread_count = 1
        decoder.extradata = bytes.fromhex(self.extradata) or None
        for name, value in self.settings.items():
            setattr(decoder, name, value)
        return decoder


class Packets(NamedTuple):
    """A video's packets, in the order of decoding.

    Attributes:
        stamps: Their times, as the container states them.
        codec: If set, a packet is just its range of the file. Otherwise FFmpeg must unwrap it.
    """

    encoded: Encoded
    positions: Array
    sizes: Array
    stamps: Array
    codec: Codec | None

    def decode(
        self,
        run: range,
        *,
        seek: bool = False,
        only: Container[int] | None = None,
        decoder: Any = None,
    ) -> Generator[Any, None, None]:
        """The frames of a run of packets, with each packet's number as its frame's `pts`.

        Args:
            seek: Whether to jump to the run. If the jump misses, there are no frames.
            only: If given, other packets are decoded only where a frame may refer to them.
            decoder: The container's own, which alone tells frames how they are to be turned.
        """
        source: Any = self._demuxed(run, seek)
        if self.codec:
            source = contextlib.nullcontext((decoder or self.codec.new_decoder(), self._read(run)))
        with as_damage("video"), source as (decoder, packets):
            # Without this, the HEVC decoder gives a half-decoded frame as if it were sound.
            strict = {"err_detect": "explode"} if decoder.name == "hevc" else {}
            decoder.options = DECODER_OPTIONS | strict
            decoder.open(strict=False)
            decoder.flush_buffers()
            for number, packet in zip(run, packets, strict=False):
                if only is not None:
                    decoder.skip_frame = "DEFAULT" if number in only else "NONREF"
                packet.pts = packet.dts = number
                yield from decoder.decode(packet)
            yield from decoder.decode(None)

    def _read(self, run: range) -> Iterator[Any]:
        new_packet = pyav().Packet
        for first in run[::_PACKETS_AT_ONCE]:
            some = slice(first, min(first + _PACKETS_AT_ONCE, run.stop))
            starts, stops = self.positions[some], self.positions[some] + self.sizes[some]
            for data in self.encoded.read(starts.tolist(), stops.tolist()):
                packet = new_packet(len(data))  # Decoders read past the end, into its padding.
                packet.update(data)
                yield packet

    @contextlib.contextmanager
    def _demuxed(self, run: range, seek: bool) -> Iterator[tuple[Any, Iterator[Any]]]:
        with opened(self.encoded, "video") as file, best_stream(file, "video") as stream:
            packets = self._sought(stream, run[0]) if seek else skipping(stream, run[0])
            sizes = map(int, self.sizes[run.start :])
            # After a jump a parser may cut the stream differently, and the numbers would be wrong.
            yield (
                stream.codec_context,
                itertools.takewhile(lambda p: p.size == next(sizes), packets),
            )

    def _sought(self, stream: Any, first: int) -> Iterator[Any]:
        """The packets from `first` on. A seek by time may land late, so a second aims earlier."""
        position, stamp = int(self.positions[first]), int(self.stamps[first])
        for target in stamp, stamp - round(1 / stream.time_base):
            stream.container.seek(target, stream=stream)
            packets = itertools.dropwhile(lambda p: (p.pos or 0) < position, skipping(stream, 0))
            if (packet := next(packets, None)) is not None and packet.pos == position:
                return itertools.chain([packet], packets)
        return iter(())


def skipping(stream: Any, count: int) -> Iterator[Any]:
    """A stream's packets after the next `count`. An empty one would end the decoder's input."""
    packets = (packet for packet in stream.container.demux(stream) if packet.size)
    return itertools.islice(packets, count, None)


# JOINED: Lists a video's packets as its container states them, without decoding any.


NO_STAMP = -(2**62)
NO_FRAMES = "video has no frames. Leave it out of the data."

_SELF_CONTAINED = ("h264", "hevc", "av1", "vp9")  # Their packets need only the stream's header.
_ONE_FRAME_A_PACKET = (*_SELF_CONTAINED, "mjpeg", "prores", "ffv1")
_WITH_TRUE_TIMES = ("mov", "matroska", "mpegts", "flv")
_FURTHEST_REORDERING, _MOST_HELD_FRAMES = 64, 16


class Listing(NamedTuple):
    """What the container says.

    Attributes:
        key: For each packet, whether it is flagged as a key frame.
        hidden: For each packet, whether an edit list hides its frame.
        decoder: The container's own, not yet used.
        has_true_times: Whether each packet is one frame, and its stamp says when that is shown.
        states_reordering: Whether the stamps allow for frames that are decoded out of order.
        tick: The seconds in one unit of the stamps.
    """

    packets: Packets
    key: Array
    hidden: Array
    decoder: Any
    has_true_times: bool
    states_reordering: bool
    tick: float
    stated_fps: float
    pixel_aspect: float


def list_packets(encoded: Encoded) -> Listing:
    with opened(encoded, "video") as file:
        check_whole(file, "video")
        mp4 = is_mp4(file)
        with best_stream(file, "video", index_only=mp4) as stream:
            _check_size(stream.codec_context.width, stream.codec_context.height)
            if mp4:
                # FFmpeg tells a packet's time only with its bytes, which need not be the real ones.
                file.blank = indexed_bytes(stream, file)
            return _listing(encoded, stream, mp4)


def _check_size(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise OSError(
            f"video is too large: {width} × {height} pixels is over the limit of "
            f"{MAX_PIXELS:,}. Store a smaller copy."
        )


def _listing(encoded: Encoded, stream: Any, mp4: bool) -> Listing:
    positions, sizes, shown_at, decoded_at, key, hidden, new_header = _columns(stream, mp4)
    stamps = np.where(shown_at == NO_STAMP, decoded_at, shown_at)
    # How many places after its turn to be shown each packet is decoded.
    lateness = int((np.arange(len(stamps)) - stamps.argsort(kind="stable").argsort()).max())
    decoder, visible = stream.codec_context, stamps[hidden == 0]
    name = decoder.codec.canonical_name
    by_range = mp4 and name in _SELF_CONTAINED and not new_header.any()
    codec = _codec(decoder, lateness) if by_range else None
    return Listing(
        Packets(encoded, positions, sizes, stamps, codec),
        key=key > 0,
        hidden=hidden > 0,
        decoder=decoder,
        has_true_times=(
            stream.container.format.name.startswith(_WITH_TRUE_TIMES)
            and name in _ONE_FRAME_A_PACKET
            and NO_STAMP not in shown_at
            and len(np.unique(visible)) == len(visible)
            and (lateness <= _FURTHEST_REORDERING or len(visible) < len(stamps))
        ),
        states_reordering=lateness > 0 or (mp4 and not np.array_equal(shown_at, decoded_at)),
        tick=float(stream.time_base),
        stated_fps=float(stream.guessed_rate or stream.average_rate or 25),
        pixel_aspect=float(stream.sample_aspect_ratio or 1),
    )


def _columns(stream: Any, mp4: bool) -> Array:
    rows = array("q")
    for packet in skipping(stream, 0):
        if packet.is_corrupt and mp4:  # In a fragment, which the index may not list.
            raise cut_off("video")
        times = (NO_STAMP if time is None else time for time in (packet.pts, packet.dts))
        flags = packet.is_keyframe, packet.is_discard, packet.has_sidedata("new_extradata")
        rows.extend([packet.pos or 0, packet.size, *times, *flags])
    if not rows:
        raise OSError(NO_FRAMES)
    return np.frombuffer(rows, np.int64).reshape(-1, 7).T


def _codec(decoder: Any, lateness: int) -> Codec:
    settings = {setting: int(getattr(decoder, setting)) for setting in COPIED_SETTINGS}
    # A decoder that had to learn how far frames come out of order would drop some meanwhile.
    settings["reorder_depth"] = min(lateness, _MOST_HELD_FRAMES)
    return Codec(decoder.name, (decoder.extradata or b"").hex(), settings)
