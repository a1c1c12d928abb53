"""What earlier releases really wrote still opens: states, indexes, ranges, manifests, caches."""

import json
import shutil
from pathlib import Path

import pytest

from tests.released.release import python
from tests.sources.http_server import serve
from tests.sources.writers import tar_bytes, tfrecord_bytes, write

SCRIPT = Path(__file__).with_name("read_and_save.py")


def written(*folders):
    """Each file's inode, which changes if it is stored again.

    A cached range goes by its name alone, since it is moved into its data set's folder.
    """
    paths = [path for folder in folders for path in folder.rglob("*") if path.is_file()]
    return {Path(p.name) if "ranges-v1" in p.parts else p: p.stat().st_ino for p in paths}


@pytest.fixture(autouse=True)
def _data(tmp_path, monkeypatch):
    monkeypatch.setenv("FUNCTIONAL_LOADER_CACHE", str(tmp_path / "home"))
    for n in range(2):
        texts = [b'"file %d, record %d"' % (n, k) for k in range(9)]
        write(tmp_path / f"data/{n}.jsonl", b"\n".join(texts))
        write(tmp_path / f"data/{n}.tar", tar_bytes([(f"{k}.txt", texts[k]) for k in range(9)]))
        write(tmp_path / f"data/{n}.tfrecord", tfrecord_bytes(texts))


@pytest.mark.parametrize("remote", [False, True])
@pytest.mark.parametrize("which", ["release", "second_release"])
def test_a_run_goes_on_with_no_scan_and_no_download(which, remote, request, tmp_path):
    release = request.getfixturevalue(which)
    with serve(tmp_path / "data") as server:
        root = server.url if remote else tmp_path / "data"
        then = json.loads(python(SCRIPT, root, folder=tmp_path, package=release))
        stored = written(tmp_path / "home/indexes", tmp_path / "ranges")
        server.requests.clear()
        now = json.loads(python(SCRIPT, root, json.dumps(then["state"]), folder=tmp_path))

    assert Path(then["package"]).parent == release != Path(now["package"]).parent
    assert now["batches"] == then["batches"]
    assert len(stored) > (54 if remote else 8)
    assert written(tmp_path / "home/indexes", tmp_path / "ranges") == stored
    assert {wanted for _, _, wanted in server.requests} <= {None, "bytes=0-0"}  # Sizes alone.


def test_a_manifest_and_caches_open_with_nothing_built_again(second_release, tmp_path):
    """The first release had neither."""
    script = SCRIPT.with_name("manifest_and_caches.py")
    with serve(tmp_path / "data") as server:
        then = json.loads(python(script, server.url, folder=tmp_path, package=second_release))
        shutil.rmtree(tmp_path / "home")
        stored = written(tmp_path / "stored")
        now = json.loads(python(script, server.url, json.dumps(then["states"]), folder=tmp_path))

    assert Path(then["package"]).parent == second_release != Path(now["package"]).parent
    assert now["batches"] == then["batches"]
    assert len(stored) > 10 and written(tmp_path / "stored") == stored
    assert not list(tmp_path.glob("home/indexes/tar-*"))  # The manifest has that index.
