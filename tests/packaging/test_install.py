"""Installs the project as users do, outside the checkout and with no extra."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.docs.blocks import ROOT, python_blocks


def run(*command, folder):
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def requirements(tmp_path_factory):
    built = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "build", "--outdir", built, ROOT, folder=built)
    wheel, sdist = next(built.glob("*.whl")), next(built.glob("*.tar.gz"))
    return {"wheel": wheel, "sdist": sdist, "git": f"git+{ROOT.as_uri()}"}


@pytest.fixture(scope="module", params=["wheel", "sdist", "git"])
def programs(request, requirements, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    run(sys.executable, "-m", "venv", "env", folder=folder)
    run(folder / "env/bin/pip", "install", requirements[request.param], folder=folder)
    return folder / "env/bin"


def test_the_first_example_of_the_readme_runs(programs, tmp_path):
    (tmp_path / "example.py").write_text(next(python_blocks(ROOT / "README.md")))
    run(programs / "python", "-W", "error", "example.py", folder=tmp_path)
    where = "import functional_loader as fl; print(fl.__path__[0])"
    package = Path(run(programs / "python", "-c", where, folder=tmp_path).strip())
    assert package.is_relative_to(programs.parent)
    assert (package / "py.typed").exists()


BACKEND = "from functional_loader import images; print(images.backend())"


def test_the_image_module_is_compiled(programs, tmp_path):
    assert run(programs / "python", "-c", BACKEND, folder=tmp_path) == "compiled\n"


@pytest.mark.parametrize("lack", ["CC=no-such-compiler", "CPPFLAGS=-nostdinc"])
def test_without_a_compiler_or_headers_pillow_does_the_work(lack, requirements, tmp_path):
    uv, python = [sys.executable, "-m", "uv"], tmp_path / "env/bin/python"
    run(*uv, "venv", "--python", sys.executable, "env", folder=tmp_path)
    build = [sys.executable, "-m", "build", "--wheel", "--installer=uv", "--outdir", tmp_path, ROOT]
    run("env", lack, *build, folder=tmp_path)
    (wheel,) = tmp_path.glob("*-py3-none-any.whl")
    run(*uv, "pip", "install", "--python", python, wheel, "pillow", folder=tmp_path)
    crop = "print(images.CenterCrop(2, resize=2)(b'P5 1 1 255 A').sum())"
    assert run(python, "-c", f"{BACKEND}; {crop}", folder=tmp_path).split() == ["Pillow", "780"]


def test_the_command_is_installed(programs, tmp_path):
    assert "explain" in run(programs / "functional-loader", "--help", folder=tmp_path)


def test_each_feature_that_needs_an_extra_names_it(programs, tmp_path):
    script = Path(__file__).with_name("without_extras.py")
    errors = json.loads(run(programs / "python", script, folder=tmp_path))
    assert len(errors) >= 10
    for extra, message in errors:
        assert f'pip install "functional-loader[{extra}]"' in message
