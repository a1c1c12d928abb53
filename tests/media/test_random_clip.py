import gc
import os
import pickle

import numpy as np
import psutil
import pytest
from numpy.random import default_rng
from PIL import Image

import functional_loader as fl
from functional_loader import video
from functional_loader.images.geometry import draw_box
from functional_loader.video import RandomClip
from tests.media.films import encode, film, from_the_start, scenes


def numbers_of(clip, whole):
    return tuple(int(np.flatnonzero((whole == frame).all((1, 2, 3)))[0]) for frame in clip)


def clips_drawn(clip, data, draws=60):
    whole, rng = from_the_start(data), default_rng(0)
    return {numbers_of(clip(data, rng), whole) for _ in range(draws)}


def test_every_start_that_fits_is_drawn():
    assert clips_drawn(RandomClip(3, 18), film()) == {(n, n + 18, n + 36) for n in range(4)}


@pytest.mark.parametrize("options", [{"stride": 3}, {"fps": 25 / 3}])
def test_a_short_video_repeats_its_last_frame(options):
    assert clips_drawn(RandomClip(5, **options), film(count=8), 5) == {(0, 3, 6, 7, 7)}


def test_fps_follows_the_frames_own_times():
    data = encode(scenes(8), times=[0, 1, 2, 3, 4, 5, 10, 11])
    assert clips_drawn(RandomClip(3, fps=5), data) == {(0, 5, 6), (1, 5, 7)}


@pytest.mark.parametrize("degrees", [0, 90, 180])
def test_one_box_and_one_flip_serve_the_whole_clip(degrees):
    across, down = np.meshgrid(np.arange(128) * 2, np.arange(96) * 2)
    ramps = np.stack([np.dstack([across, down, 0 * down + n]) for n in (0, 99)]).astype(np.uint8)
    data = encode(ramps, options={"qp": "0"}, setup=lambda s: s.set_display_rotation(degrees))
    whole, flips = video.decode(data), set()
    for seed in range(8):
        rng = default_rng(seed)
        rng.random()
        box = draw_box(whole.shape[2:0:-1], (0.1, 0.5), (3 / 4, 4 / 3), rng)
        flips.add(flip := rng.random() < 0.5)
        cut = np.array([Image.fromarray(frame).crop(box).resize((24, 16)) for frame in whole], int)
        clip = RandomClip(2, size=(16, 24), scale=(0.1, 0.5), flip=True)(data, default_rng(seed))
        assert np.abs(clip - (cut[:, :, ::-1] if flip else cut)).mean() < 3
    assert flips == {False, True}


@pytest.mark.parametrize(
    "options",
    [{"frames": 0}, {"stride": 1.5}, {"fps": 0}, {"size": (1, 2, 3)}, {"scale": (0.5, 1)}],
    ids=str,
)
def test_bad_arguments_are_refused_at_once(options):
    with pytest.raises(fl.PipelineError, match=r"RandomClip's .* must be"):
        RandomClip(**{"frames": 4} | options)


@pytest.mark.parametrize("executor", ["thread", "process"])
def test_workers_give_the_same_bytes(executor):
    clip = pickle.loads(pickle.dumps(RandomClip(4, 2, size=24, scale=(0.3, 1), flip=True)))
    films = [film(), film("mpeg4.avi"), film("av1.mp4"), film("h264.matroska")]
    pipeline = fl.source(films).shuffle().random_map(clip).batch(2)
    state = pipeline.init(seed=0)
    with fl.Loader(pipeline, workers=2, executor=executor) as loader:
        for _ in range(6):
            expected, (batch, state) = pipeline.step(state)[0], loader.step(state)
            assert np.array_equal(batch, expected)


def test_ten_thousand_clips_leak_no_memory_thread_or_descriptor(tmp_path):
    paths = [tmp_path / kind for kind in ("h264.mp4", "h264.matroska", "av1.mp4")]
    for path in paths:
        path.write_bytes(film(path.name, 4))
    clip, rng, process = RandomClip(1, size=32, scale=(0.2, 1)), default_rng(0), psutil.Process()

    def used_after(count):
        for number in range(count):
            clip(paths[number % 3], rng)
        return process.memory_info().rss, process.num_threads(), len(os.listdir("/proc/self/fd"))

    gc.collect()
    gc.disable()  # A full collection is rare in a large program, so frames must not wait for one.
    try:
        before, after = used_after(300), used_after(10_000)
    finally:
        gc.enable()
    assert after[0] - before[0] < 2**24 and after[1] <= before[1] and after[2] <= before[2]
