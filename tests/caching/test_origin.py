"""Edits of code and of contents are noticed, though no probe meets a sample that they change."""

import argparse
import functools
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest

import functional_loader as fl
from functional_loader.caching import origin
from functional_loader.sources import Cache, ImageFolder, JsonLines, TimeWindows, read_json_lines
from tests.caching.support import accepted, inline, samples
from tests.sources.http_server import serve
from tests.sources.writers import write

NUMBERS = fl.source(range(1000))
SCRIPTS = {
    "the code of keep": "def keep(n): return n != {}",
    "the code of <lambda>": "keep = lambda n: all(n != bad for bad in [{}])",
    "the code of outer": "def outer(n): return (lambda: n != {})()\nkeep = outer",
    "BAD, which keep uses": "BAD = {{{}, 'a'}}\ndef keep(n): return n not in BAD",
    "the code of bad": "def bad(n): return n == {}\ndef keep(n): return not bad(n)",
    "the code of cached": "@functools.cache\ndef cached(n): return n != {}\nkeep = cached",
    "a default of keep": "def keep(n, bad={}): return n != bad",
    "bad, which <lambda> uses": "keep = (lambda bad: lambda n: n != bad)({})",
    "an argument of filter": "keep = functools.partial(lambda bad, n: n != bad, {})",
    "args.bad, which keep": "args = argparse.Namespace(bad={})\ndef keep(n): return n != args.bad",
    "Keep.bad": "class Keep:\n def __call__(s, n): return n != s.bad\nkeep = Keep(); keep.bad = {}",
    "the code of test": "class Keep:\n def test(s, n): return n != {}\nkeep = Keep().test",
    "BAD, which": "BAD = np.arange(1000) == {}\ndef keep(n): return not BAD[n]",
}


def filtered(script):
    variables = {"functools": functools, "argparse": argparse, "np": np, "__name__": "__main__"}
    exec(script, variables)
    return NUMBERS.filter(variables["keep"])


@pytest.mark.parametrize(("what", "script"), SCRIPTS.items(), ids=list(SCRIPTS))
def test_an_edited_filter_is_named_and_its_key_accepts_that_edit_alone(what, script, tmp_path):
    inline(filtered(script.format(200)), tmp_path)
    inline(filtered("# A comment.\n\n" + script.format(200)), tmp_path)
    with pytest.raises(fl.PipelineError, match=f"{what}.* has changed") as caught:
        inline(filtered(script.format(300)), tmp_path)
    key = str(caught.value).split('"')[-2]
    assert 200 not in samples(inline(filtered(script.format(300)), tmp_path, allow_change=key))
    with pytest.raises(fl.PipelineError, match="may be stale"):
        inline(filtered(script.format(400)), tmp_path, allow_change=key)


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("[np.int32, np.int64, np.int32]", "[np.int32, np.int64, np.int64]"),
        ("[np.sin, np.cos, np.sin]", "[np.sin, np.cos, np.cos]"),
        ("[a := [1], b := [2], a]", "[a := [1], b := [2], b]"),
        ("[b'ab', b'c']", "[b'a', b'bc']"),
    ],
)
def test_an_edit_that_only_rearranges_known_values_is_noticed(before, after, tmp_path):
    script = "USED = {}\ndef keep(n): return bool(USED)"
    for _ in range(2):
        inline(filtered(script.format(before)), tmp_path)
    with pytest.raises(fl.PipelineError, match="USED, which keep uses has changed"):
        inline(filtered(script.format(after)), tmp_path)


def test_what_cannot_change_a_sample_is_no_edit(tmp_path):
    script = """
args, memo = argparse.Namespace(bad=200, rate={rate}), {memo}
def keep({name}):
    "{name}"
    return memo.setdefault({name}, {name} != args.bad)
"""
    inline(filtered(script.format(rate=1, memo={}, name="n")), tmp_path)
    assert inline(filtered(script.format(rate=2, memo={1: True}, name="m")), tmp_path)


def test_a_new_process_fits_until_a_module_of_the_user_is_edited(tmp_path):
    script = """
import functional_loader as fl, rules, threading
lock, WORDS = threading.Lock(), {"a", "b", "c", "d"}
def keep(n):
    import late
    with lock:
        return rules.keep(n) and late.keep(n) and n not in WORDS and n not in {"x", "y", "z"}
fl.cache(fl.source(range(1000)).filter(keep), "cache", version="1", workers=0)
"""

    def run(seed, **bad):
        for module, number in bad.items():
            (tmp_path / f"{module}.py").write_text(f"def keep(n): return n != {number}")
        environment = {**os.environ, "PYTHONHASHSEED": seed, "PYTHONDONTWRITEBYTECODE": "1"}
        command = [sys.executable, "-c", script]
        return subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True).stderr

    assert run("1", rules=200, late=200) == run("2") == b""
    error = run("3", rules=300, late=300)
    assert b"the code of keep has changed" in error and b"the module late has changed" in error


def test_a_new_python_is_named_and_needs_no_rebuild(tmp_path, monkeypatch):
    inline(filtered("keep = lambda n: n != 200"), tmp_path)
    monkeypatch.setattr(origin, "_PYTHON", "4.0")
    other_bytecode = filtered("keep = lambda n: 200 != n")
    assert accepted(other_bytecode, tmp_path, "built with Python 3").steps_per_epoch == 999


def labels(folder, label):
    lines = [b'{"label": %d}\n' % (label * (n == 200)) for n in range(1000)]
    return write(folder / "a.jsonl", b"".join(lines))


READERS = {
    "indexed": lambda path: fl.source(JsonLines(path)),
    "stream": lambda path: fl.stream([path], read_json_lines),
    "windows": lambda path: fl.source(TimeWindows(JsonLines(path), {"label": [0]})),
    "memmap": lambda path: fl.source(np.memmap(path, "u1", "r").reshape(1000, -1)),
}


@pytest.mark.parametrize("read", READERS.values(), ids=list(READERS))
def test_a_copy_fits_and_an_edit_of_the_same_size_does_not(read, tmp_path):
    inline(read(labels(tmp_path / "data", 1)), tmp_path / "cache")
    shutil.copytree(tmp_path / "cache", tmp_path / "elsewhere/cache")
    inline(read(labels(tmp_path / "elsewhere/data", 1)), tmp_path / "elsewhere/cache")
    edited = read(labels(tmp_path / "data", 2))
    accepted(edited, tmp_path / "cache", r"the contents of a\.jsonl have changed")


def test_a_copy_on_a_server_fits(tmp_path):
    inline(READERS["indexed"](labels(tmp_path, 1)), tmp_path / "cache")
    with serve(tmp_path) as server:
        assert inline(READERS["indexed"](f"{server.url}/a.jsonl"), tmp_path / "cache")


def test_a_file_too_large_to_hash_is_known_by_its_time(tmp_path, monkeypatch):
    monkeypatch.setattr(origin, "HASHED_BYTES", 0)
    read, path = READERS["stream"], labels(tmp_path / "data", 1)
    inline(read(path), tmp_path / "cache")
    inline(read(shutil.copy2(path, tmp_path)), tmp_path / "cache")
    os.utime(path, (1, 1))
    accepted(read(path), tmp_path / "cache", "edited or copied")


@pytest.mark.parametrize("column", [np.array, list, lambda values: [{"y": y} for y in values]])
def test_edited_labels_in_memory_are_noticed(column, tmp_path):
    def labelled(label):
        return fl.source({"y": column([label * (n == 200) for n in range(1000)])})

    inline(labelled(1), tmp_path)
    inline(labelled(1), tmp_path)
    accepted(labelled(2), tmp_path, "an argument of source has changed")


def test_an_edited_image_of_the_same_size_is_noticed(tmp_path):
    for n in range(100):
        write(tmp_path / f"pets/cat/{n:02}.jpg", b"x")
    inline(fl.source(ImageFolder(tmp_path / "pets")), tmp_path / "cache")
    write(tmp_path / "pets/cat/30.jpg", b"y")
    accepted(fl.source(ImageFolder(tmp_path / "pets")), tmp_path / "cache", r"cat/30\.jpg")
    assert Cache(tmp_path / "cache")[30]["image"] == b"x"


def test_an_edit_is_noticed_at_a_url_that_a_partial_of_our_reader_reads(tmp_path):
    read = functools.partial(read_json_lines, document_is_record=True)
    labels(tmp_path / "data", 1)
    with serve(tmp_path / "data") as server:
        inline(fl.stream([f"{server.url}/a.jsonl"], read), tmp_path / "cache")
        labels(tmp_path / "data", 22)
        with pytest.raises(fl.PipelineError, match=r"a\.jsonl had 13000 bytes"):
            inline(fl.stream([f"{server.url}/a.jsonl"], read), tmp_path / "cache")
