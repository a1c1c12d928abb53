import gc
import itertools

import psutil
import pytest

from tests.runtime import support
from tests.runtime.accidents import Journal


@pytest.fixture(autouse=True)
def _no_process_or_descriptor_is_left():
    own = psutil.Process()
    support.OTHERS.update(child.pid for child in own.children())
    before = own.num_fds()
    yield
    if own.num_fds() > before:
        gc.collect()
    assert support.processes() == []
    assert own.num_fds() <= before


@pytest.fixture
def journal(tmp_path):
    """Makes a new journal at each call."""
    names = itertools.count()
    return lambda: Journal(tmp_path / f"journal{next(names)}")


@pytest.fixture(params=["process", "thread"])
def executor(request):
    return request.param
