import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]

_BLOCK = re.compile(r"^(<!-- needs: \w+ -->\n)?( *)```python\n(.*?)^\2```$", re.M | re.S)


def python_blocks(page):
    """Each block, padded so that a traceback's line numbers are the page's."""
    text = page.read_text()
    for found in _BLOCK.finditer(text):
        if not found[1]:  # Those run in the session that has what they need.
            code = re.sub(f"(?m)^{found[2]}", "", found[3])
            yield "\n" * text.count("\n", 0, found.start(3)) + code
