import json
import runpy
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

import functional_loader as fl
from functional_loader import images, tools
from functional_loader.sources import LeRobot, Parquet, allow
from tests.docs.blocks import ROOT
from tests.media.films import encode, from_the_start, scenes
from tests.media.robots import ACTIONS, FPS, records, write
from tests.sources.checks import assert_every_way_reads, plain, records_of, without_notes

VERSIONS = ["v2.0", "v2.1", "v3.0"]
WINDOWS = {"action": range(-1, 3), "cam": [-2, 0]}


def edit_info(root, change):
    change(info := json.loads((root / "meta/info.json").read_text()))
    (root / "meta/info.json").write_text(json.dumps(info))


@pytest.mark.parametrize("version", VERSIONS)
@pytest.mark.parametrize("camera", ["video", "image"])
def test_windows_are_clamped_to_their_episode(version, camera, tmp_path):
    frames = write(tmp_path, version, camera)
    source = LeRobot(tmp_path, WINDOWS, episodes=[2, 1])
    assert_every_way_reads(source, plain(list(records(frames, WINDOWS, [1, 2]))))
    assert (source.identity, source.blocks) == ("8cc1d5003e330fb4", 9)  # States depend on both.
    assert source.episodes == {1: 9, 2: 4} and source.record_name(10) == "episode 2, frame 1"
    assert LeRobot(tmp_path, size=(8, 16))[0]["cam"].shape == (8, 16, 3)
    padded = LeRobot(tmp_path, size=images.Resize((8, 64), fill=7))[0]["cam"]
    assert padded.shape == (8, 64, 3) and (padded[:, 0] == 7).all()


@pytest.mark.parametrize("version", VERSIONS)
def test_the_stored_statistics_are_those_of_the_whole_set(version, tmp_path):
    write(tmp_path, version)
    stats = LeRobot(tmp_path, episodes=[0]).stats["action"]
    for kind in "min", "max", "mean", "std":
        np.testing.assert_allclose(stats[kind], getattr(ACTIONS, kind)(axis=0), atol=1e-6)


def test_missing_files_are_named_by_episode_and_camera_and_the_advice_works(tmp_path):
    write(tmp_path, "v2.0")
    edit_info(tmp_path, lambda info: info["features"].update(wrist={"dtype": "video"}))
    (tmp_path / "videos/chunk-000/cam/episode_000001.mp4").unlink()
    with pytest.raises(fl.SourceError, match=r"'cam' for episode 1; .*'wrist' for episode 0, 1, 2"):
        LeRobot(tmp_path)
    source = LeRobot(tmp_path, {"action": [0]}, features=["cam"], episodes=[0, 2])
    assert len(source) == 9 and source[8].keys() == {"cam", "action", "action_is_pad", "task"}


def test_a_video_that_is_short_or_corrupt_fails_its_own_frames(tmp_path):
    write(tmp_path, "v2.1")
    (tmp_path / "videos/chunk-000/cam/episode_000001.mp4").write_bytes(encode(scenes(8)))
    (tmp_path / "videos/chunk-001/cam/episode_000002.mp4").write_bytes(b"")
    source = LeRobot(tmp_path)
    with pytest.raises(fl.SourceError, match=r"Episode 1, camera 'cam'.* has 8 frames"):
        source[13]
    with pytest.raises(fl.SourceError, match=r"Episode 2, camera 'cam'.* is empty"):
        source[14]
    pipeline = fl.source(source).on_error("skip").batch(18)
    assert len(pipeline.step(pipeline.init())[0]["task"]) == 13


def test_a_video_at_another_rate_is_read_by_time(tmp_path):
    write(tmp_path, "v2.1")
    (tmp_path / "videos/chunk-000/cam/episode_000000.mp4").write_bytes(
        fast := encode(scenes(10), rate=50)
    )
    assert np.array_equal(LeRobot(tmp_path)[3]["cam"], from_the_start(fast)[6])


def test_a_table_that_lacks_rows_or_columns_is_refused(tmp_path):
    write(tmp_path, "v3.0")
    table = pd.read_parquet(path := tmp_path / "data/chunk-000/file-000.parquet")
    table[:-1].to_parquet(path)
    with pytest.raises(fl.SourceError, match=r"Episode 1 should have 9 frames.* has 8"):
        LeRobot(tmp_path)
    table.drop(columns="action").to_parquet(path)
    with pytest.raises(fl.SourceError, match="no column 'action'"):
        LeRobot(tmp_path)


def test_text_grids_and_ragged_lists_keep_their_form(tmp_path):
    write(tmp_path, "v3.0")
    table = pd.read_parquet(path := tmp_path / "data/chunk-000/file-001.parquet")
    more = {"note": list("abcd"), "grid": [[[1, 2], [3, 4]]] * 4, "ids": [[1], [2, 3], [], [4]]}
    table.assign(**more).to_parquet(path)
    kinds = {"note": {"dtype": "string"}, "grid": {"dtype": "float32"}, "ids": {"dtype": "int64"}}
    edit_info(tmp_path, lambda info: info["features"].update(kinds))
    record = LeRobot(tmp_path, features=more, episodes=[2])[1]
    assert plain(record) == {name: values[1] for name, values in more.items()} | {
        "task": "lift the cube"
    }
    assert record["grid"].dtype == np.float32


def test_metadata_with_a_byte_order_mark_and_blank_lines(tmp_path):
    frames = write(tmp_path, "v2.1")
    for path in (tmp_path / "meta").iterdir():
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n\r\n") + b"\r\n")
    assert records_of(LeRobot(tmp_path)) == plain(list(records(frames, {})))


def test_what_cannot_be_read_says_so(tmp_path):
    write(tmp_path, "v3.0")
    for options, message in [
        ({"features": ["actions"]}, "no feature 'actions', only"),
        ({"windows": {"state": [0]}}, "no feature 'state'"),
        ({"windows": {"action": [0.04]}}, "whole numbers"),
        ({"windows": [0, 1]}, "^windows must give"),
        ({"episodes": [3]}, "no episode 3"),
        ({"episodes": 2}, "a list of episodes' numbers"),
    ]:
        with pytest.raises(fl.PipelineError, match=message):
            LeRobot(tmp_path, **options)
    with pytest.raises(fl.SourceError, match=r"has no meta/info\.json"):
        LeRobot(tmp_path / "data")
    edit_info(tmp_path, lambda info: info["features"]["cam"].update(info={"is_depth_map": True}))
    with pytest.raises(fl.SourceError, match="'cam' holds depth"):
        LeRobot(tmp_path)
    edit_info(tmp_path, lambda info: info.update(codebase_version="v1.6"))
    with pytest.raises(fl.SourceError, match=r"format v1\.6"):
        LeRobot(tmp_path)


def test_under_a_shuffle_of_blocks_each_episodes_pictures_are_read_once(tmp_path, monkeypatch):
    write(tmp_path, "v2.1", "image")
    groups, decode = [], Parquet._decode
    monkeypatch.setattr(Parquet, "_decode", lambda s, *at: groups.append(at) or decode(s, *at))
    pipeline = fl.source(LeRobot(tmp_path, WINDOWS)).shuffle(blocks=2).batch(2)
    with fl.Loader(pipeline, workers=0) as loader:
        assert len(list(loader.iterate(pipeline.init(0), epochs=1))) == 9
    assert len(groups) == len(set(groups)) == 6


def test_sets_of_different_formats_mix_and_the_laws_hold(tmp_path):
    write(tmp_path / "old", "v2.1", "image"), write(tmp_path / "new", "v3.0")
    parts = {n: fl.source(LeRobot(tmp_path / n, WINDOWS)).shuffle(blocks=2) for n in ("old", "new")}
    tools.check_pipeline(fl.mix(parts, {"old": 1, "new": 2}).batch(4))


@pytest.mark.parametrize("camera", ["video", "image"])
def test_a_set_comes_from_an_object_store(camera, s3, bucket, tmp_path):
    frames = write(bucket / "set", "v3.0", camera)
    source = LeRobot(f"{s3}/set", WINDOWS, cache=tmp_path / "cache")
    assert records_of(source) == plain(list(records(frames, WINDOWS)))
    assert source.remote and source.identity == LeRobot(bucket / "set").identity


def keep_rows(root, rows, timestamps):
    """Trims the second episode's table, and leaves its video whole."""
    for number, path in enumerate(sorted(root.glob("data/*/*.parquet"))):
        table = pd.read_parquet(path).iloc[rows if number == 1 else slice(None)]
        times = timestamps if number == 1 else np.arange(len(table)) / FPS
        table.assign(timestamp=np.float32(times)).to_parquet(path)
    listing = root / "meta/episodes.jsonl"
    listing.write_text(listing.read_text().replace('"length": 9', f'"length": {len(rows)}'))
    edit_info(root, lambda info: info["features"].update(timestamp={"dtype": "float32"}))


def pictures(source):
    return np.array([record["cam"] for record in source])


def test_a_rows_frame_is_the_one_at_its_timestamp(tmp_path):
    frames, rows = write(tmp_path, "v2.1")[5:14], [2, 3, 6, 7]
    keep_rows(tmp_path, rows, np.array(rows) / FPS)
    assert np.array_equal(pictures(LeRobot(tmp_path, features=["cam"], episodes=[1])), frames[rows])


def test_a_video_with_one_frame_for_each_row_needs_no_exact_timestamps(tmp_path):
    frames = write(tmp_path, "v2.1")[5:14]
    keep_rows(tmp_path, list(range(9)), 3 + np.arange(9) * 1.3 / FPS)
    assert np.array_equal(pictures(LeRobot(tmp_path, episodes=[1])), frames)


@pytest.mark.parametrize("timestamps", [[0, 0], [50, 51]])
def test_timestamps_that_do_not_fit_the_video_are_refused_unless_allowed(tmp_path, timestamps):
    frames = write(tmp_path, "v2.1")[5:14]
    keep_rows(tmp_path, [0, 1], timestamps)
    with pytest.raises(fl.SourceError, match=r"timestamp.*allow\(root, 'timestamps'\)"):
        LeRobot(tmp_path, episodes=[1])[0]
    counted = LeRobot(allow(tmp_path, "timestamps"), episodes=[1])
    assert np.array_equal(pictures(counted), frames[:2])


def test_the_hubs_set_is_read_at_its_version_tag(hub, tmp_path, monkeypatch):
    url = "hf://datasets/someone/robot"
    write(tmp_path, "v2.1")
    hub.push("someone/robot", tmp_path, "v2.1")
    edit_info(tmp_path, lambda info: info.update(fps=1))
    hub.push("someone/robot", tmp_path)
    assert (LeRobot(url).fps, LeRobot(f"{url}@main").fps) == (FPS, 1)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert LeRobot(url).fps == FPS


def test_from_the_hub_only_the_chosen_files_are_downloaded(hub, tmp_path):
    frames = write(tmp_path, "v3.0")
    hub.push("someone/robot", tmp_path)
    source = LeRobot("hf://datasets/someone/robot", WINDOWS, episodes=[2])
    assert records_of(source) == plain(list(records(frames, WINDOWS, [2])))
    fetched = {path.rpartition("/")[2] for _, path in hub.requests if path.endswith(".mp4")}
    assert fetched == {"file-001.mp4"}


def test_the_example_learns_a_policy(tmp_path):
    command = [sys.executable, ROOT / "docs/examples/train_policy.py", "--steps", "150"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    # The actions are standardised, so a policy that ignores the camera scores about 1.
    assert float(done.stdout.split()[-1]) < 0.5


def test_the_example_says_that_it_needs_stored_statistics(tmp_path):
    example = ROOT / "docs/examples/train_policy.py"
    root = runpy.run_path(str(example))["write_dots"](tmp_path, episodes=2)
    (root / "meta/stats.json").unlink()
    done = subprocess.run([sys.executable, example, root], capture_output=True, text=True)
    assert "has no stored statistics of 'action'" in done.stderr


def test_a_state_over_main_is_told_how_to_resume_beside_a_version_tag(hub, tmp_path):
    url = "hf://datasets/someone/robot"
    write(tmp_path, "v2.1")
    hub.push("someone/robot", tmp_path, "v2.1")
    episodes = tmp_path / "meta/episodes.jsonl"
    episodes.write_text(episodes.read_text().splitlines()[0])
    edit_info(tmp_path, lambda info: info.update(total_episodes=1, total_frames=5))
    hub.push("someone/robot", tmp_path)
    before = fl.source(LeRobot(f"{url}@main"))
    state = without_notes(before.init())
    with pytest.raises(fl.StateMismatch, match=r"tag v2\.1.*write @main"):
        fl.source(LeRobot(url)).step(state)
    before.step(state)
