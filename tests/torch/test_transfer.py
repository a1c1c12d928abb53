"""`pin_memory` and `device` with no GPU, and the order of the calls that a GPU would get."""

import contextlib
import threading
import time
import types
import warnings

import pytest
import torch

import functional_loader as fl
from functional_loader.torch import DataLoader, transfer

PIPELINE = fl.source(range(8)).batch(2)
READY = fl.Loader._ready


def test_without_an_accelerator_pin_memory_warns_and_gives_what_torch_gives():
    with warnings.catch_warnings(action="ignore"):  # Old releases of torch say nothing.
        theirs = list(torch.utils.data.DataLoader(range(8), 2, pin_memory=True))
    with pytest.warns(UserWarning, match="pin_memory.*no accelerator") as caught:
        ours = list(DataLoader(PIPELINE, workers=0, pin_memory=True))
    assert caught[0].filename == __file__
    torch.testing.assert_close(ours, theirs)
    assert not any(batch.is_pinned() for batch in ours)


@pytest.mark.parametrize("device", ["cuda", "nonsense"])
def test_a_missing_device_fails_at_once_with_torchs_own_error(device):
    with pytest.raises((AssertionError, RuntimeError)) as theirs:
        torch.zeros(1).to(device)
    with pytest.raises(theirs.type):
        DataLoader(PIPELINE, workers=0, device=device)


@pytest.fixture
def calls(monkeypatch):
    """Gives the meta device streams that only note what is asked of them, and in which thread."""
    noted, local = [], threading.local()

    def note(*call):
        noted.append((*call, threading.current_thread() is threading.main_thread()))

    class Stream:
        def __init__(self, device, name="side"):
            self.name = name

        def record_event(self):
            note("record", local.copied)  # An event stands for the thread's latest copy.
            return local.copied

        def wait_event(self, event):
            note(f"{self.name} waits", event)

    @contextlib.contextmanager
    def stream(chosen):
        local.stream = chosen.name
        yield
        del local.stream

    def pin_memory(tensor):
        note("pin", tensor.tolist())
        return tensor.clone()

    def to(tensor, device, non_blocking=False):
        note("copy", tensor.tolist(), local.stream, non_blocking)
        local.copied = tensor.tolist()
        return tensor.clone()

    backend = types.SimpleNamespace(
        Stream=Stream,
        stream=stream,
        current_stream=lambda device: Stream(device, "current"),
        current_device=lambda: 3,
        set_device=lambda index: note("device", index),
    )
    monkeypatch.setattr(transfer, "_backend", lambda kind: backend)
    monkeypatch.setattr(torch.Tensor, "pin_memory", pin_memory)
    monkeypatch.setattr(torch.Tensor, "to", to)
    monkeypatch.setattr(torch.Tensor, "record_stream", lambda t, s: note("used by", s.name))
    monkeypatch.setattr(fl.Loader, "_ready", lambda loader, state: True)
    return noted


def test_threads_copy_the_next_two_batches_while_the_caller_has_this_one(calls):
    with DataLoader(PIPELINE, workers=0, device="meta") as loader:
        assert next(iter(loader)).tolist() == [0, 1]
    assert loader.state.cursor == 2
    on_threads = [call[:-1] for call in calls if not call[-1] and call[0] != "device"]
    assert sorted(on_threads, key=lambda call: call[1]) == [
        call
        for batch in ([0, 1], [2, 3], [4, 5])
        for call in (("pin", batch), ("copy", batch, "side", True), ("record", batch))
    ]
    assert [call[:-1] for call in calls if call[-1]] == [
        ("current waits", [0, 1]),
        ("used by", "current"),
    ]


def test_batches_come_in_order_though_the_second_is_pinned_first(calls, monkeypatch):
    second_is_pinned = threading.Event()

    def pin_memory(tensor):
        if tensor[0] == 0:
            assert second_is_pinned.wait(60), "One batch must not wait for another."
        second_is_pinned.set()
        return tensor.clone()

    monkeypatch.setattr(torch.Tensor, "pin_memory", pin_memory)
    with DataLoader(PIPELINE, workers=0, device="meta") as loader:
        found = [batch.tolist() for batch in loader]
    assert found == [[0, 1], [2, 3], [4, 5], [6, 7]]
    assert [call[1] for call in calls if call[0] == "current waits"] == found


def test_pinning_alone_uses_the_callers_device_and_copies_nothing(calls):
    with DataLoader(PIPELINE, workers=0, pin_memory=True) as loader:
        assert [batch.tolist() for batch in loader] == [[0, 1], [2, 3], [4, 5], [6, 7]]
    assert calls[0] == ("device", 3, False) and ("pin", [0, 1], False) in calls
    assert {call[0] for call in calls} == {"device", "pin"}


def test_a_batch_that_is_not_ready_is_not_waited_for(calls, monkeypatch):
    monkeypatch.setattr(fl.Loader, "_ready", lambda loader, state: False)
    with DataLoader(PIPELINE, workers=0, device="meta") as loader:
        next(iter(loader))
    assert [call[1] for call in calls if call[0] == "pin"] == [[0, 1]]


def test_the_batch_copied_ahead_is_dropped_when_the_place_changes(calls):
    with DataLoader(PIPELINE, workers=0, device="meta") as loader:
        assert next(iter(loader)).tolist() == next(iter(loader)).tolist() == [0, 1]
        loader.load_state_dict(PIPELINE.skip(PIPELINE.init(), 3))
        assert [batch.tolist() for batch in loader] == [[6, 7]]


def test_real_workers_let_the_copy_run_ahead_into_the_next_epoch(calls, monkeypatch):
    def once_ready(loader, state):
        while not READY(loader, state):
            time.sleep(0.01)
        return True

    monkeypatch.setattr(fl.Loader, "_ready", once_ready)
    with DataLoader(PIPELINE, workers=1, device="meta") as loader:
        found = [batch.tolist() for _ in range(2) for batch in loader]
    assert found == [[0, 1], [2, 3], [4, 5], [6, 7]] * 2
    assert sorted(call[1] for call in calls if call[0] == "copy") == sorted(found + found[:2])


def test_a_failure_met_ahead_is_raised_at_its_own_step(calls):
    pipeline = fl.source([1, 0]).map(lambda n: 4 // n).batch(1)
    with DataLoader(pipeline, workers=0, device="meta") as loader:
        batches = iter(loader)
        assert next(batches).tolist() == [4]
        with pytest.raises(fl.SampleError, match="record 1"):
            next(batches)
    assert loader.state.cursor == 1
