"""Version 0.2.0 read some folders that are now refused. Its states go on by the error's advice.

`folder_states.json` holds what 0.2.0 gave: a state after one step, and the records that followed.
"""

import gzip
import json
import re
import zipfile
from pathlib import Path

import pytest

import functional_loader as fl
from functional_loader import sources

STORED = Path(__file__).with_name("folder_states.json")


def stream(path):
    return fl.stream(path, sources.read_json_lines)


def lines(path):
    return fl.source(sources.JsonLines(path)).shuffle()


def files(path):
    return fl.source(sources.Files(path)).shuffle()


def zipped(path):
    return fl.source(sources.Zip(path)).shuffle()


def images(path, classes=None):
    return fl.source(sources.ImageFolder(path, classes)).shuffle()


# For each case: how it is opened, the path that is opened, and the files.
CASES = {
    "splits": (lines, "", ["train/a.jsonl", "test/a.jsonl"]),
    "splits under a glob": (stream, "*/*.jsonl", ["train/a.jsonl", "test/a.jsonl"]),
    "splits of any files": (files, "", ["train/a", "val/a"]),
    "splits in an archive": (zipped, "a.zip", ["train/a", "val/a"]),
    "left out": (lines, "", ["a.jsonl", "b.json.gz"]),
    "description": (lines, "", ["a.json", "summary.json"]),
    "two compressions": (stream, "", ["a.jsonl", "a.jsonl.gz"]),
    "underscore and shards": (lines, "", ["_a.jsonl", "b-00000-of-00003.jsonl"]),
    "other images": (images, "", ["cat/a.jpg", "cat/b.heic", "dog/a.jpg"]),
    "a class is lacking": (images, "val", ["train/a/1.jpg", "train/b/1.jpg", "val/b/1.jpg"]),
}


def write_case(case, folder):
    """Writes the case's files, and returns the path to open."""
    _, path, names = CASES[case]
    for name in names:
        data = "".join(f'"{name} {line}"\n' for line in range(4)).encode()
        if path.endswith(".zip"):
            with zipfile.ZipFile(folder / path, "a") as archive:
                archive.writestr(name, data)
        else:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            packed = gzip.compress(data, 0) if name.endswith(".gz") else data
            (folder / name).write_bytes(packed)
    return str(folder / path)


def following(pipeline, state):
    return [repr(record) for record, _ in pipeline.iterate(state, steps=9)]


@pytest.mark.parametrize("case", CASES)
def test_a_state_over_a_refused_folder_goes_on_by_the_errors_advice(case, tmp_path, monkeypatch):
    monkeypatch.setenv("FUNCTIONAL_LOADER_CACHE", str(tmp_path / ".cache"))
    stored, opener = json.loads(STORED.read_text())[case], CASES[case][0]
    path = write_case(case, tmp_path)
    with pytest.raises(fl.SourceError) as raised:
        opener(path)
    advice = re.findall(r"sources\.allow\(.*\)|classes=\[.*\]", str(raised.value))[-1]
    arguments = f"path, {advice}" if advice.startswith("classes") else advice
    pipeline = eval(f"opener({arguments})", {"opener": opener, "path": path, "sources": sources})
    assert following(pipeline, fl.State.from_dict(stored["state"])) == stored["records"]
