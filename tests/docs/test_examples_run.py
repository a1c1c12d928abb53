import subprocess
import sys

import pytest

from tests.docs.blocks import PAGES, RECIPES, ROOT, SAMPLE_DATA, python_blocks, run_page, run_script

WITH_DOCTESTS = [
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
    for path in sorted((ROOT / "functional_loader").rglob("*.py"))
    if ">>> " in path.read_text()
]
DOCTEST = """
import doctest, importlib, sys
failed, attempted = doctest.testmod(importlib.import_module(sys.argv[1]))
assert attempted and not failed
"""


@pytest.mark.parametrize("page", [p for p in PAGES if any(python_blocks(p))], ids=lambda p: p.name)
def test_the_blocks_of_a_page_run_in_order(page, tmp_path):
    run_page(page, tmp_path)


# tests/libraries runs the one that needs Lance, litData and Delta.
@pytest.mark.parametrize(
    "name", sorted({path.stem for path in RECIPES.glob("*.py")} - {"other_libraries"})
)
def test_a_recipe_runs(name, tmp_path):
    if name == "video_evaluation":
        run_script(SAMPLE_DATA, "media", folder=tmp_path)
    run_script(RECIPES / f"{name}.py", folder=tmp_path)


@pytest.mark.parametrize("name", WITH_DOCTESTS)
def test_the_examples_in_docstrings_give_what_they_show(name, tmp_path):
    # In a process of its own, since a dataset's DataLoader forks, which is unsafe once JAX has run.
    command = [sys.executable, "-W", "error", "-c", DOCTEST, name]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
