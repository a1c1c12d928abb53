import gzip
import io
import json
from pathlib import Path

import datasets
import numpy as np
import pytest
from PIL import Image

import functional_loader as fl
from functional_loader import images, sources
from tests.sources.checks import assert_every_way_reads, records_of
from tests.sources.writers import write

URL = "hf://datasets/owner/pets"
CARD = """---
configs:
- config_name: small
  default: true
  data_files:
  - split: train
    path: [small/b*, small/a*]
  - split: hard
    path: small/x*
- config_name: large
  data_dir: large
dataset_info:
- config_name: small
  features:
  - {name: id, dtype: {class_label: {names: {'1': 'one', '0': 'zero', '2': 'two'}}}}
- config_name: large
  features:
  - {name: id, dtype: int64}
---
# Pets
"""


def save(folder, names):
    """One Parquet file for each name, whose one row has the file's number."""
    for number, name in enumerate(names):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        datasets.Dataset.from_dict({"id": [number]}).to_parquet(folder / name)
    return folder


def ids(source):
    return [record["id"] for record in records_of(source)]


def shards(split, count):
    return [f"data/{split}-{n:05}-of-{count:05}.parquet" for n in range(count)]


def test_only_the_split_is_downloaded_and_each_file_once(hub, tmp_path):
    commit = hub.push("owner/pets", save(tmp_path, [*shards("train", 3), *shards("test", 1)]))
    train = sources.HuggingFace(URL, "train")
    assert (train.commit, sorted(train.splits)) == (commit, ["test", "train"])
    assert_every_way_reads(train, [{"id": 0}, {"id": 1}, {"id": 2}])
    assert train.record_name(1) == "train-00001-of-00003.parquet, record 0"
    assert train.column("id").tolist() == [0, 1, 2]
    sources.HuggingFace(Path(URL), "train")
    fetched = [path for verb, path in hub.requests if verb == "GET" and path.endswith(".parquet")]
    prefix = f"/datasets/owner/pets/resolve/{commit}/"
    assert sorted(fetched) == [prefix + name for name in shards("train", 3)]


def test_a_push_while_opening_changes_nothing_and_a_revision_pins_the_data(hub, tmp_path):
    from functional_loader.sources.huggingface.hub import Snapshot

    old = hub.push("owner/pets", save(tmp_path / "old", ["a.parquet"]))
    opened = Snapshot(URL)
    hub.push("owner/pets", save(tmp_path / "new", ["b.parquet", "a.parquet"]))
    hub.push(
        "owner/pets", save(tmp_path / "c", ["x.parquet", "en/a.parquet"]), "refs/convert/parquet"
    )
    assert ids(sources.Parquet(opened.download(["a.parquet"]))) == [0]
    assert ids(sources.HuggingFace(URL)) == [1, 0]
    assert ids(sources.HuggingFace(f"{URL}@{old}")) == [0]
    assert ids(sources.HuggingFace(f"{URL}@refs/convert/parquet/en")) == [1]


def test_a_state_moves_between_the_hub_a_download_and_offline_use(hub, tmp_path, monkeypatch):
    hub.push("owner/pets", save(tmp_path, shards("train", 4)))
    pipeline = fl.source(sources.HuggingFace(URL)).shuffle(blocks=2).batch(2)
    state = pipeline.step(pipeline.init(seed=3))[1]
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    hub.requests.clear()
    for path in (URL, tmp_path):
        other = fl.source(sources.HuggingFace(path)).shuffle(blocks=2).batch(2)
        assert other.step(state)[0]["id"].tolist() == pipeline.step(state)[0]["id"].tolist()
    assert not hub.requests


@pytest.mark.parametrize(
    "names",
    [
        [*shards("train", 2), *shards("train_sft", 1)],
        ["training/a.parquet", "en-dev/a.parquet", "eval/test.parquet", "constraint/a.parquet"],
        ["my_train.parquet", "val1.parquet", "contest.parquet", "x/test-2.parquet"],
        ["b.parquet", "a/z.parquet"],
    ],
)
@pytest.mark.filterwarnings("ignore::ResourceWarning")
def test_splits_are_those_that_datasets_finds(tmp_path, names):
    expected = datasets.load_dataset(str(save(tmp_path, names)))
    for split, rows in expected.items():
        source = sources.HuggingFace(tmp_path, split)
        assert (ids(source), sorted(source.splits)) == (list(rows["id"]), sorted(expected))


@pytest.mark.parametrize("card", [CARD, "\ufeff" + CARD.replace("\n", "\r\n")], ids=["LF", "CRLF"])
def test_the_card_gives_configurations_splits_and_classes(tmp_path, card):
    names = ["small/a.parquet", "small/b.parquet", "small/x.parquet", "large/test.parquet"]
    write(save(tmp_path, names) / "README.md", card.encode())
    train = sources.HuggingFace(tmp_path, "train")
    assert (ids(train), train.splits) == ([1, 0], ["train", "hard"])
    assert train.classes == {"id": ["zero", "one", "two"]}
    large = sources.HuggingFace(tmp_path, config="large")
    assert (ids(large), large.splits, large.classes) == ([3], ["test"], {})
    with pytest.raises(fl.PipelineError, match=r"splits \['train', 'hard'\]. Pass one as split="):
        sources.HuggingFace(tmp_path)
    with pytest.raises(fl.PipelineError, match=r"\['small', 'large'\]. Pass one as config="):
        sources.HuggingFace(tmp_path, "train", config="tiny")


@pytest.mark.parametrize("form", ["parquet", "saved"])
def test_images_and_class_names_come_as_datasets_stored_them(tmp_path, form):
    label = datasets.ClassLabel(names=["cat", "dog"])
    features = {"image": datasets.Image(), "label": label, "tags": datasets.List(label)}
    Image.new("RGB", (3, 2), (9, 8, 7)).save(data := io.BytesIO(), "PNG")
    rows = {"image": [{"bytes": data.getvalue(), "path": "a.png"}], "label": [1], "tags": [[0]]}
    made = datasets.Dataset.from_dict(rows, datasets.Features(features))
    if form == "parquet":
        made.to_parquet(tmp_path / "train.parquet")
    else:
        datasets.DatasetDict(train=made, extra=made).save_to_disk(tmp_path)
        datasets.load_from_disk(tmp_path).map(lambda row: {"label": 0})  # It leaves cache files.
    source = sources.HuggingFace(tmp_path, "train")
    assert source.classes == {"label": ["cat", "dog"], "tags": ["cat", "dog"]}
    assert sorted(source.splits) == (["train"] if form == "parquet" else ["extra", "train"])
    pipeline = fl.source(source).map(images.decode, field="image").batch(8)
    batch = pipeline.step(pipeline.init())[0]
    assert batch["image"].tolist() == np.full((1, 2, 3, 3), (9, 8, 7)).tolist()
    assert batch["label"].tolist() == [1]
    on_disk = {"bytes": None, "path": str(write(tmp_path / "a.png", data.getvalue()))}
    assert images.decode(on_disk).shape == (2, 3, 3)


def test_json_lines_and_csv_sets_are_read_too(hub, tmp_path):
    write(tmp_path / "train.jsonl", json.dumps({"id": 5}).encode())
    write(tmp_path / "test.csv", b"id,text\n6,a\n")
    hub.push("owner/pets", tmp_path)
    assert ids(sources.HuggingFace(URL, "train")) == [5]
    assert records_of(sources.HuggingFace(URL, "test", ["text"])) == [{"text": "a"}]
    with pytest.raises(fl.PipelineError, match="JSON Lines, for which columns="):
        sources.HuggingFace(URL, "train", ["id"])


def test_compressed_json_lines_are_decompressed_once_and_again_if_they_change(hub, tmp_path):
    folder = tmp_path / "pets"
    packed = write(folder / "train/a.json.gz", gzip.compress(b'{"id": 1}\n{"id": 2}\n'))
    write(folder / "train/b.jsonl", b'{"id": 3}\n')
    hub.push("owner/pets", folder)
    source, download = sources.HuggingFace(URL), sources.HuggingFace(folder)
    assert ids(source) == ids(download) == [1, 2, 3] and source.identity == download.identity
    assert source.identity == "492e81c3ab0f6ca8a374ff4c8e7dd6dd"  # Stored states depend on it.
    assert source.record_name(1) == "a.json.gz, line 2"
    sources.HuggingFace(URL)
    assert ids(source) == [1, 2, 3]  # It would refuse copies that were written again.
    packed.write_bytes(gzip.compress(b'{"id": 4}\n'))
    assert ids(sources.HuggingFace(folder)) == [4, 3]
    packed.write_bytes(packed.read_bytes()[:-5])
    for _ in range(2):
        with pytest.raises(fl.SourceError, match=r"pets/train/a\.json\.gz is cut off"):
            sources.HuggingFace(folder)


def test_what_is_missing_is_named(hub, tmp_path):
    hub.push("owner/pets", write(tmp_path / "images/a.png", b"").parent)
    for url, said in [
        (URL, "no Parquet, Arrow, JSON Lines or CSV files"),
        (f"{URL}@v9", "Revision Not Found"),
        (f"{URL}/nowhere", "is no folder with files"),
        ("hf://owner/pets", "not a data set's URL"),
        ("hf://datasets/owner/cats", "Repository Not Found"),
    ]:
        with pytest.raises(fl.SourceError, match=said):
            sources.HuggingFace(url)
    with pytest.warns(UserWarning, match="only 2 of the 3 files data/train"):
        sources.HuggingFace(save(tmp_path / "part", shards("train", 3)[1:]))


def test_a_web_address_is_answered_with_the_hubs_form_of_url(hub):
    with pytest.raises(fl.SourceError, match="write hf://datasets/<owner>/<name>"):
        sources.HuggingFace(f"{hub.url}/datasets/owner/pets")


def test_a_cache_notices_an_edit_that_keeps_the_number_of_records(tmp_path):
    def cached(rows):
        write(tmp_path / "data/train.jsonl", b"".join(b'{"id": %d}\n' % n for n in rows))
        pipeline = fl.source(sources.HuggingFace(tmp_path / "data"))
        return fl.cache(pipeline, tmp_path / "cache", version="1", workers=0)

    cached(range(100))
    with pytest.raises(fl.PipelineError, match=r"train\.jsonl had \d+ bytes"):
        cached([*range(30), 1000, *range(31, 100)])
