import pytest

from functional_loader.caching import recipe


@pytest.fixture(autouse=True)
def _small_chunks(monkeypatch):
    """A part of a few hundred samples makes several chunks, and a small source only a few."""
    monkeypatch.setattr(recipe, "RUN", 50)
    monkeypatch.setattr(recipe, "_FEWEST_CHUNKS", 4)
