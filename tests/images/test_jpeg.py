"""Decoding a part of a JPEG, or a smaller one, against Pillow's decode of the whole."""

import io

import numpy as np
import pytest
from numpy.random import default_rng
from numpy.testing import assert_array_equal
from PIL import Image

import functional_loader as fl
from functional_loader import tools
from functional_loader.images import CenterCrop, RandomResizedCrop, compiled, decode, jpeg
from functional_loader.images.geometry import draw_box
from tests.images.pictures import JPEGS, by_pillow, encode, photo

MORE = {
    "full blocks": encode(photo(), quality=100, subsampling=0),
    "empty blocks": encode(photo(), quality=2),
    "own codes": encode(photo(), quality=97, optimize=True),
    "a restart a block": encode(photo(), restart_marker_blocks=1),
    "a restart a row": encode(photo(), restart_marker_rows=1),
    "grey, sampled 2 × 2": encode(photo().convert("L"), subsampling=2),
}


@pytest.mark.parametrize("shrink", [1, 2, 4, 8])
@pytest.mark.parametrize("kind", JPEGS | MORE)
def test_a_window_has_the_pixels_of_a_whole_decode(kind, shrink, decoder, monkeypatch):
    data, rng = (JPEGS | MORE)[kind], default_rng(0)
    image = Image.open(io.BytesIO(data))
    image.draft(None, (image.width // shrink, image.height // shrink))
    whole = np.asarray(image.convert("RGB"))
    if decoder == "compiled" and kind != "cmyk":
        monkeypatch.setattr(jpeg, "pillow", None)  # Falling back would hide a fault.
    for _ in range(20):
        edges = (sorted(rng.choice(side + 1, 2, False).tolist()) for side in image.size)
        (left, right), (top, bottom) = edges
        window = jpeg.open_jpeg(data).window((left, top, right, bottom), shrink)
        pixels = window if isinstance(window, np.ndarray) else window.convert("RGB")
        assert_array_equal(pixels, whole[top:bottom, left:right])


@pytest.mark.parametrize("kind", ["4:2:0", "restart markers"])
def test_corruption_within_a_scan_gives_what_pillow_gives(kind, decoder):
    data = JPEGS[kind]
    for at in range(len(data) - 2000, len(data) - 20, 97):
        for corrupt in data[:at] + b"\xff\0" * 4 + data[at + 8 :], data[:at] + data[-10:]:
            assert_array_equal(decode(corrupt), by_pillow(corrupt))


def sampled(across, down):
    """A JPEG whose brightness is sampled so many times as often as its colour. Pillow writes none.

    It is a flat grey one with another header: every block of its scan is coded alike.
    """
    data = encode(Image.new("RGB", (8, 8), (128,) * 3), subsampling=0)
    frame, scan = data.index(b"\xff\xc0"), data.index(b"\xff\xda") + 14
    header = (64 * down).to_bytes(2) + (64 * across).to_bytes(2) + bytes([3, 1, 16 * across + down])
    bits = ("001010" * across * down + "0000" * 2) * 64  # In the standard Huffman codes.
    pixels = int(bits, 2).to_bytes(len(bits) // 8)
    return data[: frame + 5] + header + data[frame + 12 : scan] + pixels + b"\xff\xd9"


@pytest.mark.parametrize("sampling", [(4, 2), (2, 4), (4, 1), (1, 4)])
def test_rare_sampling_is_left_to_pillow(sampling, decoder):
    data, window = sampled(*sampling), (5, 3, 8, 8)
    for shrink in 1, 2, 4, 8:
        pixels = jpeg.open_jpeg(data).window(window, shrink)
        assert isinstance(pixels, Image.Image) and pixels.getcolors() == [(15, (128,) * 3)]


def test_a_truncated_progressive_file_is_refused_though_it_holds_an_end_marker(decoder):
    data = JPEGS["progressive"]
    last_scan = data.rindex(b"\xff\xda")
    comment = b"\xff\xfe\0\4\xff\xd9"
    whole = data[:last_scan] + comment + data[last_scan:]
    assert_array_equal(decode(whole), by_pillow(data))
    for read in by_pillow, decode, CenterCrop(8):
        with pytest.raises(OSError, match=r"truncated|corrupt"):
            read(whole[:-200])


@pytest.fixture(scope="module")
def large():
    """Detail at every scale, and sides that no scaling divides."""
    size = 1203, 901
    layers = [np.asarray(photo(side, side).resize(size), float) for side in (12, 60, 300, 900)]
    return Image.fromarray((sum(layers) / 2 - 128).clip(0, 255).astype(np.uint8))


@pytest.mark.parametrize("turn", [1, 7])
def test_a_large_photo_is_scaled_in_the_decoder_and_stays_within_a_level(
    large, turn, resizer, monkeypatch
):
    data, shrinks, decode_window = encode(large, "JPEG", turn, quality=90), [], jpeg._window
    whole = by_pillow(data)
    monkeypatch.setattr(jpeg, "_window", lambda *a: shrinks.append(a[-1]) or decode_window(*a))
    for side in 12, 40, 80, 400:
        crop = RandomResizedCrop(side, scale=(0.4, 0.6))
        box = draw_box(whole.size, crop.scale, crop.ratio, default_rng(0))
        expected = np.asarray(whole.resize((side, side), Image.Resampling.BILINEAR, box), int)
        assert np.abs(crop(data, default_rng(0)) - expected).mean() <= 1
    CenterCrop(8, resize=8)(encode(large.resize((1000, 1000))))
    assert shrinks == [8, 4, 2, 1, 1]


def test_even_noise_stays_within_a_level_where_scaling_just_begins():
    data = encode(Image.fromarray(default_rng(0).integers(0, 256, (1024, 1024, 3), np.uint8)))
    for side in 256, 170, 128, 64:
        expected = np.asarray(by_pillow(data).resize((side, side), Image.Resampling.BICUBIC), int)
        pixels = CenterCrop(side, side, interpolation="bicubic")(data)
        assert np.abs(pixels - expected).mean() <= 1


def test_a_profile_says_which_way_images_go():
    files = fl.source([JPEGS["4:2:0"]] * 4)
    said = str(tools.profile(files.map(lambda data: CenterCrop(8)(data)).batch(2), 1))
    assert ("go through the compiled module" in said) == bool(compiled.library())
    assert "Images go through" in said
    assert "Images" not in str(tools.profile(files.map(len).batch(2), 1))


def test_a_library_that_does_not_load_is_passed_over(monkeypatch, tmp_path):
    (tmp_path / "native").mkdir()
    (tmp_path / "native/libimages.so").write_bytes(b"built for another machine")
    monkeypatch.setattr(compiled, "__file__", str(tmp_path / "compiled.py"))
    assert compiled.library.__wrapped__() is None
