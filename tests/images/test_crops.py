import dataclasses
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.random import default_rng
from numpy.testing import assert_array_equal
from PIL import Image, ImageOps

from functional_loader.errors import PipelineError
from functional_loader.images import CenterCrop, RandAugment, RandomResizedCrop, Resize
from functional_loader.images.geometry import draw_box
from tests.images.pictures import (
    FILES,
    JPEGS,
    assert_within_a_level,
    by_pillow,
    encode,
    examples,
    photo,
)

BILINEAR = Image.Resampling.BILINEAR
sides = st.integers(1, 90)


def assert_is_pillows_box(crop, data, seed):
    whole = by_pillow(data)
    box = draw_box(whole.size, crop.scale, crop.ratio, default_rng(seed))
    expected = whole.resize(crop.size[::-1], BILINEAR, box)
    assert_within_a_level(crop(data, default_rng(seed)), expected)


@pytest.mark.parametrize("kind", FILES)
def test_a_random_crop_is_pillows_resize_of_its_box(kind, resizer):
    for seed, size in enumerate([(8, 6), (32, 40), (150, 120)] * 3):
        assert_is_pillows_box(RandomResizedCrop(size), FILES[kind], seed)


@examples
@given(st.tuples(sides, sides), st.tuples(sides, sides), st.integers(1, 8), st.integers(0, 99))
def test_a_random_crop_is_right_at_any_size_and_orientation(resizer, stored, size, turn, seed):
    assert_is_pillows_box(RandomResizedCrop(size), encode(photo(*stored), "JPEG", turn), seed)


@pytest.mark.parametrize("kind", JPEGS)
def test_stopping_the_decoder_early_changes_no_pixel(kind, resizer):
    whole = by_pillow(JPEGS[kind])
    for seed in range(30):
        crop = RandomResizedCrop([4, 24, 64][seed % 3], flip=True)
        assert_array_equal(crop(JPEGS[kind], default_rng(seed)), crop(whole, default_rng(seed)))


@pytest.mark.parametrize("orientation", [1, 6])
def test_half_of_the_crops_are_mirrored(orientation, resizer):
    data, flips = encode(photo(), "JPEG", orientation), 0
    for seed in range(200):
        plain = RandomResizedCrop(8)(data, default_rng(seed))
        pixels = RandomResizedCrop(8, flip=True)(data, default_rng(seed))
        if not np.array_equal(pixels, plain):
            assert_array_equal(pixels, plain[:, ::-1])
            flips += 1
    assert 75 < flips < 125


# Means and deviations of left, top, width and height, over 50,000 boxes from torchvision 0.29.
TORCHVISION = {
    (500, 375): ([108.677, 52.382, 282.036, 270.165], [80.179, 50.769, 86.5, 70.479]),
    (6, 20): ([0.504, 7.328, 4.989, 5.313], [0.753, 4.538, 0.972, 1.386]),
}


@pytest.mark.parametrize("size", TORCHVISION)
def test_boxes_are_distributed_as_torchvisions(size):
    crop, rng = RandomResizedCrop(8), default_rng(0)
    boxes = np.array([draw_box(size, crop.scale, crop.ratio, rng) for _ in range(20_000)])
    assert boxes.min() == 0
    assert tuple(boxes[:, 2:].max(axis=0)) == size
    boxes[:, 2:] -= boxes[:, :2]
    mean, deviation = np.array(TORCHVISION[size])
    assert (np.abs(boxes.mean(axis=0) - mean) < 0.03 * deviation).all()
    assert (np.abs(boxes.std(axis=0) - deviation) < 0.03 * deviation).all()


@pytest.mark.parametrize(
    ("size", "box"), [((900, 30), (430, 0, 470, 30)), ((30, 900), (0, 430, 30, 470))]
)
def test_a_strip_gives_its_middle(size, box, resizer):
    pixels = RandomResizedCrop(16)(photo(*size), default_rng(0))
    assert_within_a_level(pixels, photo(*size).resize((16, 16), BILINEAR, box))


@examples
@given(st.tuples(sides, sides), st.integers(1, 40), st.integers(0, 30), st.integers(1, 8))
def test_a_centre_crop_is_the_middle_of_pillows_resize(resizer, stored, size, extra, turn):
    data = encode(photo(*stored), "JPEG", turn)
    whole = by_pillow(data)
    width, height = (int((size + extra) * side / min(stored)) for side in whole.size)
    left, top = round((width - size) / 2), round((height - size) / 2)
    expected = whole.resize((width, height), BILINEAR).crop((left, top, left + size, top + size))
    assert_within_a_level(CenterCrop(size, resize=size + extra)(data), expected)


@pytest.mark.parametrize("kind", FILES)
def test_a_centre_crop_without_resize_changes_no_pixel(kind, resizer):
    whole = np.asarray(by_pillow(FILES[kind]))
    top, left = round((whole.shape[0] - 24) / 2), round((whole.shape[1] - 30) / 2)
    assert_array_equal(CenterCrop((24, 30))(FILES[kind]), whole[top : top + 24, left : left + 30])


@pytest.mark.parametrize("turn", [1, 3, 6])
@pytest.mark.parametrize("size", [(15, 19), (111, 143)])
def test_bicubic_and_nearest_are_pillows(size, turn, resizer):
    # Pale, because Pillow clips overshoot between its two passes, and the others do not.
    data = encode(photo().point(lambda level: 64 + level // 2), "JPEG", turn)
    whole = by_pillow(data)
    for seed in range(5):
        cubic = RandomResizedCrop(size, interpolation="bicubic")
        box = draw_box(whole.size, cubic.scale, cubic.ratio, default_rng(seed))
        expected = whole.resize(size[::-1], Image.Resampling.BICUBIC, box)
        assert_within_a_level(cubic(data, default_rng(seed)), expected)
    nearest = CenterCrop(55, resize=55, interpolation="nearest")
    square = by_pillow(encode(photo(73, 73), "JPEG", turn))
    expected = square.resize((55, 55), Image.Resampling.NEAREST)
    assert_array_equal(nearest(encode(photo(73, 73), "JPEG", turn)), expected)


def test_bicubic_overshoot_is_clipped(resizer):
    edge = np.repeat([[0, 0, 255, 255]], 4, 0).astype(np.uint8)
    row = CenterCrop(16, resize=16, interpolation="bicubic")(edge)[0, :, 0].astype(int)
    assert (row[0], row[-1], np.diff(row).min()) == (0, 255, 0)


def test_an_array_is_cropped_whatever_its_layout(resizer):
    crop, pixels = RandomResizedCrop(20), np.asarray(photo())
    for view in (
        pixels[::-1],
        pixels[::2],
        pixels[:, ::-1],
        pixels[..., ::-1],
        pixels.swapaxes(0, 1),
    ):
        assert_array_equal(crop(view, default_rng(0)), crop(Image.fromarray(view), default_rng(0)))


def test_a_small_image_gets_a_black_border(resizer):
    pixels = CenterCrop((2, 4))(np.array([[1], [2], [3], [4]], np.uint8))
    assert pixels[..., 0].tolist() == [[0, 2, 0, 0], [0, 3, 0, 0]]


def test_exif_can_be_turned_off():
    turned, plain = encode(photo(), "JPEG", 6), encode(photo())
    assert_array_equal(CenterCrop(20, exif=False)(turned), CenterCrop(20)(plain))
    assert_array_equal(
        RandomResizedCrop(20, exif=False)(turned, default_rng(0)),
        RandomResizedCrop(20)(plain, default_rng(0)),
    )


def test_editing_a_crop_leaves_its_input_alone(resizer):
    for image in (photo(), np.array(photo().convert("L")), bytearray(JPEGS["4:2:0"])):
        before = np.array(image)
        CenterCrop((72, 96))(image)[:] = 0
        RandomResizedCrop(8)(image, default_rng(0))[:] = 0
        assert_array_equal(image, before)


def test_threads_share_a_crop(resizer):
    crop, files = RandomResizedCrop(64, flip=True), list(FILES.values()) * 4
    together = threading.Barrier(4)

    def run(seed):
        return crop(files[seed], default_rng(seed))

    with ThreadPoolExecutor(4, initializer=together.wait) as pool:
        results = list(pool.map(run, range(len(files))))
    assert_array_equal(results, [run(seed) for seed in range(len(files))])


def test_crops_are_frozen_values():
    crop = RandomResizedCrop([np.int64(8), 6], scale=[0.5, 1], ratio=(1, 2), flip=True)
    assert repr(crop) == (
        "RandomResizedCrop(size=(8, 6), scale=(0.5, 1.0), ratio=(1.0, 2.0), flip=True, exif=True, "
        "background=(255, 255, 255), interpolation='bilinear')"
    )
    assert repr(CenterCrop(224, 256)) == (
        "CenterCrop(size=224, resize=256, exif=True, background=(255, 255, 255), "
        "interpolation='bilinear')"
    )
    assert {pickle.loads(pickle.dumps(crop))} == {crop}
    with pytest.raises(dataclasses.FrozenInstanceError):
        crop.size = 4


@pytest.mark.parametrize(
    ("crop", "name", "values"),
    [
        (RandomResizedCrop, "size", [0, -1, 2.5, "8", True, None, (8,), (8, 8, 3), (8, 0), 10**6]),
        (RandomResizedCrop, "scale", [0.5, (0, 1), (0.9, 0.1), (8, 100), (np.nan, 1), "ab"]),
        (RandomResizedCrop, "ratio", [1, (0, 1), (2, 1), (1, np.inf), (1, 2, 3)]),
        (RandomResizedCrop, "flip", [0.5, "no"]),
        (CenterCrop, "size", [0, (8, 2.0)]),
        (CenterCrop, "resize", [0, 7, 9.5, (9, 9), True]),
        (CenterCrop, "exif", [None]),
        (CenterCrop, "interpolation", ["cubic", BILINEAR, None]),
    ],
)
def test_a_bad_argument_is_refused_at_once(crop, name, values):
    for value in values:
        with pytest.raises(PipelineError, match=f"{crop.__name__}'s {name} must be"):
            crop(**{"size": 8, name: value})


@pytest.mark.parametrize("size", [(30, 40), (12, 48), (96, 64)])
def test_resize_gives_pillows_pad_fit_and_resize(size, resizer):
    image, frame, bilinear = photo(), size[::-1], Image.Resampling.BILINEAR
    data = encode(image, "PNG")
    padded = ImageOps.pad(image, frame, bilinear, color=(1, 2, 3))
    assert_within_a_level(Resize(size, fill=(1, 2, 3))(data), padded)
    assert_within_a_level(Resize(size, "cover")(data), ImageOps.fit(image, frame, bilinear))
    assert_within_a_level(Resize(size, "stretch")(data), image.resize(frame, bilinear))


def test_resize_keeps_a_row_of_a_thin_image_and_flips_only_with_a_generator():
    assert Resize(3)(np.full((1, 500), 9, np.uint8))[:, 0, 0].tolist() == [0, 9, 0]
    flipping, pair = Resize((1, 2), flip=True), np.uint8([[1, 2]])
    assert {flipping(pair, default_rng(seed))[0, 0, 0] for seed in range(9)} == {1, 2}
    with pytest.raises(PipelineError, match="random_map"):
        flipping(pair)
    with pytest.raises(PipelineError, match="fit must be one of"):
        Resize(3, "contain")


@pytest.mark.parametrize(
    "transform",
    [
        RandomResizedCrop(16, flip=True),
        Resize(16, flip=True),
        RandAugment(4),
        lambda picture, _: CenterCrop(100)(picture),
    ],
)
def test_all_frames_of_a_clip_get_one_draw(transform):
    clip = np.stack([np.roll(photo(), shift, 1) for shift in (0, 9, 30)])
    encoded = [encode(Image.fromarray(frame), "PNG") for frame in clip]
    for seed in range(4):
        expected = [transform(frame, default_rng(seed)) for frame in clip]
        for frames in clip, encoded:
            assert np.array_equal(transform(frames, default_rng(seed)), expected)
    with pytest.raises(ValueError, match="all of one size"):
        transform([clip[0], clip[1, 1:]], default_rng(0))
