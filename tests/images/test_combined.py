import io
import struct
import zlib

import numpy as np
import pytest
from numpy.random import default_rng
from numpy.testing import assert_array_equal
from PIL import Image

import functional_loader as fl
from functional_loader.errors import PipelineError
from functional_loader.images import (
    CenterCrop,
    RandomResizedCrop,
    Resize,
    Shrink,
    Together,
    Views,
    decode,
    jpeg,
)
from tests.images.pictures import JPEGS, assert_within_a_level, by_pillow, encode, photo

IDS = np.arange(12, dtype=np.uint8).reshape(3, 4)


@pytest.mark.parametrize("how", ["bicubic", "nearest"])
def test_views_are_the_crops_in_turn_from_one_decode(how, resizer, monkeypatch):
    data, rng, decodes, window = encode(photo(), "JPEG", 6), default_rng(0), [], jpeg._window
    crops = [RandomResizedCrop(24, flip=True)] * 3 + [CenterCrop((9, 80), interpolation=how)]
    expected = [*(crop(data, rng) for crop in crops[:3]), crops[3](data)]
    monkeypatch.setattr(jpeg, "_window", lambda *given: decodes.append(given) or window(*given))
    for view, alone in zip(Views(crops)(data, default_rng(0)), expected, strict=True):
        assert_within_a_level(view, alone)
    assert len(decodes) == 1


@pytest.mark.parametrize("turn", [1, 6])
@pytest.mark.parametrize("crop", [RandomResizedCrop((40, 50), flip=True), CenterCrop((30, 120))])
def test_a_mask_and_a_box_stay_on_their_object(crop, turn):
    image = Image.new("L", (96, 72))
    image.paste(255, (20, 25, 50, 45))
    data = encode(image, "PNG", turn)
    upright = by_pillow(data).convert("L")
    mask = (np.asarray(upright) > 0) * np.uint16(1000)
    sample = {"image": data, "mask": encode(Image.fromarray(mask), "PNG"), "id": 7}
    sample["boxes"] = [upright.getbbox()]
    for seed in range(30):
        cut = Together(crop, masks="mask", boxes=["boxes"])(sample, default_rng(seed))
        alone = crop(data) if isinstance(crop, CenterCrop) else crop(data, default_rng(seed))
        assert_array_equal(cut["image"], alone)
        assert (cut["id"], cut["mask"].dtype, cut["boxes"].dtype) == (7, np.uint16, np.float32)
        assert (cut["mask"][alone[..., 0] == 255] == 1000).all()
        assert (cut["mask"][alone[..., 0] == 0] == 0).all()
        assert set(np.unique(cut["mask"])) <= {0, 1000}
        left, top, right, bottom = cut["boxes"][0]
        if found := Image.fromarray(cut["mask"] > 0).getbbox():
            assert np.abs(cut["boxes"][0] - found).max() <= 0.501
        else:
            assert min(right - left, bottom - top) < 1


def test_a_tuple_with_float_channels_and_no_boxes_goes_through_a_pipeline():
    sample = JPEGS["4:2:0"], np.ones((72, 96, 2), np.float32), []
    pipeline = fl.source([sample]).map(Together(CenterCrop(8), 0, masks=1, boxes=2)).batch(1)
    batch, _ = pipeline.step(pipeline.init())
    assert [each.shape for each in batch] == [(1, 8, 8, 3), (1, 8, 8, 2), (1, 0, 4)]


def test_misuse_says_what_to_do():
    centre, sample = CenterCrop(2), {"image": IDS, "mask": IDS.T, "boxes": [[2, 2, 1, 1]]}
    for call, error, message in [
        (lambda: Together(centre, masks="mask")(sample), ValueError, r"\(4, 3\).*exif=False"),
        (lambda: Together(centre, boxes="boxes")(sample), ValueError, "widths and heights"),
        (lambda: Together(centre, masks="masks")(sample), PipelineError, "no field 'masks'"),
        (lambda: Together(centre)(IDS), PipelineError, "whole sample"),
        (lambda: Together(RandomResizedCrop(2))(sample), PipelineError, "random_map"),
        (lambda: Together(decode), PipelineError, "Together's crop must be"),
        (lambda: Views([]), PipelineError, "one or more crops"),
        (lambda: Views([centre, CenterCrop(2, exif=False)]), PipelineError, "same exif"),
        (lambda: Shrink(8, quality=101), PipelineError, "from 1 to 100"),
        (lambda: Shrink((8, 8)), PipelineError, "positive integer"),
    ]:
        with pytest.raises(error, match=message):
            call()


def png(depth, colour, width, row):
    """One row, in a form that Pillow does not write."""
    header = struct.pack(">IIBBBBB", width, 1, depth, colour, 0, 0, 0)
    chunks = b"IHDR" + header, b"IDAT" + zlib.compress(b"\0" + row), b"IEND"
    framed = ((len(each) - 4).to_bytes(4) + each + zlib.crc32(each).to_bytes(4) for each in chunks)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


def with_palette(ids):
    image = Image.fromarray(ids)
    image.putpalette(default_rng(0).bytes(48))
    return image


STORED = {
    "palette": (encode(with_palette(IDS), "PNG"), IDS),
    "opened": (with_palette(IDS), IDS),
    "turned": (encode(with_palette(IDS), "PNG", 6), np.rot90(IDS, -1)),
    "16 bits": (encode(Image.fromarray(IDS * np.uint16(5000)), "PNG"), IDS * np.uint16(5000)),
    "big-endian": (encode(Image.fromarray(IDS.astype(">u2")), "TIFF"), IDS.astype(np.uint16)),
    "pgm": (b"P5 4 3 65535 " + IDS.astype(">u2").tobytes(), IDS.astype(np.uint16)),
    "floats": (encode(Image.fromarray(IDS / np.float32(7)), "TIFF"), IDS / np.float32(7)),
    "1 bit": (encode(Image.fromarray(IDS > 5), "PNG"), (IDS > 5).astype(np.uint8)),
    "4 bits": (png(4, 0, 2, b"\x3f"), np.uint8([[3, 15]])),
    "alpha": (png(8, 6, 1, b"\1\2\3\4"), np.uint8([[[1, 2, 3, 4]]])),
}


@pytest.mark.parametrize("kind", STORED)
def test_without_conversion_the_stored_numbers_come_back(kind):
    values = decode(STORED[kind][0], convert=False)
    assert_array_equal(values, STORED[kind][1], strict=True)
    assert values.flags.writeable


def test_bits_that_pillow_would_drop_are_refused():
    with pytest.raises(OSError, match="16 bits, of which Pillow reads only 8"):
        decode(png(16, 2, 1, bytes(6)), convert=False)


def test_shrink_keeps_the_proportions_and_never_enlarges(resizer):
    data = encode(photo(), "JPEG", 6)
    expected = by_pillow(data).resize((30, 40), Image.Resampling.BILINEAR)
    assert_within_a_level(Shrink(30)(data), expected)
    assert_array_equal(Shrink(72)(data), by_pillow(data))
    assert_array_equal(Shrink(500)(data), by_pillow(data))


def test_shrink_with_a_quality_gives_an_upright_jpeg_with_restart_markers():
    data = encode(photo(), "JPEG", 6)
    stored = Shrink(48, quality=90)(data)
    plain = encode(Image.fromarray(Shrink(48)(data)), quality=90)
    assert_array_equal(Image.open(io.BytesIO(stored)), by_pillow(plain))
    assert b"\xff\xd0" in stored


def test_resize_moves_a_stack_of_masks_boxes_and_key_points_with_the_image():
    masks = np.zeros((2, 4, 8), bool)
    masks[0, 0, 1] = masks[1, 3, 5] = True
    sample = {
        "image": masks.any(0),
        "masks": masks,
        "listed": list(masks.astype(np.uint8)),
        "boxes": [[1, 0, 2, 1]],
        "points": [[[1.5, 0.5, 2], [5.5, 3.5, 1], [9, 1, 2]]],
    }
    labels = {"masks": ["masks", "listed"], "boxes": "boxes", "keypoints": "points"}
    resize = Resize(16, flip=True, interpolation="nearest")
    together = Together(resize, **labels, flip_pairs=[(0, 1)])
    found = {}
    for seed in range(9):
        moved = together(sample, default_rng(seed))
        assert_array_equal(moved["masks"].any(0), moved["image"][..., 0] > 0)
        assert_array_equal(moved["masks"], moved["listed"])
        left, top, right, bottom = moved["boxes"][0].astype(int)
        assert moved["masks"][0, top:bottom, left:right].sum() == moved["masks"][0].sum() == 4
        found[left] = moved["points"].tolist()
    assert found == {
        2: [[[3, 5, 2], [11, 11, 1], [18, 6, 0]]],
        12: [[[5, 11, 1], [13, 5, 2], [-2, 6, 0]]],
    }


def test_a_clip_with_no_objects_and_a_masks_border():
    sample = {"clip": np.zeros((3, 2, 4, 3), np.uint8), "none": [], "mask": np.ones((3, 2, 4), int)}
    labels = {"masks": ["none", "mask"], "mask_fill": 255}
    moved = Together(Resize(4), "clip", **labels)(sample)
    assert (moved["clip"].shape, moved["none"].shape) == ((3, 4, 4, 3), (0, 4, 4))
    assert moved["mask"][:, :, 0].tolist() == [[255, 1, 1, 255]] * 3


def test_labels_whose_meaning_is_in_doubt_are_refused():
    sample = {"image": np.zeros((4, 4), np.uint8), "masks": np.zeros((4, 4, 4)), "flat": [1, 2, 2]}
    with pytest.raises(PipelineError, match="flip_pairs"):
        Together(Resize(4, flip=True), keypoints="points")
    with pytest.raises(ValueError, match="Pass a list"):
        Together(Resize(4), masks="masks")(sample)
    with pytest.raises(ValueError, match="reshape"):
        Together(Resize(4), keypoints="flat")(sample)
