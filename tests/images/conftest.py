import importlib.util
import sys

import pytest

from functional_loader.images import resizing

# Pillow-SIMD's session also runs these tests where the fast resizer is not installed.
RESIZERS = ["pillow"] + ["cykooz"] * (importlib.util.find_spec("cykooz_resizer") is not None)


@pytest.fixture(params=RESIZERS, scope="module")
def resizer(request):
    """Runs a test with each resizer that is installed."""
    with pytest.MonkeyPatch.context() as patch:
        if request.param == "pillow":
            patch.setitem(sys.modules, "cykooz_resizer", None)
        resizing._cykooz.cache_clear()
        assert (resizing._cykooz() is not None) == (request.param == "cykooz")
        yield request.param
    resizing._cykooz.cache_clear()
