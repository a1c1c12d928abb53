"""Users' indexes and cached ranges must be found, and their states must fit their files.

If one of these fails, mend the code. Each stored file here says something that the data does not,
so that its use shows.
"""

import hashlib
import json
import struct
import zipfile
import zlib

import pytest

import functional_loader as fl
from functional_loader import sources

for needed in "pyarrow", "urllib3":
    pytest.importorskip(needed, reason="The `tests` session has it; the `numpy` one has no extras.")


def sha(text):
    return hashlib.sha256(text.encode())


def test_an_index_of_version_1_is_used(tmp_path, monkeypatch):
    monkeypatch.setenv("FUNCTIONAL_LOADER_CACHE", str(tmp_path))
    (path := tmp_path / "a.jsonl").write_text("1\n23\n")
    found = path.stat()
    stamp = sha(json.dumps([[5, f"{found.st_mtime_ns}:{found.st_ctime_ns}"]])).digest()
    second_line_alone = struct.pack("<9q", 1, 1, 3, 0, 1, 0, 2, 5, 2)
    (tmp_path / "indexes").mkdir()
    (tmp_path / f"indexes/jsonl-{sha(json.dumps([str(path)])).hexdigest()[:40]}.v1").write_bytes(
        b"FLINDEX\0"
        + struct.pack("<II", 1, zlib.crc32(second_line_alone))
        + stamp
        + second_line_alone
    )
    assert list(sources.JsonLines(path)) == [23]


def test_a_cached_range_of_version_1_is_used(tmp_path):
    from tests.sources.http_server import serve, tag

    (path := tmp_path / "a").write_bytes(b"data")
    with serve(tmp_path) as server:
        version = "tag " + tag(path).strip('"')
        name = sha(repr((f"{server.url}/a", 4, version, 0, 4))).hexdigest()[:40]
        (entry := tmp_path / "cache/ranges-v1" / name[:2] / name).parent.mkdir(parents=True)
        entry.write_bytes(struct.pack("<I", zlib.crc32(b"kept")) + b"kept")
        assert sources.Files(f"{server.url}/a", cache=tmp_path / "cache")[0]["data"] == b"kept"


def test_a_cached_range_in_its_data_sets_folder_is_used(tmp_path):
    from tests.sources.http_server import serve, tag

    (path := tmp_path / "a").write_bytes(b"data")
    with serve(tmp_path) as server:
        version = "tag " + tag(path).strip('"')
        name = sha(repr((f"{server.url}/a", 4, version, 0, 4))).hexdigest()[:40]
        folder = tmp_path / "cache/ranges-v1" / sha(f"{server.url}/").hexdigest()[:16] / name[:2]
        folder.mkdir(parents=True)
        (folder / name).write_bytes(struct.pack("<I", zlib.crc32(b"kept")) + b"kept")
        assert sources.Files(f"{server.url}/a", cache=tmp_path / "cache")[0]["data"] == b"kept"


def csv(folder):
    for name, rows in {"a.csv": "0\n1\n2", "b.csv": "3", "c.csv": "4\n5"}.items():
        (folder / name).write_text(f"n\n{rows}\n")
    return fl.source(sources.Csv(folder)).map(lambda row: row["n"])


def archive(folder):
    with zipfile.ZipFile(folder / "a.zip", "w") as file:
        for n in (3, 5, 0, 4, 1, 2):
            file.writestr(f"{n % 2}/{n}.jpg", bytes([n]))
    return folder / "a.zip"


def members(folder):
    return fl.source(sources.Zip(archive(folder))).map(lambda file: file["data"][0])


def zipped_images(folder):
    return fl.source(sources.ImageFolder(archive(folder))).map(lambda file: file["image"][0])


@pytest.mark.parametrize(
    ("records", "fingerprint", "order"),
    [
        (csv, 3144693952090126, [3, 4, 5, 2, 1, 0]),
        (members, 1737927271199849, [1, 2, 0, 5, 3, 4]),
        (zipped_images, 1737927271199849, [1, 2, 0, 5, 3, 4]),
    ],
)
def test_a_reader_keeps_its_fingerprint_and_its_order(records, fingerprint, order, tmp_path):
    pipeline = records(tmp_path).shuffle(blocks=2).batch(6)
    batch, state = pipeline.step(pipeline.init(seed=7))
    assert (state.fingerprint, batch.tolist()) == (fingerprint, order)
