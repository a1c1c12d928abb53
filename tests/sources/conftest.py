import pytest

from functional_loader.storage import io_threads, retry


@pytest.fixture(autouse=True)
def index_folder(tmp_path_factory, monkeypatch):
    """Keeps each test's offset indexes apart, and out of the real home folder."""
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("FUNCTIONAL_LOADER_CACHE", str(folder))
    return folder / "indexes"


@pytest.fixture(autouse=True)
def pauses(monkeypatch):
    """The seconds of each pause between tries. They count against an outage, but take no time."""
    taken, pause = [], io_threads.pause
    monkeypatch.setattr(io_threads, "pause", lambda seconds: (pause(0), taken.append(seconds)))
    monkeypatch.delenv(retry.SETTING, raising=False)
    monkeypatch.setattr(retry, "_reached", set())
    monkeypatch.setattr(retry, "_warned", {})
    return taken
