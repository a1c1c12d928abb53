import signal
import sys

import pytest

from functional_loader._util.extras import require


def test_ctrl_c_is_raised_although_an_import_swallows_it(tmp_path, monkeypatch):
    (tmp_path / "swallows.py").write_text(
        "import signal\ntry:\n    signal.raise_signal(signal.SIGINT)\nexcept:\n    pass\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            require("swallows", "none", "This test")
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    finally:
        signal.signal(signal.SIGINT, earlier)
        del sys.modules["swallows"]
