"""The wheel of `nox -s wheel`, once installed. That session runs these and the image tests."""

import ctypes
import re
import shutil
import subprocess
import sys
from importlib.metadata import distribution
from pathlib import Path

import pytest

INSTALLED = distribution("functional-loader")
LOADED = """
from functional_loader import images
print(images.backend(), images.__file__, open("/proc/self/maps").read())
"""


@pytest.mark.parametrize("name", ["libjpeg.so", "libjpeg.so.8", "libjpeg.so.62"])
def test_the_machine_has_no_libjpeg(name):
    with pytest.raises(OSError):
        ctypes.CDLL(name)


def test_the_machine_has_no_compiler():
    assert [name for name in ("cc", "gcc", "clang") if shutil.which(name)] == []


def test_the_compiled_module_runs_on_the_libjpeg_turbo_3_in_the_wheel():
    backend, module, *mapped = subprocess.check_output([sys.executable, "-c", LOADED]).split()
    assert backend == b"compiled"
    assert Path(module.decode()).is_relative_to(sys.prefix)
    (libjpeg,) = [file.locate() for file in INSTALLED.files if file.name.startswith("libjpeg")]
    assert bytes(libjpeg.resolve()) in mapped
    assert re.search(rb"libjpeg-turbo version 3\.", libjpeg.read_bytes())


def test_corrupt_files_give_the_pixels_of_pillow_or_are_left_to_it():
    """The module replaces a private function of libjpeg, so each version needs this check."""
    (module,) = [file.locate() for file in INSTALLED.files if file.name == "libimages.so"]
    command = [sys.executable, "-m", "tests.fuzz.corruption", module, "0", "3000"]
    assert int(subprocess.check_output(command)) > 150, "Each outcome must be common."


def test_it_suits_every_python_on_many_linuxes():
    tags = re.findall(r"Tag: (\S+)", INSTALLED.read_text("WHEEL"))
    assert tags and all(tag.startswith("py3-none-manylinux") for tag in tags)


def test_it_has_the_licences_of_libjpeg_turbo():
    assert "BSD" in INSTALLED.read_text("licenses/libjpeg-turbo/LICENSE.md")
    assert "LEGAL ISSUES" in INSTALLED.read_text("licenses/libjpeg-turbo/README.ijg")
