"""Transforms that are built of crops: several of one image, and one of an image with its labels."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from functional_loader._util import trees
from functional_loader._util.arguments import (
    check_fields,
    refusal,
)
from functional_loader.errors import PipelineError
from functional_loader.images.crops import CenterCrop, RandomResizedCrop
from functional_loader.images.decoding import Upright, decode
from functional_loader.images.geometry import Cut
from functional_loader.images.stored import Rgb, Size

Crop = RandomResizedCrop | CenterCrop


@dataclasses.dataclass(frozen=True)
class Views:
    """Makes several crops from one decode, for `random_map`. Gives a tuple of them.

    Examples:
        >>> views = Views([RandomResizedCrop(32), RandomResizedCrop(16, scale=(0.05, 0.3))])
        >>> [view.shape for view in views(np.zeros((60, 80), np.uint8), np.random.default_rng(0))]
        [(32, 32, 3), (16, 16, 3)]
    """

    crops: Sequence[Crop]

    def __post_init__(self) -> None:
        check_fields(self, crops=_crops)

    def __call__(self, image: Any, rng: "np.random.Generator | None" = None) -> tuple[Rgb, ...]:
        """Takes what `decode` takes. Centre crops need no `rng`."""
        upright = Upright(image, self.crops[0].exif)
        return tuple(upright.cut([_cut(crop, upright.size, rng) for crop in self.crops]))


@dataclasses.dataclass(frozen=True)
class Together:
    """Gives an image, its masks and its boxes one crop and one flip. It takes the whole sample.

    Args:
        crop: A `RandomResizedCrop`, for `random_map`, or a `CenterCrop`, for `map`.
        field: The image's field.
        masks: The fields of masks or depth maps, encoded or as arrays of the upright image's
            height and width. They keep their types, and no value is blended.
        boxes: The fields of boxes: rows of left, top, right and bottom, in the upright image's
            pixels. They become float32. A box outside the crop keeps its row, and has no area.

    Examples:
        >>> sample = {"image": np.zeros((8, 8), np.uint8), "boxes": [[0, 3, 5, 4]]}
        >>> Together(CenterCrop(4), boxes="boxes")(sample)["boxes"].tolist()
        [[0.0, 1.0, 3.0, 2.0]]
    """

    crop: Crop
    field: str | int = "image"
    masks: str | int | Sequence[str | int] = dataclasses.field(default=(), kw_only=True)
    boxes: str | int | Sequence[str | int] = dataclasses.field(default=(), kw_only=True)

    def __post_init__(self) -> None:
        if not isinstance(self.crop, Crop):
            raise refusal("Together's crop", self.crop, "a RandomResizedCrop or a CenterCrop")

    def __call__(self, sample: Any, rng: "np.random.Generator | None" = None) -> Any:
        """Returns the sample with those fields replaced."""
        fields = dict(trees.children(sample) or {})
        masks, boxes = _names(self.masks), _names(self.boxes)
        if missing := [name for name in (self.field, *masks, *boxes) if name not in fields]:
            raise PipelineError(
                f"Together finds no field {missing[0]!r} among {list(fields)}. It takes the whole "
                "sample, so give the map no field=."
            )
        upright = Upright(fields[self.field], self.crop.exif)
        cut = _cut(self.crop, upright.size, rng)
        changed = {self.field: upright.cut([cut])[0]}
        for name in masks:
            changed[name] = cut.framed(cut.nearest(self._mask(name, fields[name], upright.size)))
        moved = {name: cut.moved(_rows(name, fields[name])) for name in boxes}
        return trees.rebuild(sample, fields | changed | moved)

    def _mask(self, name: str | int, value: Any, size: Size) -> Any:
        mask = decode(value, exif=self.crop.exif, convert=False)
        if mask.shape[:2] != size[::-1]:
            raise ValueError(
                f"the mask {name!r} has the shape {mask.shape}, and its image is {size[1]} high "
                f"and {size[0]} wide. Put its channels last or, if it was drawn on an image that "
                "was not turned upright, give the crop exif=False."
            )
        return mask


def _cut(crop: Crop, size: Size, rng: "np.random.Generator | None") -> Cut:
    if isinstance(crop, CenterCrop):
        return crop._cut(size)
    if rng is None:
        raise PipelineError("A RandomResizedCrop needs a generator. Use random_map, not map.")
    return crop._cut(size, rng)


def _crops(what: str, value: Any) -> tuple[Crop, ...]:
    is_list = isinstance(value, list | tuple) and all(isinstance(crop, Crop) for crop in value)
    if not is_list or len({crop.exif for crop in value}) != 1:
        raise refusal(what, value, "a list of one or more crops, all with the same exif")
    return tuple(value)


def _names(fields: str | int | Sequence[str | int]) -> Sequence[str | int]:
    return [fields] if isinstance(fields, str | int) else fields


def _rows(name: str | int, value: Any) -> Any:
    boxes = np.asarray(value, np.float64)
    if boxes.size and (boxes.shape[1:] != (4,) or (boxes[:, 2:] < boxes[:, :2]).any()):
        raise ValueError(
            f"the boxes {name!r} must be rows of left, top, right and bottom, not "
            f"{boxes.tolist()!r:.80}. If they hold widths and heights, add left and top to those."
        )
    return boxes
