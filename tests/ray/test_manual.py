import re

import ray

from tests.ray.nodes import ROOT


def test_the_blocks_that_need_a_cluster_run_with_the_rest_of_their_page(
    cluster, tmp_path, monkeypatch
):
    def init(address):
        assert address == "auto"
        cluster.connect()

    # "auto" would look through this machine's processes, and might find another cluster.
    monkeypatch.setattr(ray, "init", init)
    monkeypatch.chdir(tmp_path)
    pages = [ROOT / "README.md", *ROOT.glob("docs/*.md")]
    pages = [page for page in pages if "<!-- needs: ray -->" in page.read_text()]
    assert pages
    for page in pages:
        cluster.disconnect()
        names = {"__name__": "__main__"}
        for block in re.findall(r"(?ms)^```python\n(.*?)^```$", page.read_text()):
            exec(compile(block, page, "exec"), names)
