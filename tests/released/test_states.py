"""The states that earlier releases saved go on with the same records, whatever they read."""

import json
import zipfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tensorstore as ts
from array_record.python.array_record_module import ArrayRecordWriter

from tests.media.films import film
from tests.released.release import COMMITS, ROOT, git, python
from tests.released.test_stored_files import written
from tests.sources.writers import write, write_megatron

CATALOGUE = "tests/stored/states.json"
SCRIPT = Path(__file__).with_name("every_reader.py")
FIRST = "ArrayRecord Arrow Documents Files ImageFolder Parquet TensorStore TimeWindows Tokens"
SECOND = f"{FIRST} Clips Csv Zip"


@pytest.mark.parametrize("version", COMMITS)
def test_the_catalogue_still_has_every_state_that_a_release_stored_in_it(version):
    """`tests/stored` resumes each entry, so an edit of one could hide a break."""
    then = json.loads(git("show", f"{COMMITS[version]}:{CATALOGUE}"))
    now = json.loads((ROOT / CATALOGUE).read_text())
    assert len(then) > 20
    assert {name: now.get(name) for name in then} == then


def write_files(folder, n):
    ids = list(range(10 * n, 10 * n + 9 + n))
    table = pa.table({"id": ids, "text": [f"row {k}" for k in ids]})
    write(folder / f"{n}.bin", np.array(ids * 3, "<u2").tobytes())
    write_megatron(folder / f"megatron/{n}", [[[k] * (1 + k % 3)] for k in ids])
    write(folder / f"{n}.csv", ("id,text\n" + "".join(f"{k},row {k}\n" for k in ids)).encode())
    write(folder / f"{n}.mp4", film(count=8 + n))
    pq.write_table(table, folder / f"{n}.parquet", row_group_size=4)
    with pa.ipc.new_file(folder / f"{n}.arrow", table.schema) as arrow:
        arrow.write_table(table, max_chunksize=4)
    records = ArrayRecordWriter(str(folder / f"{n}.array_record"), "group_size:4")
    with zipfile.ZipFile(folder / f"{n}.zip", "w") as archive:
        for k in ids:
            records.write(b"%d" % k)
            archive.writestr(f"{k}.txt", str(k))
            write(folder / f"images/{k % 3}/{k}.jpg", b"%d" % k)
    records.close()


@pytest.mark.parametrize(
    ("which", "readers"), [("release", FIRST), ("second_release", SECOND)], ids=COMMITS
)
def test_a_run_over_each_reader_goes_on_with_no_scan(
    which, readers, request, tmp_path, monkeypatch
):
    monkeypatch.setenv("FUNCTIONAL_LOADER_CACHE", str(tmp_path / "home"))
    release = request.getfixturevalue(which)
    for n in range(2):
        write_files(tmp_path / "more", n)
    spec = {"driver": "zarr", "kvstore": f"file://{tmp_path}/more/array.zarr"}
    chunks = ts.ChunkLayout(chunk_shape=[4, 2])
    array = ts.open(spec, create=True, dtype="float32", shape=[22, 2], chunk_layout=chunks).result()
    array[...] = np.arange(44, dtype="float32").reshape(22, 2)

    then = json.loads(python(SCRIPT, readers, folder=tmp_path, package=release))
    stored = written(tmp_path / "home")
    now = json.loads(python(SCRIPT, readers, json.dumps(then["states"]), folder=tmp_path))

    assert Path(then["package"]).parent == release != Path(now["package"]).parent
    assert now["batches"] == then["batches"]
    # An earlier index of a zip archive lacks the Unicode names, so its directory is read again.
    kept = written(tmp_path / "home").items()
    assert {path: inode for path, inode in kept if "zip-unicode" not in path.name} == stored
