"""The workloads of `defaults`. Each is a function, called with no argument and with tuned ones."""

from functools import partial
from pathlib import Path

import numpy as np

from bench import data
from bench.contenders import Contender, ours, touch
from bench.workloads import table, text

UNTUNED = "untuned"
FILES = ["text", "small_table", "large_table", "zarr"]


def write(folder: Path, prose: Path | None) -> dict[str, str]:
    folder.mkdir()
    files = {
        "text": text.write(folder / "text", prose, documents=500),
        "small_table": data.table(folder / "small.parquet", groups=100, rows=5_000),
        "large_table": data.table(folder / "large.parquet", groups=200, rows=10_000),
        "zarr": data.zarr(folder / "rows.zarr"),
    }
    return {name: str(path.resolve()) for name, path in files.items()}


def consume(batch):
    if not isinstance(batch, dict):
        return touch(batch)
    if "segment_ids" in batch:
        return int(np.count_nonzero(batch["segment_ids"])), batch["segment_ids"].size
    return table.consume(batch)


def raw_text(files, window=None, stream=False, interleave=None):
    import functional_loader as fl
    from functional_loader.sources import JsonLines, read_json_lines

    paths = text.paths(files)
    pages = fl.stream(paths, read_json_lines, interleave) if stream else fl.source(JsonLines(paths))
    tokenize = fl.tokenize(text.load("tokenizers", files["text"]), end=text.END)
    return pages.shuffle().map(tokenize).pack(2048, split=True, window=window).batch(32, "wrap")


def book(number):
    return np.arange(number, number + 20_000)


def books(files, window=None):
    import functional_loader as fl

    documents = fl.source(range(10**6)).shuffle().map(book)
    return documents.pack(2048, split=True, window=window).batch(32, "wrap")


def frame(number):
    return np.full((720, 1280, 3), number % 251, np.uint8)


def is_bright(pixels):
    return pixels[0, 0, 0] > 25


def frames(files, window=None):
    import functional_loader as fl

    return fl.source(range(10**6)).shuffle().map(frame).filter(is_bright, window=window).batch(4)


def parquet(files, key, blocks=None, split=False):
    import functional_loader as fl
    from functional_loader.sources import Parquet

    rows = fl.source(Parquet(files[key]))
    if split:
        rows, _ = rows.split([0.9, 0.1])
    return (rows if split and not blocks else rows.shuffle(blocks)).batch(1024)


def zarr(files, blocks=None):
    import functional_loader as fl
    from functional_loader.sources import TensorStore

    return fl.source(TensorStore(files["zarr"])).shuffle(blocks).batch(64)


WORKLOADS = {
    "raw text": (raw_text, [{"window": 1024}]),
    "a stream of text": (partial(raw_text, stream=True), [{"window": 1024, "interleave": 8}]),
    "books": (books, [{"window": 16}, {"window": 128}]),
    "720p frames": (frames, [{"window": 8}]),
    "small Parquet": (partial(parquet, key="small_table"), [{"blocks": 32}]),
    "large Parquet": (partial(parquet, key="large_table"), [{"blocks": 32}]),
    "a split of it": (partial(parquet, key="large_table", split=True), [{"blocks": 32}]),
    "zarr": (zarr, [{"blocks": 32}]),
}
"""By name: what makes the pipeline, and the arguments of its hand-tuned forms."""


def batches(make, arguments, files):
    return ours(make(files, **arguments))


def label(arguments):
    return " ".join(f"{name}={value}" for name, value in arguments.items()) or UNTUNED


CONTENDERS = [
    Contender(f"{name}: {label(arguments)}", "ours", partial(batches, make, arguments))
    for name, (make, tuned) in WORKLOADS.items()
    for arguments in [{}, *tuned]
]
