"""A resume refuses rewritten files, and accepts a copy of the same ones."""

import shutil
import zipfile

import numpy as np
import pytest
import tensorstore as ts

import functional_loader as fl
from functional_loader import sources
from functional_loader.storage import checksums
from functional_loader.storage.listing import list_files
from tests.sources.block_formats import EVERY_FORMAT
from tests.sources.http_server import serve
from tests.sources.writers import write


def saved(pipeline):
    return fl.State.from_dict(pipeline.step(pipeline.init(3))[1].to_dict())


def lines(path, numbers):
    return write(path, b"".join(b'{"n": %d}\n' % n for n in numbers))


def indexed(path):
    return fl.source(sources.JsonLines(path)).shuffle()


KINDS = {
    "indexed": indexed,
    "stream": lambda path: fl.stream(path, sources.read_json_lines),
    "list": lambda path: fl.stream([path], sources.read_json_lines),
    "files": lambda path: fl.source(sources.Files(path)).repeat_each(2),
    "tokens": lambda path: fl.source(sources.Tokens(path, 2, "u1")),
    "column": lambda path: fl.source({"a": range(50), "b": sources.JsonLines(path)}),
    "windows": lambda path: fl.source(sources.TimeWindows(sources.JsonLines(path), {"n": [0]})),
    "mix": lambda path: fl.mix({"a": fl.concat([indexed(path)])}, {"a": 1}),
    "lanes": lambda path: (
        fl.source(sources.JsonLines(path)).shuffle(blocks=1, lanes=1).filter(bool).batch(2)
    ),
}


@pytest.mark.parametrize("make", KINDS.values(), ids=list(KINDS))
def test_a_file_with_the_same_rows_in_another_order_is_refused(make, tmp_path):
    state = saved(make(lines(tmp_path / "a.jsonl", range(50))))
    make(lines(tmp_path / "copy/a.jsonl", range(50))).step(state)
    rewritten = make(lines(tmp_path / "a.jsonl", reversed(range(50))))
    with pytest.raises(fl.StateMismatch, match=r"has changed since .*inexact=True"):
        rewritten.step(state)
    with pytest.raises(fl.StateMismatch, match="files that have changed"):
        rewritten.adopt(state)
    rewritten.step(fl.State.from_dict(rewritten.adopt(state, inexact=True).to_dict()))


@pytest.mark.parametrize("make", EVERY_FORMAT)
def test_every_reader_has_the_same_checksums_for_a_copy(make, tmp_path):
    (tmp_path / "a").mkdir()
    example = make(tmp_path / "a")
    shutil.copytree(tmp_path / "a", tmp_path / "b", copy_function=shutil.copy)
    first, second = (
        fl.source(example.open([tmp_path / folder / name for name in example.names])).init()
        for folder in "ab"
    )
    assert dict(first.carry)["~data"] == dict(second.carry)["~data"]


def test_a_state_without_the_note_goes_on(tmp_path):
    pipeline = indexed(lines(tmp_path / "a.jsonl", range(50)))
    state = saved(pipeline)
    batch, after = pipeline.step(fl.State.from_dict(state.to_dict() | {"carry": {}}))
    assert batch == pipeline.step(state)[0] and after.carry == ()


def test_a_part_that_joins_a_mix_is_checked_from_then_on(tmp_path):
    def mix(*names):
        parts = {name: indexed(tmp_path / f"{name}.jsonl") for name in names}
        return fl.mix(parts, dict.fromkeys(names, 1))

    for name in "ab":
        lines(tmp_path / f"{name}.jsonl", range(50))
    _, state = mix("a", "b").step(saved(mix("a")))
    lines(tmp_path / "b.jsonl", reversed(range(50)))
    with pytest.raises(fl.StateMismatch, match="in the part 'b'"):
        mix("a", "b").step(state)


def test_other_labels_are_refused_and_a_zip_of_the_folder_is_not(tmp_path):
    with zipfile.ZipFile(tmp_path / "pets.zip", "w") as archive:
        for name in "cat/1.jpg", "dog/2.jpg":
            archive.writestr(name, name)
        archive.extractall(tmp_path / "pets")
    state = saved(fl.source(sources.ImageFolder(tmp_path / "pets")))
    zipped = fl.source(sources.ImageFolder(tmp_path / "pets.zip"))
    assert zipped.init().carry == state.carry
    with pytest.raises(fl.StateMismatch, match="classes="):
        fl.source(sources.ImageFolder(tmp_path / "pets", ["dog", "cat"])).step(state)


def test_a_server_is_read_for_a_few_mib_and_with_a_manifest_not_at_all(tmp_path):
    path = write(tmp_path / "a.bin", np.random.default_rng(0).bytes(2**24))
    state = saved(fl.source(sources.Tokens(path, 8, "u1")))
    with serve(tmp_path) as server:

        def make():
            return fl.source(sources.Tokens(f"{server.url}/a.bin", 8, "u1"))

        sources.with_manifest(tmp_path / "manifest", make, write=True)
        ranges = [wanted[6:].split("-") for _, _, wanted in server.requests]
        assert sum(int(last) - int(first) for first, last in ranges) <= 2**22 + 2**13
        server.requests.clear()
        assert sources.with_manifest(tmp_path / "manifest", make).init().carry == state.carry
        assert server.requests == []


def test_the_checksum_of_the_first_files_survives_added_ones(tmp_path):
    for n in range(2):
        lines(tmp_path / f"{n}.jsonl", [n])
    before = checksums.of_files(list_files(tmp_path))
    lines(tmp_path / "2.jsonl", [2])
    assert checksums.of_files(list_files(tmp_path), before.files) == before


def test_a_rewritten_array_is_refused(tmp_path):
    def written(values):
        spec = {"driver": "zarr3", "kvstore": f"file://{tmp_path}/a"}
        store = ts.open(spec, create=True, delete_existing=True, dtype="int64", shape=[500])
        store.result()[...] = values
        return fl.source(sources.TensorStore(tmp_path / "a"))

    state = saved(written(np.arange(500)))
    written(np.arange(500)).step(state)
    with pytest.raises(fl.StateMismatch, match="has changed"):
        written(np.arange(500)[::-1]).step(state)


def test_a_stream_of_urls_is_checked_against_its_local_state(tmp_path):
    state = saved(KINDS["list"](lines(tmp_path / "a.jsonl", range(50))))
    with serve(tmp_path) as server:
        KINDS["list"](f"{server.url}/a.jsonl").step(state)
        lines(tmp_path / "a.jsonl", reversed(range(50)))
        with pytest.raises(fl.StateMismatch, match="has changed"):
            KINDS["list"](f"{server.url}/a.jsonl").step(state)
