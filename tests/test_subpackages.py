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
