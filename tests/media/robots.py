"""Writes data sets in LeRobot's layouts, and says what their records are."""

import functools
import io
import itertools
import json

import numpy as np
import pandas as pd
from PIL import Image

from tests.media.films import encode, from_the_start, scenes

LENGTHS, TASKS, FPS = [5, 9, 4], ["lift the cube", "öffne die Tür"], 25
STARTS = np.cumsum([0, *LENGTHS])
EPISODE = np.repeat(range(3), LENGTHS)
ACTIONS = np.random.default_rng(0).normal(size=(18, 2)).astype(np.float32)
FRAMES = scenes(18)
_V2 = {
    "data_path": "data/chunk-{episode_chunk:03d}/episode_{episode_index:06d}.parquet",
    "video_path": "videos/chunk-{episode_chunk:03d}/{video_key}/episode_{episode_index:06d}.mp4",
}
_V3 = {
    "data_path": "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet",
    "video_path": "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4",
}


@functools.cache
def _video(start, stop):
    return encode(FRAMES[start:stop], "av1.mp4", options={"g": "2", "preset": "12"})


def _png(pixels):
    Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
    return {"bytes": file.getvalue(), "path": "frame.png"}


def _put(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, pd.DataFrame):
        content.to_parquet(path, row_group_size=4)
    elif isinstance(content, bytes):
        path.write_bytes(content)
    else:
        path.write_text("\n".join(map(json.dumps, content if type(content) is list else [content])))


def _stats(values):
    kinds = {kind: getattr(values, kind)(axis=0).tolist() for kind in ("min", "max", "mean", "std")}
    return {"action": kinds | {"count": [len(values)]}}


def write(root, version, camera="video"):
    """Returns the camera's frames. In v3 the first two episodes share their files."""
    table = pd.DataFrame({"action": list(ACTIONS), "episode_index": EPISODE})
    table["task_index"] = EPISODE % 2
    if camera == "image":
        table["cam"] = list(map(_png, FRAMES))
    features = {name: {"dtype": "int64", "shape": [1]} for name in ("episode_index", "task_index")}
    features |= {"action": {"dtype": "float32", "shape": [2]}, "cam": {"dtype": camera}}
    paths = _V3 if version == "v3.0" else _V2
    info = {"codebase_version": version, "fps": FPS, "chunks_size": 2, "total_frames": 99}
    _put(root / "meta/info.json", info | paths | {"features": features})

    episodes = [{"episode_index": n, "length": length} for n, length in enumerate(LENGTHS)]
    if version == "v3.0":
        spans = [(0, 14), (14, 18)]
        places = [{"chunk_index": 0, "file_index": n} for n in range(2)]
        for episode, file, start in zip(episodes, [0, 0, 1], [0, 5 / FPS - 0.01, 0], strict=True):
            for prefix in "data", "videos/cam":
                episode |= {f"{prefix}/{key}": value for key, value in places[file].items()}
            episode["videos/cam/from_timestamp"] = start
        _put(root / "meta/episodes/chunk-000/file-000.parquet", pd.DataFrame(episodes[:1]))
        _put(root / "meta/episodes/chunk-000/file-001.parquet", pd.DataFrame(episodes[1:]))
        _put(root / "meta/tasks.parquet", pd.DataFrame({"task_index": [0, 1]}, index=TASKS))
    else:
        spans = list(itertools.pairwise(STARTS))
        places = [{"episode_chunk": n // 2, "episode_index": n} for n in range(3)]
        _put(root / "meta/episodes.jsonl", episodes)
        _put(root / "meta/tasks.jsonl", [{"task_index": n, "task": t} for n, t in enumerate(TASKS)])
    if version == "v2.1":
        _put(
            root / "meta/episodes_stats.jsonl", [{"stats": _stats(ACTIONS[a:b])} for a, b in spans]
        )
    else:
        _put(root / "meta/stats.json", _stats(ACTIONS))

    for (start, stop), place in zip(spans, places, strict=True):
        _put(root / paths["data_path"].format(**place), table[start:stop])
        if camera == "video":
            _put(root / paths["video_path"].format(**place, video_key="cam"), _video(start, stop))
    if camera == "image":
        return FRAMES
    return np.concatenate([from_the_start(_video(*span)) for span in spans])


def records(frames, windows, episodes=range(3)):
    columns = {
        "episode_index": EPISODE,
        "task_index": EPISODE % 2,
        "action": ACTIONS,
        "cam": frames,
    }
    for episode in episodes:
        for row in range(first := STARTS[episode], stop := STARTS[episode + 1]):
            record = {name: column[row] for name, column in columns.items()}
            for name, offsets in windows.items():
                record[name] = columns[name][[min(max(row + n, first), stop - 1) for n in offsets]]
                record[f"{name}_is_pad"] = [not first <= row + n < stop for n in offsets]
            yield record | {"task": TASKS[episode % 2]}
