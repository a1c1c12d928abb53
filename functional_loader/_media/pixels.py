"""Turns a decoded frame into upright RGB, with the filters that the ffmpeg program uses.

A frame is cut and scaled first, so that fewer pixels are converted and turned.
"""

import functools
import gc
import threading
from typing import Any, NamedTuple

import numpy as np

from functional_loader._media.containers import pyav
from functional_loader._util.tensors import Array
from functional_loader.images.crops import Resize
from functional_loader.images.geometry import Cut
from functional_loader.images.orientation import Orientation
from functional_loader.images.stored import WHITE, Box, Size

Filters = tuple[tuple[str, str | None], ...]

_TO_RGB, _TO_RGBA = ("format", "rgb24"), ("format", "rgba")
_thread = threading.local()


class View(NamedTuple):
    """What is wanted of each upright frame: `box` of it, resized, and then perhaps mirrored."""

    resize: Resize | None = None
    box: Box | None = None
    flip: bool = False

    def cut(self, size: Size, pixel_aspect: float) -> Cut:
        """The cut for upright frames of this size."""
        box = self.box or (0, 0, *size)
        cut = self.resize._fit(box, pixel_aspect) if self.resize else Cut(box, size)
        return cut._replace(flip=self.flip)

    @property
    def background(self) -> Any:
        """The colour on which transparent pixels are blended, or None to drop their alpha."""
        return self.resize.background if self.resize else WHITE


def filters_for(cut: Cut, is_boxed: bool, stored: Size, orientation: Orientation) -> Filters:
    """The filters that make `cut`, without its border, of a video whose first frame is `stored`.

    `is_boxed` says that the cut's box was asked for, even if it happens to be the whole frame.
    """
    filters: list[tuple[str, str | None]] = []
    left, top, right, bottom = box = orientation.stored_box(cut.box, stored)
    is_boxed = is_boxed or box != (0, 0, *stored)
    if is_boxed:
        # As shares, since a later frame may have another size. Colour may need two pixels.
        x, y = f"*iw/{stored[0]}", f"*ih/{stored[1]}"
        across, down = max(right - left, min(2, stored[0])), max(bottom - top, min(2, stored[1]))
        filters.append(("crop", f"{across}{x}:{down}{y}:{left}{x}:{top}{y}"))
    width, height = orientation.turn_size(cut.size)
    how = "neighbor" if cut.interpolation == "nearest" else cut.interpolation
    if (width, height) == stored and not is_boxed:
        how = "bicubic"  # Only colour is scaled then, and the ffmpeg program does it this way.
    filters += [
        # The scaler refuses the reserved values that some cameras write, though it needs neither.
        ("setparams", "color_trc=unknown:color_primaries=unknown"),
        ("scale", f"{width}:{height}:flags={how}"),
        _TO_RGB,
    ]
    turns = {
        ("hflip", None): orientation.mirror_x != (cut.flip and not orientation.swap),
        ("vflip", None): orientation.mirror_y != (cut.flip and orientation.swap),
        ("transpose", "cclock_flip"): orientation.swap,
    }
    return (*filters, *(turn for turn, wanted in turns.items() if wanted))


def to_rgb(frame: Any, filters: Filters, background: Any) -> Array:
    """The filtered frame, perhaps as a view of FFmpeg's memory."""
    is_blended = background is not None and _has_alpha(frame.format.name)
    if is_blended:
        filters = tuple(_TO_RGBA if each == _TO_RGB else each for each in filters)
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
    if not is_blended:
        return pixels
    alpha = pixels[..., 3:].astype(np.uint16)
    blended = pixels[..., :3] * alpha + np.array(background, np.uint16) * (255 - alpha)
    return np.asarray((blended + 127) // 255, np.uint8)


@functools.cache
def _has_alpha(name: str) -> bool:
    pixel_format = pyav().VideoFormat(name)
    return pixel_format.has_palette or any(each.is_alpha for each in pixel_format.components)


class _Graph:
    """FFmpeg's filters, set up for frames of one size and format."""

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
