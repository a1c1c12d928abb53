import re
import runpy

from tests.docs.blocks import ROOT


def test_the_examples_of_robot_data_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(ROOT / "docs/examples/train_policy.py"))["write_dots"]("dots")
    page = (ROOT / "docs/robots.md").read_text()
    blocks, names = re.findall(r"<!-- needs: media -->\n```python\n(.*?)```", page, re.S), {}
    for block in blocks:
        exec(block, names)
    assert len(blocks) == 2
