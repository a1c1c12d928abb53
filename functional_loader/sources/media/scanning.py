"""Finds which packet holds each frame of a decode from the start, and where decoding must begin.

Headers' frame counts and rates are never used. Where the packets' times give the order of the
frames, only the first frame is decoded. Where they may not, the whole video is, once.
"""

import contextlib
import json
from array import array
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from functional_loader.images.orientation import UPRIGHT, Orientation
from functional_loader.images.stored import MAX_PIXELS
from functional_loader.sources.media.containers import best_stream, indexed_bytes, is_mp4
from functional_loader.sources.media.cut_off import check_whole, cut_off
from functional_loader.sources.media.inputs import Encoded, File, damaged, opened
from functional_loader.sources.media.packets import COPIED_SETTINGS, Codec, Packets, skipping
from functional_loader.sources.storage.index_files import Index
from functional_loader.tensors import Array

COLUMNS = 6
"""Row n has packet n's position, size and stamp, and frame n's packet, key packet and time."""

_SELF_CONTAINED = ("h264", "hevc", "av1", "vp9")  # Their packets need only the stream's header.
_ONE_FRAME_A_PACKET = (*_SELF_CONTAINED, "mjpeg", "prores", "ffv1")
_WITH_TRUE_TIMES = ("mov", "matroska", "mpegts", "flv")
_FURTHEST_REORDERING = 64
_NO_STAMP = -(2**62)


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


class _Listing(NamedTuple):
    """What the container says. `key` and `hidden` are flags of each packet."""

    packets: Packets
    key: Array
    hidden: Array
    decoder: Any
    has_true_times: bool
    states_reordering: bool
    tick: Fraction
    stated_fps: float
    pixel_aspect: float


def scan(encoded: Encoded) -> Index:
    """The video's table, with its `Facts` as the notes."""
    with opened(encoded, "video") as file:
        check_whole(file, "video")
        with best_stream(file, "video", index_only=is_mp4(file)) as stream:
            listing = _list_packets(encoded, file, stream)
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


def _list_packets(encoded: Encoded, file: File, stream: Any) -> _Listing:
    decoder, name = stream.codec_context, stream.codec_context.codec.canonical_name
    if decoder.width * decoder.height > MAX_PIXELS:
        raise OSError(
            f"video is too large: {decoder.width} × {decoder.height} pixels is over the limit of "
            f"{MAX_PIXELS:,}. Store a smaller copy."
        )
    mp4 = is_mp4(file)
    by_range = mp4 and name in _SELF_CONTAINED
    if mp4:
        # FFmpeg tells a packet's time only along with its bytes, which need not be the real ones.
        file.blank = indexed_bytes(stream, file)
    rows, untimed, delayed = array("q"), False, False
    for packet in skipping(stream, 0):
        if packet.is_corrupt and mp4:
            raise cut_off("video")
        by_range = by_range and not packet.has_sidedata("new_extradata")
        untimed, delayed = untimed or packet.pts is None, delayed or packet.pts != packet.dts
        stamp = next((t for t in (packet.pts, packet.dts) if t is not None), _NO_STAMP)
        rows.extend([packet.pos or 0, packet.size, stamp, packet.is_keyframe, packet.is_discard])
    if not rows:
        raise OSError("video has no frames. Leave it out of the data.")
    positions, sizes, stamps, key, hidden = np.frombuffer(rows, np.int64).reshape(-1, 5).T
    extradata = decoder.extradata or b""
    # How far frames come out of order. A decoder that had to learn it would drop some meanwhile.
    late = np.arange(len(stamps)) - stamps.argsort(kind="stable").argsort()
    settings = {setting: int(getattr(decoder, setting)) for setting in COPIED_SETTINGS}
    settings["reorder_depth"] = min(int(late.max()), 16)
    codec = Codec(decoder.name, extradata.hex(), settings) if by_range else None
    has_true_times = (
        stream.container.format.name.startswith(_WITH_TRUE_TIMES)
        and name in _ONE_FRAME_A_PACKET
        and not untimed
        and len(np.unique(stamps[hidden == 0])) == (hidden == 0).sum()
        and (late.max() <= _FURTHEST_REORDERING or hidden.any())
    )
    return _Listing(
        Packets(encoded, positions, sizes, stamps, codec),
        *(
            key > 0,
            hidden > 0,
            decoder,
            bool(has_true_times),
            bool(late.any() or (delayed and mp4)),
            stream.time_base,
        ),
        float(stream.guessed_rate or stream.average_rate or 25),
        float(stream.sample_aspect_ratio or 1),
    )


def _from_first_key(listing: _Listing) -> range:
    return range(int(listing.key.argmax()), len(listing.key))


def _first_frame(listing: _Listing) -> Any:
    run, stamps = _from_first_key(listing), listing.packets.stamps
    # The decoder holds frames back, so the earliest comes sooner if it is given nothing more.
    runs = [run[:1], run] if stamps[run[0]] == stamps[run[0] :].min() else [run]
    for some in runs:
        with contextlib.closing(listing.packets.decode(some, decoder=listing.decoder)) as frames:
            if (frame := next(frames, None)) is not None:
                return frame
    raise damaged("video", "none of its frames can be decoded")


def _order_by_times(listing: _Listing, first: int) -> tuple[Array, Array]:
    """Each frame's packet and key packet. Frames before `first` refer to what was cut away."""
    stamps = listing.packets.stamps
    shown = np.flatnonzero(~listing.hidden & (stamps >= stamps[first]))
    shown = shown[stamps[shown].argsort()]
    return shown, _keys(listing, shown, listing.key, stamps)


def _order_by_decoding(listing: _Listing) -> tuple[Array, Array]:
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


def _keys(listing: _Listing, shown: Array, key: Array, order: Array) -> Array:
    if not len(shown):
        raise OSError("video has no frames. Leave it out of the data.")
    keys = np.union1d(np.flatnonzero(key), _from_first_key(listing)[:1])
    latest = keys.searchsorted(shown, "right") - 1
    # A frame that is decoded after a key frame but shown before it refers to the group before.
    latest -= order[keys[latest]] > order[shown]
    return keys[latest.clip(0)]  # type: ignore[no-any-return]


def _times(listing: _Listing, shown: Array) -> tuple[Array, float]:
    """Each frame's time since the first, and the unit. Where stamps fail, frames come evenly."""
    stamps = np.sort(listing.packets.stamps[shown])
    if stamps[0] != _NO_STAMP and np.diff(stamps).all():
        return stamps - stamps[0], float(listing.tick)
    return np.arange(len(shown)), 1 / listing.stated_fps


def _tells_unused_frames(listing: _Listing) -> bool:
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
