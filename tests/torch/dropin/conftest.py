import multiprocessing
import warnings

import pytest


@pytest.fixture(autouse=True)
def _any_number_of_workers():
    warnings.filterwarnings("ignore", "This DataLoader will create")
    warnings.filterwarnings("ignore", ".* is multi-threaded, use of fork", DeprecationWarning)


@pytest.fixture(autouse=True)
def forking():
    """From Python 3.14, the default would import torch anew for each epoch's workers."""
    before = multiprocessing.get_start_method(allow_none=True)
    multiprocessing.set_start_method("fork", force=True)
    yield
    multiprocessing.set_start_method(before, force=True)
