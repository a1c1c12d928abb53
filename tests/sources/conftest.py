import pytest

from functional_loader.sources.storage import outages, pool


@pytest.fixture(autouse=True)
def index_folder(tmp_path_factory, monkeypatch):
    """Keeps each test's offset indexes apart, and out of the real home folder."""
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("FUNCTIONAL_LOADER_CACHE", str(folder))
    return folder / "indexes"


@pytest.fixture(autouse=True)
def pauses(monkeypatch):
    """The seconds of each pause between tries. They count against an outage, but take no time."""
    taken, pause = [], pool.pause
    monkeypatch.setattr(pool, "pause", lambda seconds: (pause(0), taken.append(seconds)))
    monkeypatch.delenv(outages.SETTING, raising=False)
    monkeypatch.setattr(outages, "_reached", set())
    monkeypatch.setattr(outages, "_warned", {})
    return taken
