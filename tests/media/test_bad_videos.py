import io

import av
import numpy as np
import pytest

import functional_loader as fl
from functional_loader import audio, video
from functional_loader.sources import Files
from tests.media.films import encode, film, from_the_start, remuxed, scenes
from tests.media.sounds import noise, written
from tests.sources.checks import is_outage, mutations
from tests.sources.http_server import serve


def overwritten(kind):
    """With noise in the middle of its second key frame."""
    with av.open(io.BytesIO(data := film(kind))) as container:
        packet = [packet for packet in container.demux() if packet.is_keyframe][1]
    at, count = packet.pos + packet.size // 2, packet.size // 3
    return data[:at] + np.random.default_rng(0).bytes(count) + data[at + count :]


BAD = {
    "empty": (lambda: b"", "is empty"),
    "text": (lambda: b"<html>Not found</html>", "no format that FFmpeg reads"),
    "sound": (lambda: written(noise(100), 8000), "no video stream"),
    "no index": (lambda: film()[:2000], "truncated"),
    "mp4": (lambda: remuxed(film(), "mp4", list, movflags="faststart")[:-30], "truncated"),
    "fragments": (lambda: remuxed(film(), "mp4", list, movflags="empty_moov")[:-300], "truncated"),
    "matroska": (lambda: film("h264.matroska")[:-300], "truncated"),
    "avi": (lambda: film("mpeg4.avi")[:-2000], "truncated"),
    "h264": (lambda: overwritten("h264.mp4"), "corrupt"),
    "av1": (lambda: overwritten("av1.mp4"), "corrupt"),
}


@pytest.mark.parametrize("fault", BAD)
def test_a_bad_file_is_named_and_can_be_skipped(fault, tmp_path):
    make, message = BAD[fault]
    (tmp_path / "bad.mp4").write_bytes(make())
    (tmp_path / "good.mp4").write_bytes(film())
    pipeline = fl.source(Files(tmp_path)).map(video.decode, field="data")
    with pytest.raises(fl.SampleError, match=f"bad.mp4.*{message}"):
        pipeline.step(pipeline.init())
    skipping = pipeline.on_error("skip")
    assert skipping.step(skipping.init())[0]["path"] == "good.mp4"


@pytest.mark.parametrize("kind", ["h264.mp4", "vp9.webm", "mpeg4.avi"])
def test_any_corruption_gives_frames_or_the_records_own_error(kind):
    refused = 0
    for data in mutations(film(kind, 6), 120):
        try:
            assert video.decode(data, size=8).shape[1:] == (8, 8, 3)
        except OSError as error:
            assert not is_outage(error)
            refused += 1
    assert refused


def test_a_playlist_does_not_make_ffmpeg_open_other_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "other.mp4").write_bytes(film())
    with pytest.raises(OSError, match="no format that FFmpeg reads"):
        video.decode(b"ffconcat version 1.0\nfile other.mp4\n")


def test_what_would_not_fit_in_memory_is_refused_before_it_is_decoded():
    with pytest.raises(OSError, match=r"40 frames of 8192 × 8192 pixels .* smaller size="):
        video.decode(film(), size=8192)
    with pytest.raises(OSError, match="too large: 12000 × 12000 pixels"):
        video.info(b"YUV4MPEG2 W12000 H12000 F25:1\nFRAME\n" + bytes(100))


def test_mistaken_arguments_say_what_is_expected():
    with pytest.raises(IndexError, match="Frame 40 is out of range: the video has 40 frames"):
        video.decode(film(), [0, 40])
    with pytest.raises(IndexError):
        video.decode(film(), range(10**15))
    for frames in 3, [0.5], [[1]]:
        with pytest.raises(fl.PipelineError, match="a list of frame numbers"):
            video.decode(film(), frames)
    with pytest.raises(TypeError, match="field="):
        video.decode({"path": "a.mp4", "data": film()})


def test_from_a_url_only_the_index_and_the_clip_are_fetched(tmp_path):
    frames = np.random.default_rng(0).integers(0, 256, (240, 128, 128, 3), np.uint8)
    (tmp_path / "a.mp4").write_bytes(
        data := encode(frames, options={"g": "10", "qp": "5", "preset": "ultrafast"})
    )
    with serve(tmp_path) as server:
        clip = video.decode(f"{server.url}/a.mp4", range(122, 126))
    ranges = [wanted.removeprefix("bytes=").split("-") for _, _, wanted in server.requests]
    assert sum(int(last) + 1 - int(first) for first, last in ranges) < len(data) / 10
    assert np.array_equal(clip, from_the_start(data)[122:126])


@pytest.mark.parametrize("kind", ["h264.mp4", "h264.matroska"])
def test_a_failure_of_the_store_is_not_taken_for_corruption_or_remembered(kind, tmp_path):
    (tmp_path / "a").write_bytes(data := encode(scenes(9), kind))
    with serve(tmp_path) as server:
        server.faults = [None, 403]
        with pytest.raises(fl.SourceError) as raised:
            video.decode(f"{server.url}/a")
        assert is_outage(raised.value)
        assert np.array_equal(video.decode(f"{server.url}/a"), from_the_start(data))


@pytest.mark.parametrize("decode", [video.decode, lambda data: audio.decode(data, 16000)])
def test_a_git_lfs_pointer_is_named(tmp_path, decode):
    pointer = b"version https://git-lfs.github.com/spec/v1\noid sha256:%b\nsize 9\n" % (b"a" * 64)
    (tmp_path / "a.mp4").write_bytes(pointer)
    for data in (pointer, tmp_path / "a.mp4"):
        with pytest.raises((OSError, fl.SourceError), match="is a Git LFS pointer"):
            decode(data)
