"""A clock that only the test moves, so that a busy machine cannot change a profile."""

import sys

NAP = 0.004
_now = 0.0


def slow(fn):
    """`fn`, taking `NAP` seconds on this clock."""

    def napping(*arguments):
        global _now
        _now += NAP
        return fn(*arguments)

    return napping


def _read():
    global _now
    _now += 1e-8
    return _now


def install(monkeypatch):
    for name, module in list(sys.modules.items()):
        if name.startswith("functional_loader.") and hasattr(module, "perf_counter"):
            monkeypatch.setattr(module, "perf_counter", _read)
