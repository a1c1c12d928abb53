import ray

import functional_loader as fl
from tests.caching.support import contents, inline, texts, write_texts
from tests.ray.nodes import ON_SECOND


def test_a_cluster_builds_what_one_process_builds(cluster, tmp_path):
    def tokenize(line):
        (nodes / ray.get_runtime_context().get_node_id()).touch()
        return line["text"].encode()

    data, nodes = write_texts(tmp_path / "data", [40] * 12), tmp_path / "nodes"
    nodes.mkdir()
    inline(texts(data, lambda line: line["text"].encode()), tmp_path / "inline")
    second = {"ray_options": ON_SECOND, "workers": 2}
    fl.cache(texts(data, tokenize), tmp_path / "ray", version="1", executor="ray", **second)
    assert contents(tmp_path / "ray") == contents(tmp_path / "inline")
    assert len(contents(nodes)) == 1
    assert ray.get_runtime_context().get_node_id() not in contents(nodes)
