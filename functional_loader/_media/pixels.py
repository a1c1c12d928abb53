"""Turns a decoded frame into upright RGB, with the filters that the ffmpeg program uses.

A frame is cut and scaled first, so that fewer pixels are converted and turned.
"""

import functools
import gc
import threading
from typing import Any, NamedTuple

from functional_loader._media.containers import pyav
from functional_loader._util.tensors import Array
from functional_loader.images.orientation import Orientation
from functional_loader.images.stored import Box, Size

Filters = tuple[tuple[str, str | None], ...]

_thread = threading.local()


class View(NamedTuple):
    """What is wanted of each upright frame: `box` of it, brought to `size`, then mirrored."""

    size: Size | None = None
    box: Box | None = None
    flip: bool = False


def filters_for(view: View, stored: Size, orientation: Orientation) -> Filters:
    """The filters that give `view` of a video whose first frame has the size `stored`."""
    filters: list[tuple[str, str | None]] = []
    if view.box:
        left, top, right, bottom = orientation.stored_box(view.box, stored)
        # As shares, since a later frame may have another size. Colour may need two pixels.
        x, y = f"*iw/{stored[0]}", f"*ih/{stored[1]}"
        sides = (
            f"{max(right - left, min(2, stored[0]))}{x}:{max(bottom - top, min(2, stored[1]))}{y}"
        )
        filters.append(("crop", f"{sides}:{left}{x}:{top}{y}"))
    width, height = orientation.turn_size(view.size) if view.size else stored
    # Where the size stays, the filter acts on colour alone, and the program's is bicubic.
    how = "bicubic" if (width, height) == stored and not view.box else "bilinear"
    filters += [
        # The scaler refuses the reserved values that some cameras write, though it needs neither.
        ("setparams", "color_trc=unknown:color_primaries=unknown"),
        ("scale", f"{width}:{height}:flags={how}"),
        ("format", "rgb24"),
    ]
    turns = {
        ("hflip", None): orientation.mirror_x != (view.flip and not orientation.swap),
        ("vflip", None): orientation.mirror_y != (view.flip and orientation.swap),
        ("transpose", "cclock_flip"): orientation.swap,
    }
    return (*filters, *(turn for turn, wanted in turns.items() if wanted))


def to_rgb(frame: Any, filters: Filters) -> Array:
    """The filtered frame, as a view of FFmpeg's memory."""
    if not hasattr(_thread, "graph"):  # Setting one up costs more than a small frame does.
        _thread.graph = functools.lru_cache(8)(_Graph)
    source = (
        f"video_size={frame.width}x{frame.height}:pix_fmt={frame.format.name}:time_base=1/1"
        f":colorspace={int(frame.colorspace)}:range={int(frame.color_range)}"
    )
    try:
        pixels: Array = _thread.graph(source, filters).apply(frame)
    except BaseException:
        # A frame that stayed in the graph would come out in the next one's place.
        del _thread.graph
        raise
    return pixels


class _Graph:
    def __init__(self, source: str, filters: Filters) -> None:
        self._graph = graph = pyav().filter.Graph()
        graph.threads = 1
        chain = [("buffer", source), *filters, ("buffersink", None)]
        graph.link_nodes(*(graph.add(name, options) for name, options in chain)).configure()

    def apply(self, frame: Any) -> Array:
        self._graph.vpush(frame)
        pixels: Array = self._graph.vpull().to_ndarray()
        return pixels

    def __del__(self, referents: Any = gc.get_referents) -> None:
        # PyAV's graph and its filters refer to each other. Left to the collector, which does not
        # see the frames that they hold, hundreds of dead graphs would pile up.
        for held in referents(self._graph):
            if isinstance(held, dict | list):
                held.clear()
