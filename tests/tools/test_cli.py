import json
import os
import pty
import subprocess
import sys
import termios
from contextlib import suppress

import pytest

import functional_loader as fl
from tests.tools.material import photos

NOISY = """
import atexit, os
from dataclasses import dataclass

import functional_loader as fl
from neighbour import double

print("importing")
atexit.register(print, "leaving")
with open("runs", "a") as file:
    file.write("x")

@dataclass
class Item:
    value: int

def loud(item):
    os.write(1, b"loading")
    assert isinstance(item, Item) and item.value != BAD, "odd one"
    return Item(double(item.value))

def make():
    global BAD
    BAD = 13
    items = [Item(n) for n in range(20)]
    return fl.source(items).map(loud).filter(lambda item: isinstance(item, Item)).batch(4)

if __name__ == "__main__":
    raise SystemExit("trained")
"""

PLAIN = """
import functional_loader as fl
train = fl.source(range(1000)).shuffle().batch(8)
failing = fl.source(range(9)).map(lambda n: 1 / n, name="invert")
count = 3
def needy(root):
    pass
def refused():
    return train.shuffle()
"""


@pytest.fixture
def run(tmp_path):
    (tmp_path / "code").mkdir()
    (tmp_path / "code/my-data.py").write_text(NOISY)
    (tmp_path / "code/neighbour.py").write_text("def double(n): return 2 * n")
    (tmp_path / "code/types.py").touch()
    (tmp_path / "plain.py").write_text(PLAIN)

    def run(line, **options):
        command = [sys.executable, "-P", "-m", "functional_loader", *line.split()]
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **options}
        return subprocess.run(command, cwd=tmp_path, text=True, **options)

    return run


def test_three_corrupt_jpegs_among_1000_are_found_by_name(run, tmp_path):
    photos(tmp_path / "photos", 1000, corrupt=[4, 6, 999])
    (tmp_path / "images.py").write_text(
        "import functional_loader as fl\n"
        "from functional_loader import images, sources\n"
        "train = fl.source(sources.ImageFolder('photos')).shuffle()\n"
        "train = train.random_map(images.RandomResizedCrop(8), field='image').batch(64, 'drop')"
    )
    done = run("check images.py:train --workers 2")
    *bad, summary = done.stdout.splitlines()
    names = ["(class0/0004.jpg):", "(class0/0006.jpg):", "(class1/0999.jpg):"]
    assert [line.split()[2] for line in bad] == names
    assert (summary, done.returncode) == ("Loaded 1,000 records: 3 bad.", 1)


def test_a_files_definitions_reach_the_workers_and_it_runs_once(run, tmp_path):
    done = run("check code/my-data.py:make --workers 2 --json")
    record = {"source": "", "index": 13, "name": None}
    fault = {"records": [record], "stage": "map(loud)", "error": "AssertionError: odd one"}
    assert json.loads(done.stdout) == {"records": 20, "bad": [fault], "stopped": None}
    assert all(word in done.stderr for word in ("importing", "loading", "leaving"))
    assert (tmp_path / "runs").read_text() == "x"


@pytest.mark.parametrize("target", ["package/locked.py:train", "package.locked:train"])
def test_workers_import_what_cannot_be_sent(run, tmp_path, target):
    (tmp_path / "package").mkdir()
    (tmp_path / "package/__init__.py").write_text("SIZE = 9")
    (tmp_path / "package/locked.py").write_text(
        "import threading, functional_loader as fl\n"
        "from . import SIZE\n"
        "LOCK = threading.Lock()\n"
        "def guarded(n): return LOCK.locked()\n"
        "train = fl.source(range(SIZE)).map(guarded).batch(4)"
    )
    done = run(f"check {target} --workers 1")
    assert (done.stdout, done.returncode) == ("Loaded 9 records: none bad.\n", 0)


def test_explain_by_step_and_by_state(run, tmp_path):
    pipeline = fl.source(range(1000)).shuffle().batch(8)
    state = pipeline.skip(pipeline.init(7), 1_250_000)
    found = json.loads(run("explain plain:train --seed 7 --step 1250000 --json").stdout)
    assert [record["index"] for record in found["records"]] == pipeline.step(state)[0].tolist()
    assert found["state"] == state.to_dict()
    checkpoint = json.dumps({"loss": 9.5, "data": state.to_dict()})
    (tmp_path / "state.json").write_text(checkpoint, "utf-16")
    expected = f"{state}\n{pipeline.explain(state)}\n"
    assert run("explain plain.py:train --state state.json").stdout == expected
    assert run("explain plain.py:train --state -", input=checkpoint).stdout == expected


def test_find_gives_steps_that_explain_takes(run):
    done = run("find plain.py:train 17 source:900 --seed 7 --step 250 --steps 125 --json")
    found = json.loads(done.stdout)["records"]
    assert sorted(record["index"] for record in found) == [17, 900]
    listed = json.loads(
        run(f"explain plain:train --seed 7 --step {found[0]['step']} --json").stdout
    )
    assert listed["records"][found[0]["row"]]["index"] == found[0]["index"]
    assert run("find plain.py:train 17 --steps 0").stdout == "None of them comes in 0 steps.\n"


def test_profile_and_preview(run, tmp_path):
    found = json.loads(run("profile plain.py:train --steps 3 --step-time 60 --json").stdout)
    assert (found["samples"], found["workers"]) == (24, [{"step_time": 60, "workers": 1}])
    assert run("preview plain.py:train --step 2").stdout == "Wrote preview.html\n"
    assert "cursor 16" in (tmp_path / "preview.html").read_text()


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("", "VERB"),
        ("profile plain.py", "file.py:name"),
        ("profile absent.py:train", "no file absent.py"),
        ("profile absent:train", "No module named 'absent'"),
        ("profile broken.py:train", "SyntaxError"),
        ("profile plain.py:trian", "Its pipelines: train, failing."),
        ("profile plain.py:count", "of the type int"),
        ("profile plain.py:needy", "'root'"),
        ("profile plain.py:refused", "at plain.py:9: PipelineError: shuffle cannot follow"),
        ("profile plain.py:failing", "stage 'invert' failed on record 0"),
        ("preview plain.py:train plain.py/a.html", "plain.py"),
        ("explain plain.py:train --step -1", "at least 0"),
        ("explain plain.py:train --state plain.py", "not JSON"),
        ("explain plain.py:train --state absent.json", "Cannot read absent.json"),
        ("explain plain.py:train --state other.json", "other data"),
    ],
)
def test_a_mistake_is_one_line(run, tmp_path, line, expected):
    (tmp_path / "broken.py").write_text("train = (")
    (tmp_path / "other.json").write_text(json.dumps(fl.source(range(5)).init().to_dict()))
    done = run(line)
    (message,) = done.stderr.splitlines()
    assert expected in message and (done.stdout, done.returncode) == ("", 2)


def test_help_goes_to_standard_output(run):
    done = run("explain --help")
    assert "--state FILE" in done.stdout and done.returncode == 0


def test_a_mistake_in_json_and_in_full(run):
    done = run("profile plain.py:failing --json --traceback")
    assert "invert" in json.loads(done.stdout)["error"] and "Traceback" in done.stderr


def test_long_work_shows_a_bar_on_a_terminal(run, tmp_path):
    (tmp_path / "slow.py").write_text(
        "import time, functional_loader as fl\n"
        "train = fl.source(range(3)).map(lambda n: time.sleep(0.45))"
    )
    screen, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 80))
    done = run("check slow.py:train --workers 0", stderr=terminal)
    os.close(terminal)
    shown = b""
    with open(screen, "rb", buffering=0) as file, suppress(OSError):
        while more := file.read(4096):
            shown += more
    assert b"Checking" in shown and done.stdout == "Loaded 3 records: none bad.\n"


def test_check_outlives_a_record_that_hangs(run, tmp_path):
    hangs = "fl.source(range(9)).map(lambda n: time.sleep(600 * (n == 4))).map(str).batch(3)"
    (tmp_path / "hangs.py").write_text(f"import time, functional_loader as fl\ntrain = {hangs}")
    done = run("check hangs.py:train --workers 1 --timeout 2")
    listed = "record 4: its worker made no progress for 2 s\nLoaded 9 records: 1 bad.\n"
    assert (done.returncode, done.stdout) == (1, listed)
