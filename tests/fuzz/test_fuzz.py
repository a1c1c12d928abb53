"""FUZZ_ROUNDS and FUZZ_SEED make a longer run, or another."""

import ctypes
import os
import subprocess
import sys
from pathlib import Path

import numpy as np

import hatch_build
from functional_loader import images
from functional_loader.images import compiled

ROOT = Path(__file__).parents[2]


def test_an_editable_install_has_the_compiled_module():
    """Or the other sessions would pass over their tests of it."""
    assert images.backend() == "compiled"


def test_the_portable_resize_gives_the_same_bytes_as_this_processors(tmp_path, monkeypatch):
    monkeypatch.setenv("CPPFLAGS", "-DPORTABLE")
    hatch_build.compile_to(tmp_path / "portable.so", (ROOT / hatch_build.LIBRARY).parent)
    portable, native = ctypes.CDLL(tmp_path / "portable.so"), compiled.library()
    portable.fl_resize.argtypes = native.fl_resize.argtypes
    rng = np.random.default_rng(0)
    for _ in range(2000):
        height, width, *size = rng.choice([1, 5, 6, 7, 8, 9, 10, 33, 47, 100, 150], 4).tolist()
        box = rng.choice([0, 1, *rng.random(2)], 4) * [width, height, width, height]
        pixels = rng.integers(0, 256, (height, width, 3), np.uint8)[:: rng.choice([1, -1])]
        arguments = pixels, box.tolist(), size, bool(rng.integers(2))
        expected = compiled.resize(portable, *arguments)
        assert np.array_equal(compiled.resize(native, *arguments), expected)


def test_no_file_makes_the_compiled_module_misbehave(tmp_path, monkeypatch):
    library, rounds = tmp_path / "sanitised.so", os.environ.get("FUZZ_ROUNDS", "10000")
    checks = "-fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all"
    monkeypatch.setenv("CC", "gcc")
    monkeypatch.setenv("CFLAGS", f"-g -O1 -Wall -Wextra -Werror {checks}")
    hatch_build.compile_to(library, (ROOT / hatch_build.LIBRARY).parent)

    runtime = subprocess.check_output(["gcc", "-print-file-name=libasan.so"], text=True).strip()
    # Python frees little as it exits, and its own allocator would hide the ends of its buffers.
    settings = {"LD_PRELOAD": runtime, "ASAN_OPTIONS": "detect_leaks=0", "PYTHONMALLOC": "malloc"}
    command = [sys.executable, "-m", "tests.fuzz.corruption", library]
    command += [os.environ.get("FUZZ_SEED", "0"), rounds]
    done = subprocess.run(command, cwd=ROOT, env=os.environ | settings, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    assert int(done.stdout) > int(rounds) / 20, "Each outcome must be common."
