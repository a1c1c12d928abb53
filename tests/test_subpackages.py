import subprocess
import sys

import pytest


@pytest.mark.parametrize("name", ["audio", "video", "images", "tools"])
def test_a_subpackage_is_imported_when_it_is_first_named(name):
    code = f"""
import sys, functional_loader as fl
assert "functional_loader.{name}" not in sys.modules
assert fl.{name} is sys.modules["functional_loader.{name}"]
"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_importing_the_package_leaves_numpy_for_its_first_use():
    code = "import sys, functional_loader as fl; fl.Seeds(0); assert 'numpy' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
