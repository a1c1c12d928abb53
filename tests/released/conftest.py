"""Holds today's package to the first release itself, which comes from the git history."""

import pytest

from tests.released.release import unpack


@pytest.fixture(scope="session")
def release(tmp_path_factory):
    """A folder with the release's files."""
    return unpack(tmp_path_factory.mktemp("release"))
