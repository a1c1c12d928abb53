import gzip
import io
import json
import random
from pathlib import Path

import datasets
import numpy as np
import pytest
import yaml
from PIL import Image

import functional_loader as fl
from functional_loader import images, sources
from tests.sources.checks import assert_every_way_reads, records_of, without_notes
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
        with pytest.raises(fl.SourceError, match=r"pets/train/a\.json\.gz is truncated"):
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
    part = save(tmp_path / "part", shards("train", 3)[1:])
    with pytest.raises(fl.SourceError, match=r"only 2 of the 3 files data/train.*'missing files'"):
        sources.HuggingFace(part)
    assert ids(sources.HuggingFace(sources.allow(part, "missing files"))) == [0, 1]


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


def write_set(folder, files, config=None, **card):
    """Writes text files, and a card with this one configuration."""
    for name, text in files.items():
        write(folder / name, text.encode())
    if config is not None:
        card["configs"] = [{"config_name": "default", **config}]
    if card:
        write(folder / "README.md", f"---\n{yaml.safe_dump(card)}---\n".encode())
    return folder


def by_datasets(folder):
    """Each split's rows. The cache is new, since `datasets` keys it by the folder's name."""
    loaded = datasets.load_dataset(str(folder), cache_dir=str(folder) + "-cache")
    return {split: rows.to_list() for split, rows in loaded.items()}


def random_layout(seed):
    """Files that each hold their own name, and perhaps patterns that choose among them."""
    rng = random.Random(seed)
    folders = ["", "", "data/", "data/", "data/held/", "train/", "en-test/", "train_old/"]
    folders += [".backup/", "__old__/", "data/__old__/", "data/.cache/"]
    stems = ["a", "train", "train-1", "my_val", "test", "contest", ".train", "metadata", "__b"]
    stems += ["train-00000-of-00001", "extra-00000-of-00001"]
    names = {f"{rng.choice(folders)}{rng.choice(stems)}.jsonl" for _ in range(rng.randint(3, 9))}
    globs = ["data/*", "train*", "*", "**", "data/**", "*/*.jsonl", "**/train*", "./data/[at]*"]
    globs += ["__old__/*", "**/*.jsonl", "a.jsonl", "train"]
    data_files = [{"split": split, "path": rng.choice(globs)} for split in ("train", "test")]
    config = rng.choice([None, {"data_files": data_files}, {"data_dir": "data"}])
    return {name: json.dumps({"name": name}) for name in sorted(names)}, config


@pytest.mark.parametrize("seed", range(40))
@pytest.mark.filterwarnings("ignore::ResourceWarning")
def test_generated_layouts_give_the_rows_that_datasets_gives(hub, tmp_path, seed):
    folder = write_set(tmp_path / "set", *random_layout(seed))
    hub.push("owner/pets", folder)
    try:
        expected = by_datasets(folder)
    except (FileNotFoundError, ValueError):  # A split has no files, which must be an error here.
        for path in (folder, URL):
            with pytest.raises(fl.SourceError):
                [sources.HuggingFace(path, split) for split in ("train", "test")]
        return
    for split, rows in expected.items():
        for path in (folder, URL):
            source = sources.HuggingFace(path, split)
            assert sorted(source.splits) == sorted(expected)
            # `datasets` repeats a file that two of its own patterns match.
            assert sorted(row["name"] for row in source) == sorted({row["name"] for row in rows})


def features(**kinds):
    return [{"name": name, "dtype": kind} for name, kind in kinds.items()]


LABEL = {"class_label": {"names": ["neg", "pos"]}}
TAGS = [
    {"name": "tags", "list": LABEL},
    {"name": "meta", "struct": features(a="string", b="int64")},
]


@pytest.mark.parametrize(
    ("name", "text", "config", "stated"),
    [
        ("d.csv", "made,today\na,b\n1,2\n", {"skiprows": 1}, None),
        ("d.tsv", 'a\tb\n"Run\t0\nstop."\t1\n', {"quoting": 3}, None),
        ("d.csv", "x,1\ny,2\n", {"header": None}, None),
        ("d.csv", "x,1\ny,2\n", {"column_names": ["a", "b"]}, None),
        ("d.csv", "p,q\ny,2\n", {"names": ["a", "b"], "header": 0}, None),
        ("d.csv", "a;b\n1.200;1,5\n", {"sep": ";", "thousands": ".", "decimal": ","}, None),
        ("d.csv", "a,b,c\n'x,y',2,3\n", {"quotechar": "'", "usecols": ["a", "c"]}, None),
        ("d.csv", "a,b\n1,2\n", {"doublequote": True, "description": "Ignored."}, None),
        ("d.csv", "a,b\n007,pos\n", {"features": features(a="string", b=LABEL)}, None),
        ("d.csv", "a,b,c\n12,pos,1\n34,neg,2\n", {}, features(a="string", b=LABEL, c="float64")),
        ("d.csv", "a,b\nx,1\ny,0\n", {}, features(a="string", b=LABEL)),
        ("d.jsonl", '{"a": 12, "b": "pos"}\n{"b": "neg"}', {}, features(a="string", b=LABEL)),
        ("d.jsonl", '{"tags": ["pos", "neg"], "meta": {"a": 1}}\n' * 2, {}, TAGS),
    ],
)
@pytest.mark.filterwarnings("ignore::ResourceWarning")
def test_the_cards_settings_and_features_apply(hub, tmp_path, name, text, config, stated):
    card = {"dataset_info": {"features": stated}} if stated else {}
    folder = write_set(tmp_path / "set", {name: text}, {"data_files": name, **config}, **card)
    hub.push("owner/pets", folder)
    expected = by_datasets(folder)["train"]
    for path in (folder, URL):
        rows = list(sources.HuggingFace(path))
        assert json.dumps(rows, sort_keys=True) == json.dumps(expected, sort_keys=True)


@pytest.mark.filterwarnings("ignore::ResourceWarning")
def test_labels_that_parquet_stores_as_text_are_numbers_in_every_kind_of_read(tmp_path):
    stated = {"features": features(label=LABEL, n="string")}
    folder = write_set(tmp_path / "set", {}, dataset_info=stated)
    datasets.Dataset.from_dict({"label": ["pos", "neg"], "n": [1, 2]}).to_parquet(
        folder / "a.parquet"
    )
    source = sources.HuggingFace(folder)
    assert_every_way_reads(source, by_datasets(folder)["train"])
    assert source.column("label").tolist() == [1, 0]


ROW, TABLE = '{"a": 1}\n{"a": 1}', "a,b\n1,x\n"
LACKS_Y = {"config": {"data_files": ["x.jsonl", "y.jsonl"]}}
STALE = {"dataset_info": {"splits": [{"name": "train", "num_examples": 3}]}}


@pytest.mark.parametrize(
    ("files", "card", "kind", "named", "count"),
    [
        ({"x.jsonl": ROW}, LACKS_Y, "missing files", "no file 'y.jsonl'", 2),
        ({"x.jsonl": ROW}, STALE, "missing files", "card states 3", 2),
        ({"a.png": "", "b.png": "", "summary.json": "{}"}, {}, "extensions", "ImageFolder", 1),
        ({"train/a.png": "", "train/metadata.csv": TABLE, "c.csv": TABLE}, {}, "extensions", "", 1),
        ({"a.csv": TABLE, "b.zip": ""}, {}, "extensions", "'b.zip'", 1),
        ({"a.csv": TABLE, "summary.json": "{}"}, {}, "descriptions", "'summary.json'", 1),
        ({"x.jsonl": ROW}, {"config": {"field": "rows"}}, "settings", "field: 'rows'", 2),
        ({"a.csv": TABLE}, {"config": {"comment": "#"}}, "settings", "comment", 1),
        ({"a.csv": TABLE}, {"config": {"skiprows": [2]}}, "settings", "skiprows", 1),
        ({"a.csv": TABLE}, {"config": {"features": features(b="int64")}}, "settings", "fit", 1),
    ],
)
def test_what_cannot_be_read_as_datasets_would_is_refused_unless_allowed(
    hub, tmp_path, files, card, kind, named, count
):
    hub.push("owner/pets", write_set(tmp_path, files, **card))
    for path in (tmp_path, URL):
        with pytest.raises(fl.SourceError, match=f"{named}.*sources.allow.*'{kind}'"):
            sources.HuggingFace(path)
        assert len(sources.HuggingFace(sources.allow(path, kind))) == count


def test_parquet_columns_apply_and_filters_are_refused(tmp_path):
    datasets.Dataset.from_dict({"a": [1], "b": [2]}).to_parquet(tmp_path / "x.parquet")
    assert list(sources.HuggingFace(write_set(tmp_path, {}, {"columns": ["b"]}))) == [{"b": 2}]
    with pytest.raises(fl.SourceError, match="sets filters"):
        sources.HuggingFace(write_set(tmp_path, {}, {"filters": [["a", ">", 1]]}))


def test_old_and_broken_cards_are_read_or_named(tmp_path):
    assert len(sources.HuggingFace(write_set(tmp_path, {"en.csv": TABLE}, configs=["plain"]))) == 1
    write_set(tmp_path, {"de.csv": TABLE}, configs=["en", "de"])
    with pytest.raises(fl.SourceError, match=r"card .* \['en', 'de'\].*data_files="):
        sources.HuggingFace(tmp_path)
    assert len(sources.HuggingFace(tmp_path, data_files="de.csv")) == 1
    for card in ({"configs": [{"data_files": "*"}]}, {"dataset_info": ["x"]}):
        with pytest.raises(fl.SourceError, match=r"The card of .* is not valid"):
            sources.HuggingFace(write_set(tmp_path, {}, **card))


def test_the_advice_of_a_formats_reader_works_here_too(tmp_path):
    write_set(tmp_path, {"a.csv": "img/1.jpg,3\nimg/2.jpg,0\nimg/3.jpg,1\n"})
    with pytest.raises(fl.SourceError, match="names="):
        sources.HuggingFace(tmp_path)
    assert len(sources.HuggingFace(tmp_path, names=["file", "label"])) == 3


def test_data_files_gives_the_identity_of_a_split_that_entered_subfolders(tmp_path):
    write_set(tmp_path, {"data/a.jsonl": ROW, "data/held/b.jsonl": ROW}, {"data_files": "data/*"})
    assert len(sources.HuggingFace(tmp_path)) == 2
    # Version 0.2.0 gave this identity, with no argument.
    assert (
        sources.HuggingFace(tmp_path, data_files="data/**").identity
        == "f49f182463bc3727699fea535ef24780"
    )


def test_a_state_over_other_files_or_settings_is_told_how_to_resume(tmp_path):
    files = {"data/a.csv": "1\n2\n3\n", "data/held/b.csv": "4\n5\n"}
    write_set(tmp_path, files, {"data_files": "data/*", "header": None, "names": ["x"]})
    before = fl.source(
        sources.HuggingFace(sources.allow(tmp_path, "settings"), data_files="data/**")
    )
    state = without_notes(before.init())
    with pytest.raises(fl.StateMismatch, match=r"data_files=.*allow\(path, 'settings'\)"):
        fl.source(sources.HuggingFace(tmp_path)).step(state)
    before.step(state)
