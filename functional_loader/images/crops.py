"""The transforms that cut or resize one picture: the crops, `Resize` and `Shrink`.

Each is frozen, picklable and safe to share between threads. The crops and `Resize` decide on a
`Cut` from the picture's size alone, so `Together` and `Views` can use them too.
"""

import dataclasses
import io
from typing import Any, cast

import numpy as np

from functional_loader._util.arguments import (
    check_fields,
    count,
    is_integer,
    one_of,
    optional,
    ratios,
    refusal,
    shares,
    switch,
)
from functional_loader.errors import PipelineError
from functional_loader.images.decoding import Clip, Upright, open_picture
from functional_loader.images.geometry import (
    INTERPOLATIONS,
    Cut,
    draw_box,
    fitted,
    sides,
    width_height,
)
from functional_loader.images.stored import WHITE, Box, Colour, Rgb, Size, colour, pillow

# A crop skips whole restart intervals outside its box. Each marker costs a few bytes.
_BLOCKS_PER_RESTART = 2


def _interpolation(what: str, value: Any) -> str:
    return one_of(what, value, *INTERPOLATIONS)


def _check_shared_fields(transform: Any) -> None:
    check_fields(transform, size=sides, interpolation=_interpolation)
    check_fields(transform, exif=switch, background=optional(colour))


def opened_for(transform: Any, picture: Any) -> Upright | Clip:
    """An image or a clip, opened with the `exif` and the `background` of a transform."""
    return open_picture(picture, transform.exif, transform.background)


def _generator(name: str, rng: "np.random.Generator | None") -> "np.random.Generator":
    if rng is None:
        raise PipelineError(f"{name} needs a generator. Use random_map, not map.")
    return rng


@dataclasses.dataclass(frozen=True)
class RandomResizedCrop:
    """Cuts one random box from an image or a clip, and resizes it, for `random_map`.

    Boxes are distributed as torchvision's are. Give it encoded bytes where you can: a JPEG is
    then decoded only within the box.

    Args:
        size: The result's side, or its `(height, width)`.
        scale: The least and the greatest share of the image's area in the box.
        ratio: The least and the greatest width of the box over its height.
        flip: Whether to mirror half of the results, left to right.
        exif: Whether to turn the image upright first, as its EXIF orientation says.
        background: The colour on which transparent pixels are blended, as in `decode`.
        interpolation: "bilinear", "bicubic" or "nearest". The first two are antialiased.

    Results are within one grey level of Pillow's on average. A JPEG of 2**20 pixels or more is
    scaled down within the decoder, as far as the box stays four times as wide and high as the
    result. Small print can then differ by slightly more, which `map(decode)` upstream avoids. A
    truncated file is refused even if the box lies in the part that is left.

    Examples:
        >>> crop = RandomResizedCrop(32, flip=True)
        >>> crop(np.zeros((60, 80), np.uint8), np.random.default_rng(0)).shape
        (32, 32, 3)
    """

    size: int | tuple[int, int]
    scale: tuple[float, float] = (0.08, 1.0)
    ratio: tuple[float, float] = (3 / 4, 4 / 3)
    flip: bool = False
    exif: bool = dataclasses.field(default=True, kw_only=True)
    background: int | Colour | None = dataclasses.field(default=WHITE, kw_only=True)
    interpolation: str = dataclasses.field(default="bilinear", kw_only=True)

    def __post_init__(self) -> None:
        _check_shared_fields(self)
        check_fields(self, scale=shares, ratio=ratios, flip=switch)

    def __call__(self, image: Any, rng: "np.random.Generator") -> Rgb:
        """Takes an image or a clip, and returns RGB uint8 with the channels last."""
        picture = opened_for(self, image)
        return picture.cut([self._cut(picture.size, rng)])[0]

    def _cut(self, size: Size, rng: "np.random.Generator | None") -> Cut:
        rng = _generator("A RandomResizedCrop", rng)
        box = draw_box(size, self.scale, self.ratio, rng)
        flip = self.flip and rng.random() < 0.5
        return Cut(box, width_height(self.size), flip, self.interpolation)


@dataclasses.dataclass(frozen=True)
class CenterCrop:
    """Cuts the middle from an image or a clip, for `map`. One too small gets a black border.

    Args:
        size: The result's side, or its `(height, width)`.
        resize: If given, the image's shorter side is first brought to this length.
        exif: Whether to turn the image upright first, as its EXIF orientation says.
        background: The colour on which transparent pixels are blended, as in `decode`.
        interpolation: "bilinear", "bicubic" or "nearest". The first two are antialiased.

    Examples:
        >>> CenterCrop(224, resize=256)(np.zeros((375, 500, 3), np.uint8)).shape
        (224, 224, 3)
    """

    size: int | tuple[int, int]
    resize: int | None = None
    exif: bool = dataclasses.field(default=True, kw_only=True)
    background: int | Colour | None = dataclasses.field(default=WHITE, kw_only=True)
    interpolation: str = dataclasses.field(default="bilinear", kw_only=True)

    def __post_init__(self) -> None:
        _check_shared_fields(self)
        if self.resize is not None:
            shorter = min(width_height(self.size))
            if not is_integer(self.resize) or self.resize < shorter:
                rule = f"None or an integer of at least size, {shorter}"
                raise refusal(f"{type(self).__name__}'s resize", self.resize, rule)
            object.__setattr__(self, "resize", int(self.resize))

    def __call__(self, image: Any) -> Rgb:
        """Takes an image or a clip, and returns RGB uint8 with the channels last."""
        picture = opened_for(self, image)
        return picture.cut([self._cut(picture.size)])[0]

    def _cut(self, size: Size, rng: "np.random.Generator | None" = None) -> Cut:
        frame = width_height(self.size)
        left, right, width = self._middle(size[0], min(size), frame[0])
        top, bottom, height = self._middle(size[1], min(size), frame[1])
        return Cut((left, top, right, bottom), (width, height), False, self.interpolation, frame)

    def _middle(self, side: int, shorter: int, wanted: int) -> tuple[float, float, int]:
        """Returns where the crop starts and ends along a side, and its length in the result."""
        resized = side if self.resize is None else side * self.resize // shorter
        kept = min(wanted, resized)
        start = round((resized - kept) / 2)
        return start * side / resized, (start + kept) * side / resized, kept


@dataclasses.dataclass(frozen=True)
class Resize:
    """Brings a whole image, or every frame of a clip, to one size, for `map`.

    It is also a `size=` for `video.decode`, `video.RandomClip`, `sources.Clips` and
    `sources.LeRobot`.

    Args:
        size: The result's side, or its `(height, width)`.
        fit: "pad" keeps all of the picture and its proportions, and centres it within a border.
            "cover" keeps the proportions, and cuts off what overhangs. "stretch" keeps all of the
            picture, and changes its proportions.
        flip: Whether to mirror half of the results, left to right. It then needs `random_map`.
        fill: The border's grey level, or its `(red, green, blue)`.
        exif: Whether to turn the image upright first, as its EXIF orientation says.
        background: The colour on which transparent pixels are blended, as in `decode`.
        interpolation: "bilinear", "bicubic" or "nearest". The first two are antialiased.

    Examples:
        >>> Resize(4)(np.full((4, 8), 9, np.uint8))[:, 0, 0].tolist()
        [0, 9, 9, 0]
    """

    size: int | tuple[int, int]
    fit: str = "pad"
    flip: bool = dataclasses.field(default=False, kw_only=True)
    fill: int | Colour = dataclasses.field(default=0, kw_only=True)
    exif: bool = dataclasses.field(default=True, kw_only=True)
    background: int | Colour | None = dataclasses.field(default=WHITE, kw_only=True)
    interpolation: str = dataclasses.field(default="bilinear", kw_only=True)

    def __post_init__(self) -> None:
        _check_shared_fields(self)
        check_fields(self, flip=switch, fill=colour)
        one_of("Resize's fit", self.fit, "pad", "cover", "stretch")

    def __call__(self, image: Any, rng: "np.random.Generator | None" = None) -> Rgb:
        """Takes an image or a clip, and returns RGB uint8 with the channels last."""
        picture = opened_for(self, image)
        return picture.cut([self._cut(picture.size, rng)])[0]

    def _cut(self, size: Size, rng: "np.random.Generator | None") -> Cut:
        flip = self.flip and _generator("Resize(flip=True)", rng).random() < 0.5
        return self._fit((0, 0, *size))._replace(flip=flip)

    def _fit(self, box: Box, pixel_aspect: float = 1.0) -> Cut:
        cut = fitted(box, width_height(self.size), self.fit, pixel_aspect)
        return cut._replace(interpolation=self.interpolation, fill=cast(Colour, self.fill))


def as_resize(who: str, size: Any) -> Resize | None:
    """The `size=` of a video reader as a `Resize`. A side or a pair stretches."""
    if not isinstance(size, Resize):
        return None if size is None else Resize(sides(f"{who}'s size", size), "stretch")
    if size.flip:
        raise PipelineError(f"{who}'s size cannot flip. Flip in RandomClip, or in a random_map.")
    return size


@dataclasses.dataclass(frozen=True)
class Shrink:
    """Brings an image's shorter side down to `size`, for `map`. A smaller image keeps its size.

    Args:
        size: The most pixels on the shorter side. The proportions are kept.
        quality: From 1 to 100, to get the bytes of a JPEG that crops decode quickly. By default
            the result is RGB uint8, height × width × 3.
        exif: Whether to turn the image upright first, as its EXIF orientation says.
        background: The colour on which transparent pixels are blended, as in `decode`.

    Examples:
        >>> Shrink(256)(np.zeros((375, 500, 3), np.uint8)).shape
        (256, 341, 3)
    """

    size: int
    quality: int | None = None
    exif: bool = dataclasses.field(default=True, kw_only=True)
    background: int | Colour | None = dataclasses.field(default=WHITE, kw_only=True)

    def __post_init__(self) -> None:
        check_fields(self, size=count, quality=optional(_percent))
        check_fields(self, exif=switch, background=optional(colour))

    def __call__(self, image: Any) -> Rgb | bytes:
        """Takes what `decode` takes."""
        upright = Upright(image, self.exif, cast(Colour, self.background))
        (width, height), shorter = upright.size, min(upright.size)
        size = width * self.size // shorter, height * self.size // shorter
        is_larger = shorter > self.size
        pixels = upright.resized((0, 0, width, height), size) if is_larger else upright.whole()
        if self.quality is None:
            return pixels
        file = io.BytesIO()
        options = {"quality": self.quality, "restart_marker_blocks": _BLOCKS_PER_RESTART}
        pillow().fromarray(pixels).save(file, "JPEG", optimize=True, **options)
        return file.getvalue()


def _percent(what: str, value: Any) -> int:
    if not is_integer(value) or value > 100:
        raise refusal(what, value, "None, or an integer from 1 to 100")
    return int(value)
