import struct
import subprocess
import sys
import zlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageFile

from functional_loader.images import CenterCrop, RandomResizedCrop, decode
from tests.images.pictures import FILES, JPEGS, encode, photo

READERS = {
    "decode": decode,
    "centre": CenterCrop(2),
    "random": lambda data: RandomResizedCrop(4, scale=(0.01, 0.01))(data, np.random.default_rng(0)),
}


def assert_refused(data, message):
    for read in READERS.values():
        with pytest.raises(OSError, match=message) as caught:
            read(data)
        assert caught.value.errno is None  # With one, `on_error` would not replace the record.


@pytest.fixture(params=[False, True], ids=["strict pillow", "lenient pillow"])
def leniency(request, monkeypatch):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", request.param)
    yield
    assert ImageFile.LOAD_TRUNCATED_IMAGES is request.param


@pytest.mark.parametrize("kind", FILES)
def test_a_cut_off_file_is_refused_whatever_the_crop(kind, leniency):
    data = FILES[kind]
    for end in [3, *range(len(data) // 10, len(data) - 8, len(data) // 10), len(data) - 8]:
        assert_refused(data[:end], "truncated")


def test_a_jpeg_cut_off_at_any_byte_is_refused(leniency):
    data = JPEGS["thumbnail"]
    for end in range(1, len(data)):
        with pytest.raises(OSError, match="truncated"):
            READERS["centre"](data[:end])


def test_a_jpeg_whose_tail_was_never_written_is_refused():
    assert_refused(JPEGS["4:2:0"][:-100] + bytes(100), "truncated")


def test_a_png_cut_off_between_its_chunks_is_refused(leniency):
    data = encode(photo(200, 200), "PNG")
    second = data.index(b"IDAT", data.index(b"IDAT") + 1)
    for end in range(second - 10, second + 6):
        assert_refused(data[:end], "truncated")


def test_what_is_no_image_is_refused():
    assert_refused(b"", "is empty")
    assert_refused(b"<!DOCTYPE html><p>Not found", "no format.*DOCTYPE")
    assert_refused(encode(photo(), "EPS"), "PostScript")
    assert_refused(np.zeros((0, 5, 3), np.uint8), "no pixels")


def test_a_jpeg_without_its_tables_is_called_corrupt(decoder):
    assert_refused(JPEGS["4:2:0"].replace(b"\xff\xdb", b"\xff\xfe"), "corrupt")


@pytest.mark.parametrize("pillows_limit", [Image.MAX_IMAGE_PIXELS, None])
@pytest.mark.parametrize("side", [11_586, 60_000])
def test_a_huge_image_is_refused_by_its_header(side, pillows_limit, monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", pillows_limit)
    jpeg = bytearray(JPEGS["4:2:0"])
    struct.pack_into(">HH", jpeg, jpeg.index(b"\xff\xc0") + 5, side, side)
    png = bytearray(FILES["png"])
    struct.pack_into(">II", png, 16, side, side)
    struct.pack_into(">I", png, 29, zlib.crc32(png[12:29]))
    for data in (jpeg, png, np.broadcast_to(np.uint8(0), (side, side))):
        assert_refused(data, "too large")


@settings(derandomize=True, database=None, deadline=None, max_examples=200)
@given(
    kind=st.sampled_from(sorted(JPEGS)),
    edits=st.dictionaries(st.integers(2, 700), st.sampled_from(b"\0\1\2\xc0\xc2\xd9\xda\xff")),
)
def test_a_jpeg_with_a_corrupt_header_decodes_or_is_refused(kind, edits):
    data = bytearray(JPEGS[kind])
    for offset, byte in edits.items():
        data[offset] = byte
    try:
        assert READERS["centre"](data).shape == (2, 2, 3)
    except OSError as error:
        assert error.errno is None
        assert str(error).startswith("image ")


@pytest.mark.parametrize(
    ("image", "error", "message"),
    [
        ({"image": b""}, TypeError, 'not dict.*field="image"'),
        ("cat.jpg", TypeError, "not str.*read its bytes"),
        (np.zeros((3, 8, 8), np.uint8), ValueError, r"\(3, 8, 8\).*moveaxis"),
        (np.zeros((8, 8, 3), np.float32), ValueError, "float32.*uint8"),
        (Image.new("F", (8, 8)), ValueError, "float32.*uint8"),
        (Image.new("I", (8, 8), 70_000), ValueError, "int32.*uint8"),
    ],
)
def test_a_wrong_kind_of_input_says_what_to_do(image, error, message):
    with pytest.raises(error, match=message):
        decode(image)


def test_pillow_is_needed_only_by_the_first_call():
    script = (
        "import sys; sys.modules['PIL'] = None\n"
        "from functional_loader.images import CenterCrop\n"
        "crop = CenterCrop(8); print('built'); crop(b'some bytes')"
    )
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.stdout == "built\n"
    assert "MissingExtra" in result.stderr
    assert "[images]" in result.stderr
