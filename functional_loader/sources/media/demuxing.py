"""Lists a video's packets as its container states them, without decoding any."""

from array import array
from typing import Any, NamedTuple

import numpy as np

from functional_loader.images.stored import MAX_PIXELS
from functional_loader.sources.media.containers import best_stream, indexed_bytes, is_mp4
from functional_loader.sources.media.cut_off import check_whole, cut_off
from functional_loader.sources.media.inputs import Encoded, opened
from functional_loader.sources.media.packets import COPIED_SETTINGS, Codec, Packets, skipping
from functional_loader.tensors import Array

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
