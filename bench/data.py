"""Generates the workloads' files."""

import io
import tarfile
from pathlib import Path

import numpy as np


def photograph(size: tuple[int, int], rng: np.random.Generator) -> np.ndarray:
    """Pixels with the spectrum of a photograph. `size` is the width and the height."""
    from PIL import Image

    pixels = np.full((size[1], size[0], 3), 128.0)
    for scale, strength in (64, 40), (16, 22), (4, 12), (1, 7):
        shape = size[1] // scale + 1, size[0] // scale + 1
        noise = rng.normal(0, 1, (*shape, 1)) + rng.normal(0, 0.4, (*shape, 3))
        coarse = Image.fromarray(np.clip(128 + strength * noise, 0, 255).astype(np.uint8))
        pixels += np.asarray(coarse.resize(size, Image.Resampling.BICUBIC)) - 128.0
    return np.clip(pixels, 0, 255).astype(np.uint8)


def photos(folder: Path, count: int = 320) -> Path:
    """JPEGs with the size, spectrum and bytes per pixel of photographs."""
    from PIL import Image

    rng = np.random.default_rng(0)
    for number in range(count):
        size = [(500, 375), (375, 500), (500, 333)][number % 3]
        path = folder / f"class{number % 10}" / f"{number}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(photograph(size, rng)).save(path, quality=95)
    return folder


def mosaics(images: Path, folder: Path, count: int = 32) -> Path:
    """Photos of 3,000 × 2,250, each made of 6 × 6 of the images, so that they are as detailed."""
    from PIL import Image

    rng = np.random.default_rng(0)
    paths = image_paths(images)[:400]
    tiles = [Image.open(path).convert("RGB").resize((500, 375)) for path in paths]
    (folder / "class").mkdir(parents=True)
    for number in range(count):
        mosaic = Image.new("RGB", (3000, 2250))
        for place, tile in enumerate(rng.integers(len(tiles), size=36)):
            mosaic.paste(tiles[tile], (place % 6 * 500, place // 6 * 375))
        mosaic.save(folder / "class" / f"{number}.jpg", quality=85)
    return folder


def image_paths(folder: str) -> list[str]:
    paths = Path(folder).glob("*/**/*")
    return sorted(str(path) for path in paths if path.suffix.lower() in (".jpg", ".jpeg"))


def archives(images: str, folder: Path, count: int = 8) -> Path:
    """Every image in each archive, so that a batch's records are seldom neighbours."""
    folder.mkdir()
    paths = image_paths(images)[:2000]
    for number in range(count):
        with tarfile.open(folder / f"{number}.tar", "w") as archive:
            for key, path in enumerate(paths):
                add(archive, f"{key}.jpg", Path(path).read_bytes())
                add(archive, f"{key}.cls", b"%d" % key)
    return folder


def add(archive: tarfile.TarFile, name: str, content: bytes) -> None:
    member = tarfile.TarInfo(name)
    member.size = len(content)
    archive.addfile(member, io.BytesIO(content))


def tokens(count: int) -> np.ndarray:
    """Skewed as a vocabulary is, so that they compress as text does."""
    ranks = np.exp(np.random.default_rng(0).random(min(count, 2**24), np.float32) * np.log(50_000))
    return np.resize(ranks.astype(np.uint16), count)


def token_file(path: Path) -> Path:
    tokens(200_000_000).tofile(path)
    return path


def zarr(path: Path, rows: int = 2**17) -> Path:
    import tensorstore as ts

    codecs = [{"name": "bytes"}, {"name": "zstd"}]
    spec = {"driver": "zarr3", "kvstore": f"file://{path}", "metadata": {"codecs": codecs}}
    layout = ts.ChunkLayout(chunk_shape=[256, 1024])
    store = ts.open(spec, create=True, dtype="uint16", shape=[rows, 1024], chunk_layout=layout)
    store.result()[...] = tokens(rows * 1024).reshape(rows, 1024)
    return path


def table(path: Path, lists: bool = False, groups: int = 20, rows: int = 50_000) -> Path:
    """Like a click log: measurements, and ids from vocabularies of up to a million."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    rng, count = np.random.default_rng(0), groups * rows
    columns = {f"dense{n}": rng.random(count, np.float32) for n in range(14)}
    columns |= {f"id{n}": rng.integers(10 ** (1 + n % 6), size=count) for n in range(26)}
    if lists:
        offsets = np.append(0, rng.integers(1, 41, count).cumsum())
        columns["history"] = pa.ListArray.from_arrays(offsets, tokens(offsets[-1]).astype(np.int32))
    pq.write_table(pa.table(columns), path, row_group_size=rows)
    return path


def documents(path: Path, text: Path | None) -> Path:
    """A text's paragraphs as byte tokens or, without one, documents with lengths like speeches."""
    if text:
        found = [part for part in text.read_bytes().replace(b"\r", b"").split(b"\n\n") if part]
        flat, lengths = np.frombuffer(b"".join(found), np.uint8), np.array([*map(len, found)])
    else:
        lengths = np.random.default_rng(0).lognormal(4.5, 1.0, 7000).astype(int) + 1
        flat = tokens(lengths.sum())
    np.savez(path, tokens=flat.astype(np.int32), lengths=lengths)
    return path
