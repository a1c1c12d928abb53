import collections
import dataclasses
from unittest import mock

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import PackedSequence, pack_sequence

import functional_loader as fl
from functional_loader.torch import DataLoader


def through(batch, **options):
    """What the adapter makes of this very batch. A pipeline would hand it a copy."""
    step = fl.Loader._step
    with mock.patch.object(fl.Loader, "_step", lambda *args: (batch, step(*args)[1])):
        return next(iter(DataLoader(fl.source(range(2)).batch(2), workers=0, **options)))


@pytest.mark.parametrize(
    "name",
    ["bool", "uint8", "uint16", "uint32", "int32", "int64", "float16", "float64", "complex64"],
)
def test_a_tensor_is_a_view_on_the_batch(name):
    array = np.arange(6).reshape(2, 3).astype(name)
    tensor = through(array)
    assert tensor.dtype == getattr(torch, name)
    assert (tensor.tolist(), tensor.data_ptr()) == (array.tolist(), array.ctypes.data)


@pytest.mark.parametrize(
    "array",
    [
        np.arange(6)[::-1],
        np.arange(6, dtype=">i4"),
        np.arange(6, dtype=np.ulonglong),
        np.frombuffer(bytes(range(6)), np.uint8),
        np.broadcast_to(np.arange(3), (2, 3)),
        np.array([(1, 2), (3, 4)], "i1,i4")["f1"],
        np.float32(2.5),
        np.empty((2, 0)),
    ],
)
def test_arrays_that_torch_cannot_view_still_become_tensors(array):
    tensor = through(array)
    assert isinstance(tensor, torch.Tensor)
    assert tensor.tolist() == array.tolist()


@pytest.mark.parametrize(
    "value",
    [np.array(["a"]), np.array(["2020-01-01"], "M8[D]"), np.array([None]), None, "a", b"a", 3],
)
def test_what_is_no_array_of_numbers_stays_as_it_is(value):
    assert through({"x": np.zeros(2), "other": value})["other"] is value


@dataclasses.dataclass(frozen=True)
class Pair:
    left: object
    right: object


def test_containers_keep_their_types():
    ones = np.ones(2)
    own = collections.UserDict(x=ones)
    own.note = "kept"
    batch = through(Pair(fl.Padded((ones, ["a", "b"]), ones), {"ragged": [ones], "own": own}))
    assert (type(batch), type(batch.left), type(batch.left.data)) == (Pair, fl.Padded, tuple)
    assert batch.left.data[1] == ["a", "b"]
    assert (type(batch.right["own"]), batch.right["own"].note) == (collections.UserDict, "kept")
    found = [batch.left.data[0], batch.left.valid, *batch.right["ragged"], batch.right["own"]["x"]]
    assert [type(leaf) for leaf in found] == [torch.Tensor] * 4
    assert own["x"] is ones


def test_device_moves_tensors_and_lets_other_objects_move_themselves():
    packed = pack_sequence([torch.ones(3), torch.ones(2)])
    batch = through({"x": np.ones(2), "packed": packed, "names": ["a"]}, device="meta")
    assert (batch["x"].device.type, batch["names"]) == ("meta", ["a"])
    assert isinstance(batch["packed"], PackedSequence)
    assert (batch["packed"].data.device.type, batch["packed"].batch_sizes.device.type) == (
        "meta",
        "cpu",
    )


def test_the_cpu_as_the_device_copies_nothing():
    array = np.ones(2)
    assert through(array, device="cpu").data_ptr() == array.ctypes.data
