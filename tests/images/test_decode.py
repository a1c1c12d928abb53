import io
import struct

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from PIL import Image

from functional_loader.images import decode
from tests.images.pictures import FILES, JPEGS, by_pillow, encode, photo, with_segment

RGB = np.asarray(photo())
GREY = RGB[..., 0]
DEEP = np.linspace(0, 65535, 64 * 32).astype(np.uint16).reshape(32, 64)


def thrice(channel):
    return np.stack([channel] * 3, axis=-1)


@pytest.mark.parametrize("kind", FILES)
def test_every_kind_of_file_gives_pillows_pixels(kind):
    expected = np.asarray(by_pillow(FILES[kind]))
    assert_array_equal(decode(FILES[kind]), expected, strict=True)
    assert_array_equal(decode(Image.open(io.BytesIO(FILES[kind]))), expected, strict=True)


@pytest.mark.parametrize("wrap", [bytearray, memoryview, lambda b: np.frombuffer(b, np.uint8)])
@pytest.mark.parametrize("kind", ["4:2:0", "png"])
def test_encoded_bytes_come_in_any_container(wrap, kind):
    assert_array_equal(decode(wrap(FILES[kind])), by_pillow(FILES[kind]))


def test_a_file_that_is_read_to_its_very_end_is_not_taken_for_cut_off():
    assert decode(b"P2 2 1 255 0 255")[..., 0].tolist() == [[0, 255]]


def test_a_cmyk_jpeg_is_not_inverted():
    red = encode(Image.new("CMYK", (8, 8), (0, 255, 255, 0)), quality=100)
    assert decode(red)[0, 0].tolist() == [255, 0, 0]


@pytest.mark.parametrize(
    "data",
    [
        encode(Image.fromarray(DEEP), "PNG"),
        encode(Image.fromarray(DEEP), "TIFF"),
        encode(Image.fromarray(DEEP.astype(">u2")), "TIFF"),
        b"P5 64 32 65535 " + DEEP.astype(">u2").tobytes(),
    ],
    ids=["png", "tiff", "big-endian tiff", "pgm"],
)
def test_16_bits_are_scaled_and_not_clipped(data):
    assert_array_equal(decode(data), thrice(DEEP // 256))


def test_a_palette_with_alpha_keeps_its_colours():
    image = photo().quantize(4)
    data = encode(image, "PNG", transparency=bytes([0, 80, 160, 255]))
    assert_array_equal(decode(data), image.convert("RGB"))


def test_a_jpeg_with_stray_or_trailing_bytes_is_the_clean_one():
    data = JPEGS["4:2:0"]
    frame = data.index(b"\xff\xc0")
    for untidy in (data[:frame] + b"\0x\xff\0\xff\xff" + data[frame:], data + b"\0trailer\xff"):
        assert_array_equal(decode(untidy), by_pillow(data))


@pytest.mark.parametrize(
    ("array", "expected"),
    [
        (RGB, RGB),
        (RGB[::-1, ::2], RGB[::-1, ::2]),
        (GREY, thrice(GREY)),
        (RGB[..., :1], thrice(GREY)),
        (RGB[..., :2], thrice(GREY)),
        (np.dstack([RGB, GREY]), RGB),
        (RGB.astype(np.uint16) * 257, RGB),
        (GREY > 99, thrice(GREY > 99) * 255),
    ],
)
def test_arrays_become_rgb(array, expected):
    assert_array_equal(decode(array), expected.astype(np.uint8), strict=True)


def test_the_result_is_the_callers_own():
    array = RGB.copy()
    decode(array)[:] = 0
    assert_array_equal(array, RGB)


@pytest.mark.parametrize("format", ["JPEG", "PNG"])
@pytest.mark.parametrize("orientation", range(10))
def test_exif_orientation_is_applied_unless_turned_off(format, orientation):
    data = encode(photo(), format, orientation)
    assert_array_equal(decode(data), by_pillow(data))
    assert_array_equal(decode(Image.open(io.BytesIO(data))), by_pillow(data))
    assert_array_equal(decode(data, exif=False), by_pillow(encode(photo(), format)))


def test_an_image_is_not_turned_twice():
    assert_array_equal(decode(by_pillow(encode(photo(), "PNG", 6))), np.rot90(RGB, -1))
    assert_array_equal(decode(encode(photo(), "TIFF", 6)), np.rot90(RGB, -1))


@pytest.mark.parametrize(("mark", "order"), [(b"II", "<"), (b"MM", ">")])
@pytest.mark.parametrize(("kind", "value"), [(3, "H2x"), (4, "I")])
def test_exif_is_read_in_any_layout_and_ignored_where_cut(mark, order, kind, value):
    block = b"Exif\0\0" + mark + struct.pack(f"{order}HIHHHI{value}", 42, 8, 1, 0x0112, kind, 1, 8)
    plain = np.asarray(by_pillow(JPEGS["4:2:0"]))
    assert_array_equal(decode(with_segment(JPEGS["4:2:0"], b"\xff\xe1", block)), np.rot90(plain))
    for end in range(len(block) - 2):
        assert_array_equal(decode(with_segment(JPEGS["4:2:0"], b"\xff\xe1", block[:end])), plain)
