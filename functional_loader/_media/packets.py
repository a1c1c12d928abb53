"""Feeds a run of a video's packets to a new decoder. Each frame is labelled with its packet.

Each run has a decoder of its own, so a frame cannot depend on what was decoded before it.
"""

import contextlib
import itertools
from collections.abc import Container, Generator, Iterator
from typing import Any, NamedTuple

from functional_loader._media.containers import (
    DECODER_OPTIONS,
    as_corruption,
    best_stream,
    pyav,
)
from functional_loader._media.encoded import Encoded, opened
from functional_loader._util.tensors import Array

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
        with as_corruption("video"), source as (decoder, packets):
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
        """The container's decoder, and its packets from the start of the run."""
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
            packet = next(packets, None)
            if packet is not None and packet.pos == position:
                return itertools.chain([packet], packets)
        return iter(())


def skipping(stream: Any, count: int) -> Iterator[Any]:
    """A stream's packets after the next `count`. An empty one would end the decoder's input."""
    packets = (packet for packet in stream.container.demux(stream) if packet.size)
    return itertools.islice(packets, count, None)
