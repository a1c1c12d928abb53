import json
import re
import subprocess
import sys

import pytest

import functional_loader as fl
from functional_loader.sources import Cache
from tests.caching.support import samples

DATA = """
import functional_loader as fl

def double(n):
    return 2 * n

plain = fl.stream([3, 4], range).map(double)
"""
AT_IMPORT = 'stored = fl.cache(plain, "out", version="1", workers=1).shuffle().batch(2)\n'


def command(folder, text, *words):
    (folder / "data.py").write_text(text)
    start = [sys.executable, "-m", "functional_loader", "cache"]
    return subprocess.run([*start, *words], cwd=folder, capture_output=True, text=True)


def test_it_stores_a_pipeline_at_a_path(tmp_path):
    done = command(tmp_path, DATA, "data.py:plain", "out", "--version=1", "--workers=1", "--json")
    assert json.loads(done.stdout) == {"samples": {f"{tmp_path}/out/": 7}}, done.stderr
    assert samples(fl.source(Cache(tmp_path / "out"))) == [0, 2, 4, 0, 2, 4, 6]


def test_it_builds_the_cache_that_a_module_asks_for_as_it_is_imported(tmp_path):
    done = command(tmp_path, DATA + AT_IMPORT, "data:stored")
    assert done.stdout == f"{tmp_path}/out/ holds 7 samples.\n", done.stderr


@pytest.mark.parametrize("words", [[], ["out"], ["--workers=2"]])
def test_it_asks_for_a_path_and_a_version(words, tmp_path):
    done = command(tmp_path, DATA, "data.py:plain", *words)
    assert done.returncode == 2 and "Give a path and --version" in done.stderr


def test_it_takes_the_key_that_accepts_an_edit(tmp_path):
    words = "data.py:plain", "out", "--version=1", "--workers=0"
    command(tmp_path, DATA, *words)
    edited = DATA.replace("2 * n", "(n + n)")
    key = re.search(r'allow_change="(\w+)"', command(tmp_path, edited, *words).stderr)[1]
    assert "holds 7 samples" in command(tmp_path, edited, *words, f"--allow-change={key}").stdout
