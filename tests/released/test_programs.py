"""What the release's manual showed still runs, word for word."""

import ast
import doctest
import importlib
import signal

import numpy as np
import pytest

from tests.docs.blocks import python_blocks, run_page
from tests.released.release import COMMIT, files, git, python

PAGES = [name for name in files("README.md", "docs") if name.endswith(".md")]


def text_of(name):
    return git("show", f"{COMMIT}:{name}").decode()


@pytest.mark.parametrize("name", [name for name in PAGES if "```python" in text_of(name)])
def test_the_blocks_of_a_page_run(name, release, tmp_path):
    assert any(python_blocks(release / name))
    run_page(release / name, tmp_path)


@pytest.mark.parametrize(
    "command",
    ["train_jax.py --steps 20", "train_torch.py --epochs 1", "train_lm.py text.txt --steps 3"],
)
def test_a_whole_program_runs(command, release, tmp_path):
    (tmp_path / "text.txt").write_text("To be, or not to be.\n\n" * 500)
    script, *arguments = command.split()
    python(release / "docs/examples" / script, *arguments, folder=tmp_path)


def test_the_examples_of_public_docstrings_give_what_they_showed(release, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runner, listed = doctest.DocTestRunner(), text_of("tests/api/public_names.txt")
    for path in (release / "functional_loader").rglob("*.py"):
        part = path.relative_to(release).parts[1]
        suffix = f".{part}" if f"fl.{part}." in listed else ""
        names = vars(module := importlib.import_module(f"functional_loader{suffix}"))
        names = {
            "np": np,
            "signal": signal,
            **names,
            **{name: getattr(module, name) for name in module.__all__},
        }
        if part == "jax":
            names["jax"] = importlib.import_module("jax")
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.FunctionDef | ast.ClassDef) and f".{node.name}" in listed:
                text = ast.get_docstring(node) or ""
                runner.run(doctest.DocTestParser().get_doctest(text, names, node.name, None, 0))
    assert runner.tries >= 40 and not runner.failures
