"""The hub's client reads its settings when it is imported, so they are made before any test is."""

import os
import tempfile
import threading

import pytest

from tests.libraries.hub_server import Hub

_HUB, _HOME = Hub(), tempfile.TemporaryDirectory()
os.environ.update(
    HF_ENDPOINT=_HUB.url,
    HF_HOME=_HOME.name,
    HF_TOKEN="dummy",
    HF_HUB_DISABLE_TELEMETRY="1",
    HF_HUB_DISABLE_XET="1",
    HF_HUB_DISABLE_PROGRESS_BARS="1",
    HF_UPDATE_DOWNLOAD_COUNTS="0",
    AWS_EC2_METADATA_DISABLED="true",
    LITDATA_DISABLE_VERSION_CHECK="1",
)
threading.Thread(target=_HUB.serve_forever, daemon=True).start()


def pytest_unconfigure():
    _HUB.shutdown()
    _HUB.server_close()
    _HOME.cleanup()


@pytest.fixture
def hub(tmp_path_factory, monkeypatch):
    """The stand-in, with no data set, and an empty cache for its client."""
    cache = str(tmp_path_factory.mktemp("hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", cache)
    _HUB.revisions.clear()
    _HUB.requests.clear()
    return _HUB
