import importlib.util
import sys

import pytest

from functional_loader.images import backend, compiled, resizing

# Pillow-SIMD's session also runs these tests where the fast resizer is not installed.
BACKENDS = ["compiled", "Pillow"]
BACKENDS += ["Pillow and cykooz"] * (importlib.util.find_spec("cykooz_resizer") is not None)


def use(name):
    if name == "compiled" and not compiled.library():
        pytest.skip("Not built here. The fuzz session fails in that case.")
    with pytest.MonkeyPatch.context() as patch:
        if name != "compiled":
            patch.setattr(compiled, "library", lambda: None)
        if name == "Pillow":
            patch.setitem(sys.modules, "cykooz_resizer", None)
        resizing._cykooz.cache_clear()
        assert backend() == name
        yield name
    resizing._cykooz.cache_clear()


@pytest.fixture(params=BACKENDS)
def resizer(request):
    """Runs a test with each way to decode and resize."""
    yield from use(request.param)


@pytest.fixture(params=BACKENDS[:2])
def decoder(request):
    """Runs a test with each way to decode a JPEG."""
    yield from use(request.param)
