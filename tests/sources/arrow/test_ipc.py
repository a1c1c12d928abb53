import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from functional_loader.errors import SourceError
from functional_loader.sources import Arrow
from tests.sources import checks
from tests.sources.arrow.test_rows import TABLE


def write(path, batches, new=pa.ipc.new_stream, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    with new(path, batches[0].schema, options=pa.ipc.IpcWriteOptions(**options)) as writer:
        for batch in batches:
            writer.write(batch)
    return path


@pytest.mark.parametrize("new", [pa.ipc.new_file, pa.ipc.new_stream])
@pytest.mark.parametrize("options", [{}, {"compression": "zstd"}, {"use_legacy_format": True}])
def test_values_are_those_that_pyarrow_reads(tmp_path, new, options):
    path = write(tmp_path / "a", TABLE.to_batches(), new, **options)
    checks.assert_every_way_reads(Arrow(path), TABLE.to_pylist())
    some = ["tokens", "category"]
    checks.assert_every_way_reads(Arrow(path, some), TABLE.select(some).to_pylist())


def categories(**columns):
    def last_of(words):
        return pa.DictionaryArray.from_arrays([len(words) - 1, 0], list(words))

    return pa.record_batch({name: last_of(words) for name, words in columns.items()})


def test_each_batch_of_a_stream_gets_the_dictionaries_of_its_time(tmp_path):
    words = [("a", "x"), ("ab", "x"), ("abc", "y"), ("d", "yz"), ("de", "yz"), ("de", "w")]
    batches = [categories(left=left, right=right) for left, right in words]
    path = write(tmp_path / "a", batches, emit_dictionary_deltas=True)
    checks.assert_every_way_reads(Arrow(path), pa.Table.from_batches(batches).to_pylist())


def test_a_file_may_add_to_its_dictionary(tmp_path):
    batches = [categories(word=words) for words in ("a", "ab", "abc")]
    path = write(tmp_path / "a", batches, pa.ipc.new_file, emit_dictionary_deltas=True)
    assert "".join(record["word"] for record in Arrow(path)) == "aabaca"


def test_uncompressed_batches_are_read_in_place(tmp_path):
    path = write(tmp_path / "a", [pa.record_batch({"x": [bytes(10**5)] * 100})])
    code = """
import tracemalloc, pyarrow
tracemalloc.start()
assert value[50] == {"x": bytes(10**5)}
print(tracemalloc.get_traced_memory()[1] + pyarrow.default_memory_pool().max_memory())
"""
    assert int(checks.in_fresh_process(code, Arrow(path))) < 10**6


def test_a_bad_offset_is_not_followed(tmp_path):
    path = write(tmp_path / "a", [pa.record_batch({"x": ["a" * 17, "b", "c", "d"]})])
    path.write_bytes(path.read_bytes().replace(b"\x11\0\0\0\x12", b"\x11\0\0\x70\x12"))
    assert Arrow(path)[2] == {"x": "c"}
    with pytest.raises(SourceError, match="row 0"):
        Arrow(path)[0]


def test_other_contents_are_explained(tmp_path):
    path = write(tmp_path / "a", TABLE.to_batches())
    path.write_bytes(path.read_bytes() * 2)
    with pytest.raises(SourceError, match="bytes follow the end of its stream"):
        Arrow(path)
    pq.write_table(TABLE.select(["int"]), path)
    with pytest.raises(SourceError, match=r"use sources\.Parquet"):
        Arrow(path)


def save_to_disk(folder, **shards):
    """A folder laid out as Hugging Face's `Dataset.save_to_disk` does."""
    for name, values in shards.items():
        write(folder / f"{name}.arrow", [pa.record_batch({"x": values})])
    state = {"_data_files": [{"filename": f"{name}.arrow"} for name in shards], "_split": None}
    (folder / "state.json").write_text(json.dumps(state))
    (folder / "dataset_info.json").write_text("{}")


def test_a_saved_data_set_is_the_files_in_its_manifest(tmp_path):
    save_to_disk(tmp_path, first=[0, 1], after=[2])
    identity = Arrow(tmp_path).identity
    write(tmp_path / "cache-1f2e.arrow", [pa.record_batch({"x": [9]})])
    for paths in (tmp_path, tmp_path / "*"):
        assert [record["x"] for record in Arrow(paths)] == [0, 1, 2]
        assert Arrow(paths).identity == identity
    (tmp_path / "after.arrow").unlink()
    with pytest.raises(SourceError, match=r"after\.arrow is missing"):
        Arrow(tmp_path)
    (tmp_path / "state.json").write_text('{"_data_files": [')
    with pytest.raises(SourceError, match=r"state\.json is truncated"):
        Arrow(tmp_path)


def test_saved_splits_are_joined_only_when_named(tmp_path):
    save_to_disk(tmp_path / "train", data=[0, 1])
    save_to_disk(tmp_path / "test", data=[2])
    (tmp_path / "dataset_dict.json").write_text('{"splits": ["train", "test"]}')
    with pytest.raises(SourceError, match=r"splits.*/test'.*/train'"):
        Arrow(tmp_path)
    assert [record["x"] for record in Arrow([tmp_path / "train", tmp_path / "test"])] == [0, 1, 2]
