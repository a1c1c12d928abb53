import json
import os
import zipfile

import pytest

import functional_loader as fl
from functional_loader.sources import Cache, JsonLines
from tests.caching.support import contents, inline, samples, texts, tokenize, write_texts


def indexed(folder, function=tokenize):
    return fl.source(JsonLines(folder)).map(function)


@pytest.fixture(params=[texts, indexed])
def built(request, tmp_path):
    """The way to make the pipeline, its data and its cache, which no test here may change."""
    data, path = write_texts(tmp_path / "data", [60, 60, 60, 60]), tmp_path / "cache"
    inline(request.param(data), path)
    before = contents(path)
    yield request.param, data, path
    assert contents(path) == before


def test_another_version_is_an_error_whose_advice_works(built):
    make, data, path = built
    with pytest.raises(fl.PipelineError, match=r"version '1', not '2'.* another path.*Cache\(path"):
        inline(make(data), path, version="2")
    assert inline(make(data), f"{path}2", version="2").steps_per_epoch == len(Cache(path))


def test_a_changed_function_is_noticed(built):
    make, data, path = built
    with pytest.raises(fl.PipelineError, match="now give other samples, so a function"):
        inline(make(data, lambda line: tokenize({**line, "text": line["text"].upper()})), path)


def test_a_new_a_lost_and_an_edited_file_are_named(built):
    make, data, path = built
    (data / "2.jsonl").write_text((data / "2.jsonl").read_text().replace("word", "words"))
    with pytest.raises(fl.PipelineError, match=r"source files \(2\.jsonl had \d+ bytes, and has"):
        inline(make(data), path)
    (data / "1.jsonl").rename(data / "10.jsonl")
    with pytest.raises(fl.PipelineError, match=r"1\.jsonl is gone"):
        inline(make(data), path)
    (data / "00.jsonl").write_text("")
    with pytest.raises(fl.PipelineError, match=r"00\.jsonl is new"):
        inline(make(data), path)


def test_another_stage_is_noticed_although_the_first_samples_agree(built):
    make, data, path = built
    with pytest.raises(fl.PipelineError, match="another ordering"):
        inline(make(data).filter(lambda sample: sample["n"] != 41), path)


def test_touched_files_and_other_workers_are_no_change(built):
    make, data, path = built
    os.utime(data / "0.jsonl", (0, 0))
    stored = fl.cache(make(data), path, version="1", workers=7)
    assert stored.steps_per_epoch == len(Cache(path))


def test_a_change_below_a_strict_filter_is_noticed(tmp_path):
    rare = fl.source(range(2000)).filter(lambda n: n % 500 == 400)
    inline(rare.map(float), tmp_path)
    with pytest.raises(fl.PipelineError, match="other samples"):
        inline(rare.map(str), tmp_path)


def test_a_build_does_not_resume_with_a_changed_function(tmp_path):
    with pytest.raises(fl.SampleError):
        inline(fl.source(range(300)).map(lambda n: 1 / (n - 100)), tmp_path)
    with pytest.raises(fl.PipelineError, match="other samples"):
        inline(fl.source(range(300)).map(lambda n: 1 / (n - 1000)), tmp_path)


def test_a_chunk_is_not_repaired_with_other_samples(tmp_path):
    inline(fl.source(range(300)).map(abs), tmp_path)
    (tmp_path / "chunks/000001-000000.msgpack").unlink()
    with pytest.raises(fl.PipelineError, match="built again has other samples"):
        inline(fl.source(range(300)).map(lambda n: n + (n == 60)), tmp_path, allow_change=True)


def test_json_that_a_tool_has_reformatted_still_opens_but_edited_json_does_not(tmp_path):
    inline(pipeline := fl.source(range(9)), tmp_path)
    for name in "recipe.json", "manifest.json":
        text = json.dumps(json.loads((tmp_path / name).read_text()), indent=2, sort_keys=True)
        (tmp_path / name).write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert samples(inline(pipeline, tmp_path)) == list(range(9))
    (tmp_path / "manifest.json").write_text(text.replace('"block": ', '"block": 1'))
    with pytest.raises(fl.SourceError, match=r"manifest\.json is corrupt"):
        Cache(tmp_path)
    (tmp_path / "manifest.json").write_text(text.replace('"format": 1', '"format": 3'))
    with pytest.raises(fl.SourceError, match=r"has cache format 3, .* Upgrade"):
        Cache(tmp_path)


@pytest.mark.parametrize(
    ("reader", "name"),
    [("ImageFolder", "pets"), ("ImageFolder", "pets.zip"), ("Zip", "pets.zip")],
)
def test_an_edited_image_is_noticed_though_no_probe_reads_it(reader, name, tmp_path):
    def cached(edited):
        with zipfile.ZipFile(tmp_path / "pets.zip", "w") as archive:
            for n in range(100):
                member, data = f"{'cat' if n else 'ant'}/{n:02}.jpg", edited if n == 30 else b"x"
                archive.writestr(zipfile.ZipInfo(member), data)  # With a fixed date.
            archive.extractall(tmp_path / "pets")
        pipeline = fl.source(getattr(fl.sources, reader)(tmp_path / name))
        return fl.cache(pipeline, tmp_path / "cache", version="1", workers=0)

    cached(b"x")
    cached(b"x")
    with pytest.raises(fl.PipelineError, match=r"(30\.jpg|pets\.zip) had \d+ bytes"):
        cached(b"longer")
