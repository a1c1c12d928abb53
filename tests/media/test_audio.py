import functools
import io

import av
import numpy as np
import pytest
import soundfile
import soxr
from numpy.random import default_rng

import functional_loader as fl
from functional_loader import audio
from functional_loader._media import encoded as inputs
from functional_loader.sources import Files
from tests.media.films import film
from tests.media.sounds import encoded, noise, tone, written
from tests.sources.checks import is_outage, mutations
from tests.sources.http_server import serve

SOUND = tone(440, 4.5, 16_000) + noise(72_000)[:, 0] / 50


def without_length(flac):
    return flac[:21] + bytes([flac[21] & 0xF0, 0, 0, 0, 0]) + flac[26:]


KINDS = {
    "wav": lambda: written(SOUND, 16_000),
    "aiff": lambda: written(SOUND, 16_000, "AIFF"),
    "flac": lambda: written(SOUND, 16_000, "FLAC"),
    "flac of no stated length": lambda: without_length(file("flac")),
    "vorbis": lambda: written(SOUND, 16_000, "OGG"),
    "opus": lambda: written(SOUND, 16_000, "OGG", "OPUS"),
    "mp3": lambda: written(SOUND, 16_000, "MP3"),
    "bare mp3": lambda: encoded(SOUND, 16_000, "mp3", "libmp3lame", write_xing="0"),
    "aac": lambda: encoded(SOUND, 16_000, "mp4", "aac"),
    "alac": lambda: encoded(SOUND, 16_000, "mp4", "alac"),
    "8 bits in matroska": lambda: encoded(SOUND, 16_000, "matroska", "pcm_u8"),
}


@functools.cache
def file(kind):
    return KINDS[kind]()


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind != "bare mp3"])
def test_a_sound_comes_back_with_no_delay_and_at_full_scale(kind):
    sound = audio.decode(file(kind), 16_000)
    assert sound.dtype == np.float32 and sound.flags.writeable
    assert 0 <= len(sound) - 72_000 < (1024 if kind == "aac" else 1)
    assert np.abs(sound[:72_000] - SOUND).mean() < 0.02
    found = audio.info(file(kind))
    assert (found.seconds, found.channels) == (len(sound) / 16_000, 1)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("rate", [16_000, 44_100, 7_001])
def test_a_segment_is_that_slice_of_the_whole(kind, rate):
    whole = audio.decode(file(kind), rate)
    for start, seconds in (0, 0.1), (1.2345, 0.5), (3.9, 0.2), (4.1, None), (4.4, 9):
        expected = whole[round(start * rate) :][: seconds and round(seconds * rate)]
        assert np.array_equal(
            audio.decode(file(kind), rate, start=start, seconds=seconds), expected
        )


@pytest.mark.parametrize(("stored", "rate"), [(44_100, 16_000), (8_000, 22_050), (11_025, 8_001)])
def test_resampling_equals_soxrs_of_the_whole(stored, rate):
    sound = noise(9 * stored + 77, 2)
    got = audio.decode(written(sound, stored, subtype="FLOAT"), rate, mono=False)
    np.testing.assert_allclose(got, soxr.resample(sound, stored, rate), atol=2e-5)


@pytest.mark.parametrize("subtype", ["PCM_U8", "PCM_24", "ULAW"])
def test_samples_equal_soundfiles_and_mono_is_their_mean(subtype):
    data = written(noise(500, 3), 8000, subtype=subtype)
    expected, _ = soundfile.read(io.BytesIO(data), dtype="float32")
    assert np.array_equal(audio.decode({"bytes": data, "path": None}, 8000, mono=False), expected)
    np.testing.assert_allclose(audio.decode(data, 8000), expected.mean(axis=1), atol=1e-6)


def test_mp3_files_as_people_have_them():
    bare, counted = file("bare mp3"), file("mp3")
    samples = audio.info(bare).samples
    assert samples == len(audio.decode(bare + b"\n", 16_000)) > 72_000
    # A tag whose stated size is short of its padding, and one at the end.
    frames = counted[counted.index(b"\xff\xf3") :]
    assert audio.info(b"ID3\3" + bytes(16) + frames + b"TAG" + bytes(125)).samples == 72_000
    assert audio.info(counted + bare[bare.index(b"\xff\xf3") :]).samples > 2 * 72_000


def test_a_wav_that_was_written_to_a_pipe_states_no_size():
    data = bytearray(file("wav"))
    data[4:8] = data[40:44] = b"\xff" * 4
    assert audio.info(data).samples == 72_000


def test_ogg_files_that_were_joined_give_all_their_sound():
    assert audio.info(file("vorbis") + written(SOUND, 16_000, "OGG")).samples >= 2 * 72_000


@pytest.mark.parametrize("kind", [("WAV",), ("OGG", "VORBIS"), ("OGG", "OPUS")])
def test_a_random_segment_may_begin_anywhere_that_it_fits(kind):
    data, rng = written(noise(803), 48_000, *kind), default_rng(0)
    whole, segment = audio.decode(data, 48_000), audio.RandomSegment(1 / 60, 48_000)
    drawn = {segment(data, rng).tobytes() for _ in range(40)}
    assert drawn == {whole[start:][:800].tobytes() for start in range(4)}


def test_a_short_sound_is_followed_by_silence():
    data = written(noise(100, 2), 8000)
    segment = audio.RandomSegment(1, 16_000, mono=False)(data, default_rng(0))
    assert segment.shape == (16_000, 2) and not segment[200:].any()
    assert np.array_equal(segment[:200], audio.decode(data, 16_000, mono=False))


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind != "bare mp3"])
def test_a_cut_off_file_is_refused(kind):
    data = file(kind)[: len(file(kind)) * 3 // 4]
    for read in audio.info, lambda data: audio.decode(data, 8000):
        with pytest.raises(OSError, match=r"truncated|corrupt"):
            read(data)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (bytes, "is empty"),
        (film, "no audio stream"),
        (lambda: written(noise(0), 8000), "no samples"),
    ],
)
def test_a_bad_file_is_named_and_can_be_skipped(make, message, tmp_path):
    (tmp_path / "bad.wav").write_bytes(make())
    (tmp_path / "good.wav").write_bytes(file("wav"))
    pipeline = fl.source(Files(tmp_path)).random_map(audio.RandomSegment(1, 8000), field="data")
    with pytest.raises(fl.SampleError, match=f"bad.wav.*{message}"):
        pipeline.step(pipeline.init())
    skipping = pipeline.on_error("skip")
    assert skipping.step(skipping.init())[0]["path"] == "good.wav"


@pytest.mark.parametrize("kind", ["WAV", "FLAC", "OGG", "MP3"])
def test_any_corruption_gives_samples_or_the_records_own_error(kind):
    for data in mutations(written(noise(200), 8000, kind), 150):
        try:
            assert audio.decode(data, 4000).ndim == 1
        except OSError as error:
            assert not is_outage(error)


@pytest.mark.parametrize(("kind", "rate"), [("wav", 16_000), ("alac", 16_000), ("wav", 96_000)])
def test_what_would_not_fit_in_memory_is_refused(kind, rate, monkeypatch):
    monkeypatch.setattr(inputs, "MAX_BYTES", 16 * rate + 4000)
    with pytest.raises(OSError, match=r"too large.*seconds="):
        audio.decode(file(kind), rate)
    assert len(audio.decode(file(kind), rate, seconds=1)) == rate


def test_mistaken_arguments_say_what_is_expected():
    for options in {"rate": 0}, {"start": -1}, {"seconds": 1e-9}:
        with pytest.raises(fl.PipelineError, match=f"'s {min(options)} must be"):
            audio.decode(file("wav"), **{"rate": 8000} | options)
    for rate in 8000, 16_000:
        with pytest.raises(ValueError, match=r"start=1500 is past the end of a sound of 4\.5 s"):
            audio.decode(file("wav"), rate, start=1500)


def test_from_a_url_only_the_segment_is_fetched_and_an_outage_is_no_corruption(tmp_path):
    (tmp_path / "a.wav").write_bytes(data := written(noise(2_000_000), 8000))
    with serve(tmp_path) as server:
        segment = audio.decode(f"{server.url}/a.wav", 8000, start=100, seconds=1)
        ranges = [wanted.removeprefix("bytes=").split("-") for _, _, wanted in server.requests]
        server.faults = [None, None, 403]
        with pytest.raises(fl.SourceError) as raised:
            audio.decode(f"{server.url}/a.wav", 8000)
    assert np.array_equal(segment, audio.decode(data, 8000)[800_000:808_000])
    assert sum(int(last) + 1 - int(first) for first, last in ranges) < len(data) / 10
    assert is_outage(raised.value)


def test_mp3_files_that_were_joined_with_their_tags_are_named_as_such():
    file = io.BytesIO()
    with av.open(file, "w", "mp3") as container:
        stream = container.add_stream("libmp3lame", 16_000, layout="mono")
        frame = av.AudioFrame.from_ndarray(np.zeros((1, 16_000), np.float32), "fltp", "mono")
        frame.sample_rate = 16_000
        container.mux(stream.encode(frame) + stream.encode())
    with pytest.raises(OSError, match="several files that were joined"):
        audio.decode(file.getvalue() * 3, 16_000)
