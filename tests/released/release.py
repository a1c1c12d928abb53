import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]

COMMITS = {"0.1": "cc1a449", "0.2": "3e49a23"}


def git(*arguments):
    return subprocess.run(["git", *arguments], cwd=ROOT, capture_output=True, check=True).stdout


def unpack(version, folder):
    archive = git("archive", COMMITS[version], "functional_loader")
    subprocess.run(["tar", "-x"], input=archive, cwd=folder, check=True)
    return folder


def python(*arguments, folder, package=ROOT):
    """What Python prints, with `functional_loader` taken from the folder `package`."""
    environment = {**os.environ, "PYTHONPATH": str(package)}
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout
