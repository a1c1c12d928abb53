"""Finds which packet holds each frame of a decode from the start, and where decoding must begin.

The container's packets are listed first. Headers' frame counts and rates are never used. Where
the packets' times give the order of the frames, only the first frame is decoded. Where they may
not, the whole video is decoded, once.
"""

import contextlib
import json
from array import array
from typing import Any, NamedTuple

import numpy as np

from functional_loader._media.containers import (
    best_stream,
    check_whole,
    indexed_bytes,
    is_mp4,
    truncated,
)
from functional_loader._media.encoded import Encoded, corrupt, opened
from functional_loader._media.packets import COPIED_SETTINGS, Codec, Packets, skipping
from functional_loader._util.tensors import Array
from functional_loader.images.orientation import UPRIGHT, Orientation
from functional_loader.images.stored import MAX_PIXELS
from functional_loader.storage.index_format import Index

COLUMNS = 6
"""Row n has packet n's position, size and stamp, and frame n's packet, key packet and time."""


NO_STAMP = -(2**62)
NO_FRAMES = "video has no frames. Leave it out of the data."

_SELF_CONTAINED = ("h264", "hevc", "av1", "vp9")  # Their packets need only the stream's header.
_ONE_FRAME_A_PACKET = (*_SELF_CONTAINED, "mjpeg", "prores", "ffv1")
_WITH_TRUE_TIMES = ("mov", "matroska", "mpegts", "flv")
_FURTHEST_REORDERING, _MOST_HELD_FRAMES = 64, 16


class Facts(NamedTuple):
    """What is known of a video besides its table. It is stored as JSON.

    Attributes:
        width: Of a frame as it is stored, before `orientation` turns it.
        tick: The seconds in one unit of the frames' times.
        skips: Whether the decoder can tell exactly which frames nothing refers to.
        codec: The fields of a `Codec`, if the packets can be decoded without their container.
    """

    frames: int
    width: int
    height: int
    orientation: tuple[bool, bool, bool]
    pixel_aspect: float
    fps: float
    tick: float
    skips: bool
    codec: Any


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


def _list_packets(encoded: Encoded) -> Listing:
    """The packets as the container states them. None is decoded."""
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
    """The packets' positions, sizes, two times and three flags, as a row for each of those."""
    rows = array("q")
    for packet in skipping(stream, 0):
        if packet.is_corrupt and mp4:  # In a fragment, which the index may not list.
            raise truncated("video")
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


def scan(encoded: Encoded) -> Index:
    """The video's table, with its `Facts` as the notes."""
    listing = _list_packets(encoded)
    first = _first_frame(listing)
    # Some muxers give reordered frames their times of decoding. Two fields may be two packets.
    mistimed = listing.decoder.has_b_frames and not listing.states_reordering
    by_times = listing.has_true_times and not mistimed and not first.interlaced_frame
    shown, keys = _order_by_times(listing, first.pts) if by_times else _order_by_decoding(listing)
    times, tick = _times(listing, shown)
    fps = (len(times) - 1) / (int(times[-1]) * tick) if times[-1] else listing.stated_fps
    skips = by_times and _tells_unused_frames(listing)
    picture = first.width, first.height, _orientation(first), listing.pixel_aspect
    facts = Facts(len(shown), *picture, float(fps), float(tick), skips, listing.packets.codec)
    rows = np.zeros((len(listing.key), COLUMNS), np.int64)
    for column, values in enumerate([*listing.packets[1:4], shown, keys, times]):
        rows[: len(values), column] = values
    return Index.of_file(array("q", rows.tobytes()), COLUMNS, json.dumps(facts).encode())


def _from_first_key(listing: Listing) -> range:
    return range(int(listing.key.argmax()), len(listing.key))


def _first_frame(listing: Listing) -> Any:
    run, stamps = _from_first_key(listing), listing.packets.stamps
    # The decoder holds frames back, so the earliest comes sooner if it is given nothing more.
    runs = [run[:1], run] if stamps[run[0]] == stamps[run[0] :].min() else [run]
    for some in runs:
        with contextlib.closing(listing.packets.decode(some, decoder=listing.decoder)) as frames:
            frame = next(frames, None)
        if frame is not None:
            return frame
    raise corrupt("video", "none of its frames can be decoded")


def _order_by_times(listing: Listing, first: int) -> tuple[Array, Array]:
    """Each frame's packet and key packet. Frames before `first` refer to what was cut away."""
    stamps = listing.packets.stamps
    shown = np.flatnonzero(~listing.hidden & (stamps >= stamps[first]))
    shown = shown[stamps[shown].argsort()]
    return shown, _keys(listing, shown, listing.key, stamps)


def _order_by_decoding(listing: Listing) -> tuple[Array, Array]:
    """Each frame's packet and key packet, from a decode of the whole video."""
    key, labels = np.zeros_like(listing.key), []
    for frame in listing.packets.decode(_from_first_key(listing)):
        if frame.pts is not None:
            key[frame.pts] = frame.key_frame and listing.key[frame.pts]
        labels.append(frame.pts)
    if None in labels or len(set(labels)) < len(labels):
        raise OSError("video has frames that no packet accounts for. Encode it again.")
    rank = np.zeros(len(key), np.int64)
    rank[labels] = range(len(labels))
    shown = np.array(labels)[~listing.hidden[labels]]
    return shown, _keys(listing, shown, key, rank)


def _keys(listing: Listing, shown: Array, key: Array, order: Array) -> Array:
    """For each shown packet, the key packet at which decoding must begin."""
    if not len(shown):
        raise OSError(NO_FRAMES)
    keys = np.union1d(np.flatnonzero(key), _from_first_key(listing)[:1])
    latest = keys.searchsorted(shown, "right") - 1
    # A frame that is decoded after a key frame but shown before it refers to the group before.
    latest -= order[keys[latest]] > order[shown]
    return keys[latest.clip(0)]  # type: ignore[no-any-return]


def _times(listing: Listing, shown: Array) -> tuple[Array, float]:
    """Each frame's time since the first, and the unit. Where stamps fail, frames come evenly."""
    stamps = np.sort(listing.packets.stamps[shown])
    if stamps[0] != NO_STAMP and np.diff(stamps).all():
        return stamps - stamps[0], listing.tick
    return np.arange(len(shown)), 1 / listing.stated_fps


def _tells_unused_frames(listing: Listing) -> bool:
    """In HEVC with several temporal layers, a higher layer may refer to a "non-reference" frame."""
    name, header = listing.decoder.name, listing.decoder.extradata or b""
    one_layer = len(header) > 21 and header[0] == 1 and header[21] >> 3 & 7 == 1
    return name == "h264" or (name == "hevc" and one_layer)


def _orientation(frame: Any) -> Orientation:
    """The quarter turn and mirroring that are nearest to the frame's display matrix."""
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return UPRIGHT
    a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist()
    return Orientation(a < 0, d < 0) if abs(a) >= abs(b) else Orientation(b < 0, c < 0, True)
