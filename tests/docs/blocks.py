import json
import re
import runpy
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
RECIPES = ROOT / "docs/examples/recipes"
SAMPLE_DATA = ROOT / "docs/examples/sample_data.py"

_BLOCK = re.compile(r"^(<!-- needs: \w+ -->\n)?( *)```python\n(.*?)^\2```$", re.M | re.S)
RUN = (
    "import json, sys\nfor _code in json.load(sys.stdin): exec(compile(_code, sys.argv[1], 'exec'))"
)


def python_blocks(page):
    """Each block, padded so that a traceback's line numbers are the page's."""
    text = page.read_text()
    for found in _BLOCK.finditer(text):
        if not found[1]:  # Those run in the session that has what they need.
            code = re.sub(f"(?m)^{found[2]}", "", found[3])
            yield "\n" * text.count("\n", 0, found.start(3)) + code


def run_script(script, *arguments, folder):
    command = [sys.executable, script, *arguments]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def run_page(page, folder):
    """Writes the files that a page reads, and runs its blocks in order in one process."""
    if page.stem in runpy.run_path(str(SAMPLE_DATA))["WRITERS"]:
        run_script(SAMPLE_DATA, page.stem, folder=folder)
    blocks = json.dumps(list(python_blocks(page)))
    command = [sys.executable, "-c", RUN, str(page)]
    done = subprocess.run(command, input=blocks, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
