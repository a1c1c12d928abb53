"""Readers in a forked child, as torch's own loader makes."""

import subprocess
import sys

import pytest

from tests.sources.http_server import as_s3, serve
from tests.sources.writers import write

FORKING = """
import os, sys, warnings
import numpy as np
from functional_loader import sources
from functional_loader.errors import SourceError

warnings.simplefilter("ignore", DeprecationWarning)
source = {source}
read = lambda: np.asarray(source.__getitems__([3, 20_000, 40_000])).ravel().tolist()
print(read(), flush=True)
if not os.fork():
    try:
        print(read())
    except SourceError as error:
        print(error)
    sys.exit()  # With the finalisers of all that it inherited.
print(os.wait()[1], read())
"""


@pytest.fixture
def server(tmp_path, monkeypatch):
    write(tmp_path / "bucket/a.bin", bytes(range(250)) * 200)
    with serve(tmp_path) as server:
        as_s3(server, monkeypatch)
        yield server


def run(script):
    command = [sys.executable, "-c", script]
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout


def test_a_forked_child_reads_from_a_web_server(server):
    output = run(FORKING.format(source=f'sources.Tokens("{server.url}/bucket/a.bin", 1, "u1")'))
    assert output.splitlines() == ["[3, 0, 0]", "[3, 0, 0]", "0 [3, 0, 0]"]


@pytest.mark.parametrize(
    "source",
    [
        'sources.Tokens("s3://bucket/a.bin", 1, "u1")',
        'sources.TensorStore(__import__("tensorstore").array(np.arange(50_000) % 250))',
    ],
)
def test_a_library_that_cannot_be_forked_is_refused_and_the_parent_goes_on(server, source):
    before, child, after = run(FORKING.format(source=source)).splitlines()
    assert (before, after) == ("[3, 0, 0]", "0 [3, 0, 0]")
    assert "in a forked process" in child and 'multiprocessing_context="spawn"' in child
