import itertools
from fractions import Fraction

import av
import numpy as np
import pytest
from PIL import Image

from functional_loader import images, sources, video
from functional_loader._media import frames, packets
from functional_loader._util.lru import Recent
from tests.media.films import KINDS, encode, film, from_the_start, remuxed, scenes


def assert_any_frames_are_exact(data):
    whole, rng = from_the_start(data), np.random.default_rng(0)
    assert video.info(data).frames == len(whole)
    assert np.array_equal(video.decode(data), whole)
    choices = [[n] for n in range(len(whole))] + rng.integers(len(whole), size=(5, 6)).tolist()
    for numbers in choices:
        assert np.array_equal(video.decode(data, numbers), whole[numbers]), numbers
    return len(whole)


@pytest.mark.parametrize("kind", KINDS)
def test_any_frames_equal_those_of_a_decode_from_the_start(kind):
    assert assert_any_frames_are_exact(film(kind)) == 40


@pytest.mark.parametrize("flags", ["frag_keyframe+empty_moov", "dash+global_sidx", "faststart"])
def test_an_mp4_may_keep_its_index_anywhere(flags):
    assert assert_any_frames_are_exact(remuxed(film(), "mp4", list, movflags=flags)) == 40


def test_frames_that_an_edit_list_hides_are_not_counted():
    def earlier(packets):
        for packet in packets:
            shift = int(5 / 25 / packet.time_base)
            packet.pts, packet.dts = packet.pts - shift, packet.dts - shift
        return packets

    assert assert_any_frames_are_exact(remuxed(film(), "mp4", earlier)) == 35


@pytest.mark.parametrize("kind", ["open groups.mp4", "hevc.mp4"])
@pytest.mark.parametrize("first", [3, 9])
def test_a_video_that_was_cut_from_another_begins_with_what_decodes(kind, first):
    data = remuxed(film(kind), "matroska", lambda packets: packets[first:])
    assert assert_any_frames_are_exact(data) == 28


def test_reordered_frames_that_carry_their_times_of_decoding():
    def mistimed(packets):
        for number, packet in enumerate(packets):
            packet.pts = packet.dts = number * 512
        return packets

    assert assert_any_frames_are_exact(remuxed(film(), "mp4", mistimed)) == 40


def test_packets_that_are_falsely_flagged_as_key_frames():
    def flagged(packets):
        for packet in packets:
            packet.is_keyframe = True
        return packets

    assert assert_any_frames_are_exact(remuxed(film(), "mp4", flagged)) == 40


def test_only_the_frames_that_are_wanted_or_referred_to_are_decoded(monkeypatch):
    data, decoded, decode = film(), [], packets.Packets.decode
    video.info(data)

    def spy(*arguments, **options):
        for frame in decode(*arguments, **options):
            decoded.append(frame.pts)
            yield frame

    monkeypatch.setattr(packets.Packets, "decode", spy)
    video.decode(data, [24, 35])
    # Nothing refers to two in each run of three B-frames.
    assert min(decoded) == 24 and len(decoded) == 6


@pytest.mark.parametrize(("degrees", "mirror"), list(itertools.product([0, 90, 180, 270], [0, 1])))
def test_frames_are_turned_and_mirrored_as_the_file_says(degrees, mirror):
    def setup(stream):
        stream.set_display_rotation(degrees, hflip=bool(mirror))

    data = encode(scenes(2, 64, 32), setup=setup)
    upright = np.rot90(from_the_start(data), degrees // 90, axes=(1, 2))
    upright = upright[:, :, ::-1] if mirror else upright
    assert np.array_equal(video.decode(data), upright)
    assert (video.info(data).height, video.info(data).width) == upright.shape[1:3]
    assert video.decode(data, size=(8, 24)).shape == (2, 8, 24, 3)


@pytest.mark.parametrize(
    ("pixels", "matrix", "full", "stored"),
    [
        ("yuv420p", 6, False, (100, 100, 190)),
        ("yuv420p", 1, False, (100, 100, 190)),
        ("yuv420p", 1, True, (100, 100, 190)),
        ("yuv420p10le", 9, False, (400, 400, 760)),
    ],
)
@pytest.mark.parametrize("size", [None, 16])
def test_colours_follow_the_files_matrix_range_and_depth(
    pixels, matrix, full, stored, size, tmp_path
):
    with av.open(path := tmp_path / "colour.mp4", "w") as out:
        stream = out.add_stream("libx264", 25, {"qp": "0"}, width=32, height=32, pix_fmt=pixels)
        stream.codec_context.colorspace, stream.codec_context.color_range = matrix, 1 + full
        frame = av.VideoFrame(32, 32, pixels)
        for plane, value in zip(frame.planes, stored, strict=True):
            np.frombuffer(plane, "u2" if "10" in pixels else "u1")[:] = value
        out.mux(stream.encode(frame) + stream.encode())

    red, blue = {6: (0.299, 0.114), 1: (0.2126, 0.0722), 9: (0.2627, 0.0593)}[matrix]
    y, u, v = (100 / 255, -28 / 255, 62 / 255) if full else (84 / 219, -28 / 224, 62 / 224)
    r, b = y + 2 * (1 - red) * v, y + 2 * (1 - blue) * u
    expected = 255 * np.array([r, (y - red * r - blue * b) / (1 - red - blue), b])
    assert np.abs(video.decode(path, size=size) - expected).max() < 3


def test_resizing_is_antialiased_as_pillows_is():
    grey = np.random.default_rng(0).integers(0, 256, (1, 128, 128, 1), np.uint8).repeat(3, 3)
    data = encode(grey, options={"qp": "0"})
    expected = Image.fromarray(from_the_start(data)[0]).resize((32, 16), Image.Resampling.BILINEAR)
    assert np.abs(video.decode(data, size=(16, 32))[0] - np.array(expected, int)).mean() < 2


def test_info_gives_the_true_rate_and_the_shape_of_pixels():
    def setup(stream):
        stream.codec_context.sample_aspect_ratio = 2

    data = encode(scenes(5, 64, 32), times=[0, 1, 2, 6, 10], setup=setup)
    assert video.info(data) == video.Info(5, 10.0, 0.5, 32, 64, 2.0)


def test_every_kind_of_input_gives_the_same_frames(tmp_path):
    (path := tmp_path / "a [1].mp4").write_bytes(data := film())
    expected = from_the_start(data)[[-1, 3, 3]]
    inputs = [path, str(path), path.as_uri(), bytearray(data), np.frombuffer(data, np.uint8)]
    inputs += [{"bytes": data, "path": "elsewhere.mp4"}, {"bytes": None, "path": str(path)}]
    for given in inputs:
        assert np.array_equal(video.decode(given, iter([-1, 3, 3])), expected)
    assert video.decode(data, []).shape == (0, 64, 64, 3)


def test_a_table_that_took_a_whole_decode_is_kept_on_disk(tmp_path, monkeypatch):
    (path := tmp_path / "a.avi").write_bytes(film("mpeg4.avi"))
    expected = video.decode(path, [30])
    monkeypatch.setattr(frames, "_tables", Recent(1))
    monkeypatch.setattr(frames, "scan", None)
    assert np.array_equal(video.decode(path, [30]), expected)


def test_a_rewritten_file_is_not_read_by_its_old_table(tmp_path):
    for count in 40, 7:
        (tmp_path / "a.mp4").write_bytes(film(count=count))
        assert video.info(tmp_path / "a.mp4").frames == count


def lossless(path, pixels, pixel_format="rgb24", **settings):
    with av.open(path, "w") as container:
        stream = container.add_stream("png", 30, width=pixels.shape[1], height=pixels.shape[0])
        stream.pix_fmt = pixel_format
        for name, value in settings.items():
            setattr(stream.codec_context, name, value)
        for _ in range(2):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, pixel_format)))
        container.mux(stream.encode())
    return path


@pytest.mark.parametrize("fit", ["pad", "cover", "stretch"])
def test_a_resize_as_the_size_fits_frames_as_it_fits_images(tmp_path, fit):
    y, x = np.mgrid[:32, :64]
    pixels = np.stack([3 * x, 6 * y, x + y], axis=-1).astype(np.uint8)
    path, resize = lossless(tmp_path / "a.mov", pixels), images.Resize(16, fit, fill=(9, 8, 7))
    clips = [
        video.decode(path, size=resize),
        video.RandomClip(2, size=resize)(path, np.random.default_rng(0)),
        sources.Clips(path, 2, size=resize)[0]["video"],
    ]
    for clip in clips:
        assert clip.shape == (2, 16, 16, 3) and np.abs(clip.astype(int) - resize(pixels)).max() < 5


def test_a_resize_keeps_the_proportions_that_a_player_shows(tmp_path):
    wide = {"sample_aspect_ratio": Fraction(2)}
    path = lossless(tmp_path / "a.mov", np.full((8, 8, 3), 200, np.uint8), **wide)
    assert video.decode(path, size=images.Resize(4))[0, :, 0, 0].tolist() == [0, 200, 200, 0]


def test_transparent_pixels_show_the_background(tmp_path):
    pixels = np.uint8([[[0, 0, 0, 255], [70, 70, 70, 0]]] * 2)
    path = lossless(tmp_path / "a.mov", pixels, "rgba")
    assert video.decode(path)[0, 0, :, 0].tolist() == [0, 255]
    assert video.decode(path, size=images.Resize(2, background=None))[0, 0, 1, 0] == 70
