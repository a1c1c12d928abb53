import pytest


@pytest.fixture(autouse=True)
def index_folder(tmp_path_factory, monkeypatch):
    """Keeps each test's offset indexes apart, and out of the real home folder."""
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("FUNCTIONAL_LOADER_CACHE", str(folder))
    return folder / "indexes"
