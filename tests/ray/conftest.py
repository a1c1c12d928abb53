"""A real Ray cluster of two nodes, which runs only where nothing but loopback can be reached.

Ray looks for cloud metadata services and public DNS hosts, so run these tests as
`unshare -rn sh -c 'ip link set lo up && pytest tests/ray'`.
"""

import pytest

from tests.ray.nodes import isolated, two_nodes

pytest.register_assert_rewrite("tests.laws.suite")


@pytest.fixture(autouse=True, scope="package")
def _only_loopback():
    isolated()


@pytest.fixture(scope="session")
def _nodes():
    with two_nodes() as nodes:
        yield nodes


@pytest.fixture(scope="class")
def connected(_nodes):
    """For property tests, which cannot have a fixture of their own for each example."""
    _nodes.connect()


@pytest.fixture
def cluster(_nodes):
    _nodes.connect()
    yield _nodes
    _nodes.mend()
