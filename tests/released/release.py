import os
import subprocess
import sys

from tests.docs.blocks import ROOT

COMMIT = "cc1a449"


def git(*arguments):
    return subprocess.run(["git", *arguments], cwd=ROOT, capture_output=True, check=True).stdout


def files(*paths):
    return git("ls-tree", "-r", "--name-only", COMMIT, *paths).decode().split()


def unpack(folder):
    subprocess.run(["tar", "-x"], input=git("archive", COMMIT), cwd=folder, check=True)
    return folder


def python(*arguments, folder, package=ROOT):
    """What Python prints, with `functional_loader` taken from the folder `package`."""
    environment = {**os.environ, "PYTHONPATH": str(package)}
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout
