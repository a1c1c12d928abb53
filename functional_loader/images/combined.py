"""Transforms that are built from crops: several of one picture, and one of a labelled picture."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from functional_loader._util import trees
from functional_loader._util.arguments import check_fields, is_integer, is_pair, optional, refusal
from functional_loader.errors import PipelineError
from functional_loader.images.crops import CenterCrop, RandomResizedCrop, Resize, opened_for
from functional_loader.images.decoding import decode
from functional_loader.images.geometry import Cut
from functional_loader.images.stored import Rgb, Size

Crop = RandomResizedCrop | CenterCrop | Resize
Fields = str | int | Sequence[str | int]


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
        """Takes an image or a clip. Crops that draw nothing need no `rng`."""
        picture = opened_for(self.crops[0], image)
        return tuple(picture.cut([crop._cut(picture.size, rng) for crop in self.crops]))


@dataclasses.dataclass(frozen=True)
class Together:
    """Gives a picture and its labels one crop and one flip. It takes the whole sample.

    Args:
        crop: A `RandomResizedCrop`, a `CenterCrop` or a `Resize`. Use `random_map` if it draws.
        field: The field of the image or the clip.
        masks: The fields of masks or depth maps. Each is an encoded file, an array of the upright
            image's height and width with any channels last, or a stack: a list of those, or an
            array of count × height × width. They keep their types, and no value is blended.
        boxes: The fields of boxes: rows of left, top, right and bottom, in the upright image's
            pixels. They become float32. A box outside the crop keeps its row, and has no area.
        keypoints: The fields of points, with x, y and perhaps a visibility on the last axis. They
            become float32. A point outside the crop keeps its place, and gets the visibility 0.
        flip_pairs: The numbers of the key points that trade places in a mirror image, such as the
            left and the right eye. It must be given if the crop flips: `()` means that none do.
        mask_fill: The value of a mask's border.

    Examples:
        >>> sample = {"image": np.zeros((8, 8), np.uint8), "boxes": [[0, 3, 5, 4]]}
        >>> Together(CenterCrop(4), boxes="boxes")(sample)["boxes"].tolist()
        [[0.0, 1.0, 3.0, 2.0]]
    """

    crop: Crop
    field: str | int = "image"
    _: dataclasses.KW_ONLY
    masks: Fields = ()
    boxes: Fields = ()
    keypoints: Fields = ()
    flip_pairs: Sequence[tuple[int, int]] | None = None
    mask_fill: float = 0

    def __post_init__(self) -> None:
        if not isinstance(self.crop, Crop):
            rule = "a RandomResizedCrop, a CenterCrop or a Resize"
            raise refusal("Together's crop", self.crop, rule)
        check_fields(self, flip_pairs=optional(_pairs))
        flips = not isinstance(self.crop, CenterCrop) and self.crop.flip
        if flips and _names(self.keypoints) and self.flip_pairs is None:
            raise PipelineError(
                "Together flips key points, and a mirrored left eye is a right eye. List the "
                "points that trade places, as in flip_pairs=[(1, 2)], or pass flip_pairs=()."
            )

    def __call__(self, sample: Any, rng: "np.random.Generator | None" = None) -> Any:
        """Returns the sample with those fields replaced."""
        fields = dict(trees.children(sample) or {})
        masks, boxes, keypoints = _names(self.masks), _names(self.boxes), _names(self.keypoints)
        for name in (self.field, *masks, *boxes, *keypoints):
            if name not in fields:
                raise PipelineError(
                    f"Together finds no field {name!r} among {list(fields)}. It takes the whole "
                    "sample, so give the map no field=."
                )
        picture = opened_for(self.crop, fields[self.field])
        cut = self.crop._cut(picture.size, rng)
        changed: dict[Any, Any] = {self.field: picture.cut([cut])[0]}
        for name in masks:
            changed[name] = self._cut_masks(name, fields[name], cut, picture.size)
        for name in boxes:
            changed[name] = cut.moved_boxes(_boxes(name, fields[name]))
        for name in keypoints:
            changed[name] = self._move_points(name, fields[name], cut)
        return trees.rebuild(sample, fields | changed)

    def _cut_masks(self, name: str | int, value: Any, cut: Cut, size: Size) -> NDArray[Any]:
        """The cut of one mask, or of a stack of them."""
        if isinstance(value, list):
            if not value:
                return np.zeros((0, *(cut.frame or cut.size)[::-1]), np.uint8)
            return np.stack([self._cut_masks(name, mask, cut, size) for mask in value])
        masks, shape = decode(value, exif=self.crop.exif, convert=False), size[::-1]
        is_one = masks.shape[:2] == shape
        is_stack = masks.ndim > 2 and masks.shape[-2:] == shape
        if is_one and is_stack:
            raise ValueError(
                f"the mask {name!r} has the shape {masks.shape}, which may be a stack of masks or "
                "one with its channels last. Pass a list of arrays of height × width."
            )
        if not is_one and not is_stack:
            raise ValueError(
                f"the mask {name!r} has the shape {masks.shape}, and its image is {size[1]} high "
                f"and {size[0]} wide. If it was drawn on an image that was not turned upright, "
                "give the crop exif=False."
            )
        if is_one:
            return cut.framed(cut.nearest(masks), self.mask_fill)
        as_channels = np.moveaxis(masks, (-2, -1), (0, 1))
        framed = cut.framed(cut.nearest(as_channels), self.mask_fill)
        return np.ascontiguousarray(np.moveaxis(framed, (0, 1), (-2, -1)))

    def _move_points(self, name: str | int, value: Any, cut: Cut) -> NDArray[np.float32]:
        points = np.array(value, np.float64)
        if not points.size:
            return points.astype(np.float32)
        if points.ndim < 2 or points.shape[-1] not in (2, 3):
            raise ValueError(
                f"the key points {name!r} must be rows of x, y and perhaps a visibility, not of "
                f"the shape {points.shape}. For COCO's flat lists, use np.reshape(points, (-1, 3))."
            )
        points[..., :2], is_within = cut.moved_points(points[..., :2])
        points[..., 2:] *= is_within[..., None]
        highest = max(map(max, self.flip_pairs or [(0, 0)]))
        if highest >= points.shape[-2]:
            raise ValueError(
                f"flip_pairs names the point {highest}, and {name!r} has {points.shape[-2]}."
            )
        if cut.flip:
            for left, right in self.flip_pairs or ():
                points[..., [left, right], :] = points[..., [right, left], :]
        return points.astype(np.float32)


def _crops(what: str, value: Any) -> tuple[Crop, ...]:
    is_list = isinstance(value, list | tuple) and all(isinstance(crop, Crop) for crop in value)
    if not is_list or len({(crop.exif, crop.background) for crop in value}) != 1:
        rule = "a list of one or more crops, all with the same exif and background"
        raise refusal(what, value, rule)
    return tuple(value)


def _pairs(what: str, value: Any) -> tuple[tuple[int, int], ...]:
    are_pairs = isinstance(value, list | tuple) and all(map(is_pair, value))
    numbers = [number for pair in value for number in pair] if are_pairs else [None]
    if not all(is_integer(number, 0) for number in numbers) or len({*numbers}) < len(numbers):
        raise refusal(what, value, "a list of pairs of key points' numbers, each named once")
    return tuple((int(left), int(right)) for left, right in value)


def _names(fields: Fields) -> Sequence[str | int]:
    return [fields] if isinstance(fields, str | int) else fields


def _boxes(name: str | int, value: Any) -> NDArray[np.float64]:
    boxes = np.asarray(value, np.float64)
    if boxes.size and (boxes.shape[1:] != (4,) or (boxes[:, 2:] < boxes[:, :2]).any()):
        raise ValueError(
            f"the boxes {name!r} must be rows of left, top, right and bottom, not "
            f"{boxes.tolist()!r:.80}. If they hold widths and heights, add left and top to those."
        )
    return boxes
