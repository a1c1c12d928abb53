"""Generates the files of the workloads of video, robots and speech."""

import json
import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from bench.data import photograph

CAMERAS = ["observation.images.top", "observation.images.wrist"]


def footage(frames: int, width: int, height: int, seed: int) -> Iterator[np.ndarray]:
    """A pan over one photograph, while a second moves across it."""
    rng = np.random.default_rng(seed)
    scene = photograph((width + frames, height + frames // 2), rng)
    thing = photograph((width // 3, height // 2), rng)
    for number in range(frames):
        frame = scene[number // 2 :, number:][:height, :width].copy()
        left, top = 3 * number % (width // 2), int(height / 4 * (1 + np.sin(number / 20)))
        frame[top : top + height // 2, left : left + width // 3] = thing
        yield frame


def clips(folder: Path, count: int = 2048) -> Path:
    """10 s of 640 × 360 H.264, with x264's defaults and a key frame every 60."""
    import av

    folder.mkdir()
    with av.open(folder / "0.mp4", "w") as container:
        stream = container.add_stream("libx264", 30, {"g": "60"}, width=640, height=360)
        for frame in footage(300, 640, 360, seed=0):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame)))
        container.mux(stream.encode())
    for number in range(1, count):
        os.link(folder / "0.mp4", folder / f"{number}.mp4")
    return folder


def robots(folder: Path, episodes: int = 3, frames: int = 40) -> Path:
    """Written by LeRobot with its defaults: AV1 with a key frame every 2, in shared files."""
    from lerobot.datasets.lerobot_dataset import LeRobotDataset

    joints = {"dtype": "float32", "shape": (14,), "names": None}
    camera = {"dtype": "video", "shape": (480, 640, 3), "names": ["height", "width", "channels"]}
    features = {"observation.state": joints, "action": joints} | dict.fromkeys(CAMERAS, camera)
    dataset = LeRobotDataset.create("bench/robots", 30, features, folder)
    rng = np.random.default_rng(0)
    for episode in range(episodes):
        views = [
            map(_webcam, footage(frames, 320, 240, 2 * episode + n)) for n in range(len(CAMERAS))
        ]
        for pictures in zip(*views, strict=True):
            state, action = rng.normal(size=(2, 14)).astype(np.float32)
            frame = {"observation.state": state, "action": action, "task": f"task {episode}"}
            dataset.add_frame(frame | dict(zip(CAMERAS, pictures, strict=True)))
        dataset.save_episode(parallel_encoding=False)
    dataset.finalize()
    return folder


def _webcam(frame: np.ndarray) -> np.ndarray:
    """Enlarged, because a robot's cameras are much softer than a photograph."""
    from PIL import Image

    return np.asarray(Image.fromarray(frame).resize((640, 480), Image.Resampling.BICUBIC))


def speech(folder: Path, count: int = 256, rate: int = 24_000) -> Path:
    """Utterances of 1 to 16 s in FLAC, as LibriTTS has them, and a manifest in JSON Lines."""
    import soundfile

    folder.mkdir()
    rng, lines = np.random.default_rng(0), []
    for number in range(count):
        time = np.arange(int(rng.uniform(1, 16) * rate)) / rate
        voice = np.sin(2 * np.pi * rng.uniform(90, 250) * time) ** 5 * np.sin(9 * time) ** 2
        path = folder / f"{number}.flac"
        soundfile.write(path, 0.3 * voice + rng.normal(0, 0.003, len(time)), rate)
        lines.append(json.dumps({"audio": str(path), "duration": len(time) / rate}))
    (folder / "manifest.jsonl").write_text("\n".join(lines))
    return folder
