"""Writes the toy files that a page of the guide reads into the working folder.

    python sample_data.py images

Each function imports what it needs, so a page needs only its own libraries.
"""

import argparse
import gzip
import io
import json
import runpy
import tarfile
from pathlib import Path

import numpy as np

rng = np.random.default_rng(0)


def new_file(name):
    path = Path(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def json_lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


def jpeg(height, width):
    from PIL import Image

    file = io.BytesIO()
    Image.fromarray(rng.integers(0, 256, (height, width, 3), np.uint8)).save(file, "jpeg")
    return file.getvalue()


def photos():
    for split, count in {"train": 24, "val": 5}.items():
        for label in ("cat", "dog"):
            for number in range(count):
                new_file(f"photos/{split}/{label}/{number}.jpg").write_bytes(jpeg(120, 160))


def shards():
    with tarfile.open(new_file("shards/000.tar"), "w") as archive:
        for key, (height, width) in enumerate(rng.integers(40, 160, (100, 2)).tolist()):
            size = json.dumps({"height": height, "width": width}).encode()
            members = {"jpg": jpeg(height, width), "json": size, "txt": b"some noise"}
            for extension, data in members.items():
                member = tarfile.TarInfo(f"{key}.{extension}")
                member.size = len(data)
                archive.addfile(member, io.BytesIO(data))


def corpus():
    names = [f"corpus/{part}/2031-01-{n:02}" for part in ("web", "code") for n in range(4)]
    for name in [*names, "corpus/held-out/0", "incoming/2031-02-00"]:
        pages = [{"text": f"Page {n} of {name}. " * (1 + n % 9)} for n in range(200)]
        new_file(f"{name}.jsonl.gz").write_bytes(gzip.compress(json_lines(pages)))


def conversations():
    chats, pairs, questions = [], [], []
    for n in range(40):
        question = {"role": "user", "content": f"What follows {n}?"}
        chats.append({"messages": [question, {"role": "assistant", "content": str(n + 1)}]})
    for n in range(8):
        pairs.append({"prompt": f"{n} + 1 =", "chosen": f" {n + 1}", "rejected": f" {n}"})
        new_file(f"pictures/{n}.jpg").write_bytes(jpeg(40, 60))
        questions.append({"image": f"pictures/{n}.jpg", "question": "What?", "answer": "Noise."})
    for name, rows in {"chats": chats, "pairs": pairs, "questions": questions}.items():
        new_file(f"{name}.jsonl").write_bytes(json_lines(rows))


def models():
    """Tiny random models, with the real tokenizer and processor of two small ones."""
    import transformers

    tiny = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    tiny |= {"num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 8}

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    config = transformers.AutoConfig.from_pretrained(name, **tiny)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype="float32")
    model.save_pretrained("language-model")
    transformers.AutoTokenizer.from_pretrained(name).save_pretrained("language-model")

    name = "HuggingFaceTB/SmolVLM-256M-Instruct"
    config = transformers.AutoConfig.from_pretrained(name)
    config.text_config.update(tiny)
    config.vision_config.update(tiny)
    model = transformers.AutoModelForImageTextToText.from_config(config, dtype="float32")
    model.save_pretrained("vision-language-model")
    processor = transformers.AutoProcessor.from_pretrained(name, do_image_splitting=False)
    processor.save_pretrained("vision-language-model")


def videos():
    import av

    for label in ("diving", "juggling"):
        with av.open(new_file(f"videos/{label}/0.mp4"), "w") as container:
            stream = container.add_stream("libx264", 30, width=160, height=90)
            for shade in range(100):
                frame = av.VideoFrame.from_ndarray(np.full((90, 160, 3), shade, np.uint8))
                container.mux(stream.encode(frame))
            container.mux(stream.encode())


def speech():
    import soundfile

    rate, manifest = 8000, []
    for number, seconds in enumerate([1, 2, 3, 4, 5, 7, 12] * 2):
        path = new_file(f"speech/{number}.flac")
        soundfile.write(path, np.sin(np.arange(seconds * rate) / 9) / 2, rate)
        manifest.append({"audio": str(path), "duration": seconds, "text": "la"})
    new_file("speech.jsonl").write_bytes(json_lines(manifest))
    for number in range(2):
        soundfile.write(new_file(f"noise/{number}.flac"), rng.uniform(-0.5, 0.5, 20 * rate), rate)


def robot():
    runpy.run_path(str(Path(__file__).with_name("train_policy.py")))["write_dots"]("dots")


def clicks():
    import pyarrow as pa
    import pyarrow.parquet as pq

    columns = {"day": [0, 1, 1], "site": ["a", None, "b"], "seen": [[7], None, [8, 9]]}
    table = pa.table(columns | {"hit": [1, 0, 1]})
    pq.write_table(pa.concat_tables(500 * [table]), new_file("clicks/0.parquet"))


def weather():
    import xarray as xr

    temperature = ("time", "lat", "lon"), rng.normal(280, 5, (40, 32, 48)).astype(np.float32)
    height = ("lat", "lon"), rng.random((32, 48), np.float32)
    times = np.datetime64("2031-01-01", "ns") + np.arange(40) * np.timedelta64(6, "h")
    data = xr.Dataset({"temperature": temperature, "height": height}, {"time": times})
    chunks = {"temperature": {"chunks": (8, 16, 16)}}
    data.to_zarr("weather.zarr", mode="w", zarr_format=2, encoding=chunks)


WRITERS = {
    "torch": [photos],
    "images": [photos, shards],
    "pretraining": [corpus],
    "fine-tuning": [conversations, models],
    "media": [videos, speech, robot],
    "tables": [clicks, weather],
    "troubleshooting": [photos],
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Writes the toy files for a page of the guide.")
    parser.add_argument("page", choices=WRITERS)
    for write in WRITERS[parser.parse_args().page]:
        write()
