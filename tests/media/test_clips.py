import numpy as np
import pytest

import functional_loader as fl
from functional_loader import tools
from functional_loader._media import frames, packets
from functional_loader.sources import Clips, clips
from tests.media.films import film, from_the_start
from tests.sources.checks import assert_every_way_reads, block_sizes, plain

FILMS = {"a.mp4": film(count=100), "b/short.MKV": film("h264.matroska", 5)}


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(clips, "_BLOCK_BYTES", 30 * 64 * 64 * 3)
    (tmp_path / "films/b").mkdir(parents=True)
    for name, data in {**FILMS, "README.md": b"Two films."}.items():
        (tmp_path / "films" / name).write_bytes(data)
    return tmp_path / "films"


def test_every_clip_is_a_record_and_a_short_video_repeats_its_last_frame(folder):
    long, short = map(from_the_start, FILMS.values())
    expected = [
        {"video": long[n : n + 7 : 3], "path": "a.mp4", "start": n} for n in range(0, 94, 31)
    ]
    expected.append({"video": short[[0, 3, 4]], "path": "b/short.MKV", "start": 0})
    source = Clips(folder, 3, 3, every=31)
    assert_every_way_reads(source, plain(expected))
    assert source.identity == "418282a1017708dc"  # Stored states depend on it.
    assert source.record_name(2) == "a.mp4, from frame 62"
    assert len(Clips(folder, 4, 2)) == 13 and Clips(folder, 2, size=(8, 12))[0]["video"].shape == (
        2,
        8,
        12,
        3,
    )


def test_an_epoch_of_blocks_decodes_each_stretch_once(folder, monkeypatch):
    source, fed, decode = Clips(folder / "a.mp4", 4, every=2), [], packets.Packets.decode

    def spy(self, run, **options):
        fed.extend(run)
        return decode(self, run, **options)

    monkeypatch.setattr(packets.Packets, "decode", spy)
    pipeline = fl.source(source).shuffle(blocks=2).batch(7)
    with fl.Loader(pipeline, workers=0) as loader:
        starts = [
            n for batch, _ in loader.iterate(pipeline.init(0), epochs=1) for n in batch["start"]
        ]
    assert sorted(starts) == list(range(0, 97, 2)) != starts
    # A block ends at a key frame, and its last clip reaches a few frames into the next.
    assert block_sizes(source) == [12, 12, 12, 13] and len(fed) <= 100 + 3 * 4


def test_a_group_of_frames_that_is_too_large_is_divided(folder, monkeypatch):
    monkeypatch.setattr(clips, "_BLOCK_BYTES", 5 * 64 * 64 * 3)
    assert max(block_sizes(Clips(folder, 2))) == 2


def test_tables_are_kept_between_runs(folder, monkeypatch):
    first = Clips(folder, 4)
    monkeypatch.setattr(frames, "scan", None)
    assert plain(Clips(folder, 4)[3]) == plain(first[3])


def test_a_bad_file_is_one_record_that_can_be_skipped(folder):
    (folder / "0.mp4").write_bytes(film()[:1000])
    (folder / "1.mp4").touch()
    pipeline = fl.source(Clips(folder, 50))
    with pytest.raises(fl.LoaderError, match=r"0\.mp4.*truncated"):
        pipeline.step(pipeline.init())
    skipping = pipeline.on_error("skip").batch(3)
    assert skipping.step(skipping.init())[0]["path"] == ["a.mp4", "a.mp4", "b/short.MKV"]


def test_the_laws_hold_and_a_state_knows_the_clips_spacing(folder):
    def pipeline(stride):
        return (
            fl.source(Clips(folder, 2, stride, every=12, size=16))
            .shuffle(blocks=2)
            .batch(4, "drop")
        )

    tools.check_pipeline(pipeline(1))
    with pytest.raises(fl.StateMismatch):
        pipeline(2).step(pipeline(1).init())


def test_clips_come_from_an_object_store(s3, bucket):
    (bucket / "a.mp4").write_bytes(film())
    source = Clips(s3, 4, 2)
    assert source.remote and np.array_equal(source[3]["video"], from_the_start(film())[24:32:2])
