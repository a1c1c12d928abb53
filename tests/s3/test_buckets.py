import datetime
import gzip
import os
import pickle

import numpy as np
import obstore
import pytest
import tensorstore as ts

import functional_loader as fl
from functional_loader.errors import SourceError
from functional_loader.sources import (
    Files,
    HuggingFace,
    ImageFolder,
    JsonLines,
    TensorStore,
    Tokens,
    read_tar,
)
from functional_loader.storage import streaming
from functional_loader.storage.listing import find
from tests.s3.proxy import cutting_proxy
from tests.sources import formats
from tests.sources.formats import plain
from tests.sources.writers import chain, is_skippable, tar_bytes, touch_all, write


@pytest.mark.parametrize("store", ["s3", "gs"])
def test_every_format_equals_its_local_self(bucket, store, request):
    url = request.getfixturevalue(store)
    for make in formats.FORMATS:
        example = make(bucket / make.__name__)
        local = example.open([bucket / make.__name__ / name for name in example.names])
        source = example.open([f"{url}/{make.__name__}/{name}" for name in example.names])
        assert plain(pickle.loads(pickle.dumps(source)).__getitems__(range(5))) == example.records
        assert (source.remote, source.identity) == (True, local.identity)


def test_a_listing_of_several_pages_is_whole(bucket, s3):
    names = [f"{number % 7}/{number}.jpg" for number in range(2100)]
    touch_all(bucket / "train", [*names, "0/._1.jpg", ".ipynb_checkpoints/a.jpg", "_SUCCESS"])
    touch_all(bucket / "train2", ["0/other.jpg"])
    source = ImageFolder(f"{s3}/train")
    records = source.__getitems__(range(len(source)))
    assert records == [{"image": name.encode(), "label": int(name[0])} for name in sorted(names)]
    assert source.identity == ImageFolder(bucket / "train").identity


def test_folders_and_globs_mean_what_they_do_on_a_disk(bucket, s3):
    odd = ["d/a b+é%20#.txt", "d/x[1].txt"]
    touch_all(
        bucket, ["top.txt", "d/1.txt", "d/2.bin", "d/e/3.txt", "d.v2/4.txt", "f/_SUCCESS", *odd]
    )
    patterns = ["", "d", "d/", "d.v2", "*.txt", "d/*.txt", "*/*.txt", "**/*.txt", "d/?.*", "d*"]
    for path in [*patterns, *odd, "d/1.txt"]:
        assert list(Files(f"{s3}/{path}")) == list(Files(f"{bucket}/{path}")), path


def test_a_stream_reads_the_parts_of_a_glob(bucket, s3):
    for key in "ab":
        write(bucket / f"{key}.tgz", gzip.compress(tar_bytes([(f"{key}.txt", b"x")])))
    samples = [sample for url in find(f"{s3}/*.tgz").locations for sample in read_tar(url)]
    assert samples == [{"__key__": key, "txt": b"x"} for key in "ab"]


def test_a_signed_url_is_read(bucket, s3):
    write(bucket / "a b.jsonl", b"1\n2\n")
    store = obstore.store.from_url(s3)
    url = obstore.sign(store, "GET", "a b.jsonl", datetime.timedelta(minutes=5))
    source = JsonLines(url)
    assert (list(source), source.identity) == ([1, 2], JsonLines(bucket).identity)
    assert "TESTKEY" not in repr(source)


def test_a_replaced_object_is_noticed(bucket, s3):
    write(bucket / "a.jsonl", b"1\n234\n")
    source = JsonLines(s3)
    write(bucket / "a.jsonl", b"1\n2\n3\n")
    with pytest.raises(SourceError, match="has changed"):
        source[0]
    assert list(JsonLines(s3)) == [1, 2, 3]


def test_replies_that_break_off_on_the_way_give_no_wrong_byte(bucket, s3, tmp_path, monkeypatch):
    data = np.random.default_rng(0).bytes(100_000)
    write(bucket / "a.bin", data)
    with cutting_proxy(os.environ["AWS_ENDPOINT_URL"], after=10_000, times=3) as (url, cuts):
        monkeypatch.setenv("AWS_ENDPOINT_URL", url)
        source = Tokens(f"{s3}/a.bin", 20_000, "u1", cache=tmp_path / "cache")
        assert bytes(source[2]) == data[40_000:60_000]
    assert bytes(source[2]) == data[40_000:60_000]
    assert len(cuts) == 3


def test_the_cache_outlasts_the_object(bucket, s3, tmp_path):
    touch_all(bucket, ["a", "b", "c"])
    source = Files(s3, cache=tmp_path / "cache")
    source[0]
    (bucket / "a").unlink(), (bucket / "b").unlink()
    assert source[0]["data"] == b"a"
    with pytest.raises(SourceError, match="s3://bucket/b: it does not exist") as caught:
        source[1]
    assert not is_skippable(caught.value)


@pytest.mark.parametrize("path", ["s3://bucket/missing", "s3://bucket/*.tar", "s3://other/a"])
def test_what_is_missing_is_named(bucket, s3, path):
    touch_all(bucket, ["a"])
    with pytest.raises(SourceError, match=path.replace("*", r"\*")):
        Files(path)


def test_a_wrong_key_is_an_error_that_does_not_show_it(bucket, s3, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "WRONGSECRET")
    with pytest.raises(SourceError, match=r"403.*Check the credentials") as caught:
        Files(s3)
    assert not any(word in repr(chain(caught.value)) for word in ("TESTKEY", "WRONGSECRET"))


def epoch_on_workers(source, **shuffle):
    pipeline = fl.source(source).shuffle(**shuffle).batch(100)
    with fl.Loader(pipeline, workers=2) as loader:
        return [batch for batch, _ in loader.iterate(pipeline.init(seed=0), epochs=1)]


def test_workers_read_over_a_thousand_objects_as_they_do_local_files(bucket, s3):
    touch_all(bucket, [f"{number % 7}/{number}.jpg" for number in range(1100)])
    remote, local = (epoch_on_workers(ImageFolder(root)) for root in (s3, bucket))
    assert [batch["image"] for batch in remote] == [batch["image"] for batch in local]
    assert len({image for batch in remote for image in batch["image"]}) == 1100


def test_workers_read_a_zarr_array_block_by_block(bucket, s3, monkeypatch):
    monkeypatch.setenv("AWS_REGION", "us-east-1")
    spec = {"driver": "zarr3", "kvstore": f"file://{bucket}/rows.zarr"}
    layout = ts.ChunkLayout(chunk_shape=[50])
    store = ts.open(spec, create=True, dtype="int32", shape=[1000], chunk_layout=layout).result()
    store[...] = np.arange(1000, dtype=np.int32)
    rows = np.concatenate(epoch_on_workers(TensorStore(f"{s3}/rows.zarr"), blocks=4))
    assert sorted(rows) == list(range(1000))
    assert len(set(rows[:200] // 50)) == 4


def test_a_stream_prefetches_chunks_of_several_parts(bucket, s3, monkeypatch):
    monkeypatch.setattr(streaming, "_LARGEST_CHUNK", 2**14)
    random = np.random.default_rng(0)
    for part, count in enumerate([30, 1, 20, 2]):
        members = [(f"{part}-{n}.bin", random.bytes(3000)) for n in range(count)]
        write(bucket / f"{part}.tar", tar_bytes(members))

    def epoch(folder):
        pipeline = fl.stream(folder, read_tar, 2).shuffle().batch(53, collate=list)
        return pipeline.step(pipeline.init())[0]

    assert epoch(f"{s3}/") == epoch(bucket)


def test_a_data_sets_hidden_card_applies_in_a_bucket_as_on_a_disk(s3, bucket):
    (bucket / "pets").mkdir()
    (bucket / "pets/a.jsonl").write_text('{"name": "cat"}\n')
    (bucket / "pets/b.jsonl").write_text('{"name": "dog"}\n')
    card = "configs: [{config_name: default, data_files: [{split: train, path: b.jsonl}]}]"
    (bucket / "pets/.huggingface.yaml").write_text(card)
    for root in bucket, s3:
        assert list(HuggingFace(f"{root}/pets")) == [{"name": "dog"}]
