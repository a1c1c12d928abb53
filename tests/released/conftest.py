"""The packages of earlier releases, which come from the git history."""

import pytest

from tests.released.release import unpack


@pytest.fixture(scope="session")
def release(tmp_path_factory):
    """A folder with the first release's package."""
    return unpack("0.1", tmp_path_factory.mktemp("release"))


@pytest.fixture(scope="session")
def second_release(tmp_path_factory):
    return unpack("0.2", tmp_path_factory.mktemp("release"))
