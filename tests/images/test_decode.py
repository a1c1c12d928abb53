import io
import struct

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from PIL import Image, PngImagePlugin

from functional_loader import PipelineError, images
from functional_loader.images import decode
from tests.images.pictures import FILES, JPEGS, by_pillow, encode, photo, with_segment

RGB = np.asarray(photo())
GREY = RGB[..., 0]
DEEP = np.linspace(0, 65535, 64 * 32).astype(np.uint16).reshape(32, 64)


def thrice(channel):
    return np.stack([channel] * 3, axis=-1)


@pytest.mark.parametrize("kind", FILES)
def test_every_kind_of_file_gives_pillows_pixels(kind, decoder):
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
    assert_array_equal(decode(data, background=None), image.convert("RGB"))
    assert_array_equal(decode(data), by_pillow(data))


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
    assert_array_equal(decode(array, background=None), expected.astype(np.uint8), strict=True)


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


def png_with(**texts):
    info = PngImagePlugin.PngInfo()
    for key, text in texts.items():
        info.add_itxt(key, text, zip=True)
    return info


@pytest.mark.parametrize("xmp", ['tiff:Orientation="6"', "<tiff:Orientation>6</tiff:Orientation>"])
@pytest.mark.parametrize("format", ["JPEG", "PNG", "TIFF"])
def test_orientation_in_xmp_is_applied_once_and_yields_to_exif(format, xmp):
    options = {
        "JPEG": {"xmp": xmp.encode()},
        "PNG": {"pnginfo": png_with(**{"XML:com.adobe.xmp": xmp})},
        "TIFF": {"tiffinfo": {700: xmp.encode()}},
    }[format]
    data, plain = encode(photo(), format, **options), by_pillow(encode(photo(), format))
    for image in (data, Image.open(io.BytesIO(data)), by_pillow(data)):
        assert_array_equal(decode(image), np.rot90(plain, -1))
    if format != "TIFF":
        assert_array_equal(decode(data, exif=False), plain)
        assert_array_equal(decode(encode(photo(), format, 1, **options)), plain)


def test_orientation_in_imagemagicks_text_chunk_is_applied():
    exif = Image.Exif()
    exif[0x0112] = 8
    text = f"\nexif\n{len(exif.tobytes())}\n{exif.tobytes().hex()}\n"
    data = encode(photo(), "PNG", pnginfo=png_with(**{"Raw profile type exif": text}))
    for image in (data, by_pillow(data)):
        assert_array_equal(decode(image), np.rot90(RGB))


def test_a_png_with_more_metadata_than_pillow_takes_is_decoded_upright():
    texts = {"workflow": " " * 2**21, "XML:com.adobe.xmp": 'tiff:Orientation="8"'}
    assert_array_equal(decode(encode(photo(), "PNG", icc_profile=bytes(2**21))), RGB)
    assert_array_equal(decode(encode(photo(), "PNG", pnginfo=png_with(**texts))), np.rot90(RGB))


def test_32_bits_are_refused_however_small_the_values():
    image = Image.fromarray(np.int32([[0, 200]]))
    for given in (image, encode(image, "TIFF")):
        with pytest.raises(ValueError, match="int32 have no known range"):
            decode(given)


@pytest.mark.parametrize(
    ("bits", "photometric", "pixels", "expected"),
    [(12, 1, b"\x80\x0f\xff", [128, 255]), (16, 0, b"\0\0\xff\xff", [255, 0])],
    ids=["12 bits", "white is zero"],
)
def test_a_tiffs_tags_say_what_its_numbers_mean(bits, photometric, pixels, expected):
    tags = {256: 2, 257: 1, 258: bits, 262: photometric, 273: 86, 279: len(pixels)}
    entries = b"".join(struct.pack("<HHII", tag, 3, 1, value) for tag, value in tags.items())
    data = b"II*\0" + struct.pack("<IH", 8, len(tags)) + entries + bytes(4) + pixels
    assert decode(data)[0, :, 0].tolist() == expected


def test_a_hugging_face_value_gives_its_bytes_or_else_its_file(tmp_path):
    Image.fromarray(RGB).save(path := tmp_path / "a.png")
    assert_array_equal(decode({"bytes": path.read_bytes(), "path": "elsewhere.png"}), RGB)
    assert_array_equal(decode({"bytes": None, "path": str(path)}), RGB)


def transparent(mode):
    """A black pixel that shows, and a grey one that does not."""
    grey = Image.fromarray(np.uint8([[0, 70]]))
    if mode in ("RGBA", "LA"):
        image = grey.convert(mode)
        image.putalpha(Image.fromarray(np.uint8([[255, 0]])))
        return encode(image, "PNG")
    if mode == "I;16":
        return encode(Image.fromarray(np.uint16([[0, 70 * 257]])), "PNG", transparency=70 * 257)
    return encode(grey.convert(mode), "PNG", transparency=(70,) * 3 if mode == "RGB" else 70)


@pytest.mark.parametrize("mode", ["RGBA", "LA", "RGB", "L", "P", "I;16"])
def test_transparent_pixels_show_the_background(mode):
    data = transparent(mode)
    assert decode(data).tolist() == [[[0, 0, 0], [255, 255, 255]]]
    assert decode(data, background=None).tolist() == [[[0, 0, 0], [70, 70, 70]]]
    assert decode(data, background=(1, 2, 3)).tolist() == [[[0, 0, 0], [1, 2, 3]]]


def test_every_transform_blends_alpha_on_its_background():
    half = np.uint8([[[0, 100, 200, 51]]])
    assert decode(half).tolist() == [[[204, 224, 244]]]
    for transform in images.CenterCrop, images.Resize, images.Shrink:
        assert transform(1)(half).tolist() == [[[204, 224, 244]]]
        assert transform(1, background=0)(half).tolist() == [[[0, 20, 40]]]
    crop = images.RandomResizedCrop(1, background=0)
    assert crop(half, np.random.default_rng(0)).tolist() == [[[0, 20, 40]]]
    with pytest.raises(PipelineError, match="background must be a grey level"):
        decode(half, background="white")


def test_a_pgm_keeps_its_numbers_whatever_maximum_it_states():
    assert decode(b"P5\n# 9 classes\n2 1\n8\n\x01\x08", convert=False).tolist() == [[1, 8]]
    assert decode(b"P2 2 1 1000 1 700", convert=False).tolist() == [[1, 700]]
    with pytest.raises(OSError, match="16 bits"):
        decode(b"P3 1 1 1000 1 2 700", convert=False)
