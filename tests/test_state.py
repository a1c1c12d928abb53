import dataclasses
import json
import pickle

import numpy as np
import pytest

import functional_loader as fl

STATE = fl.State(2**64 - 1, 3, 640, (("/web", (9, 1, 2, 0)), ("mix", (7,))), 12345)
STORED = {
    "format": 1,
    "seed": 2**64 - 1,
    "epoch": 3,
    "cursor": 640,
    "carry": {"/web": [9, 1, 2, 0], "mix": [7]},
    "fingerprint": 12345,
}


def test_a_state_is_stored_as_plain_json():
    assert json.loads(json.dumps(STATE.to_dict())) == STATE.to_dict() == STORED
    assert fl.State.from_dict(STORED) == STATE


def test_a_state_is_a_frozen_value():
    assert {STATE: "found"}[pickle.loads(pickle.dumps(STATE))] == "found"
    with pytest.raises(dataclasses.FrozenInstanceError):
        STATE.cursor = 0


@pytest.mark.parametrize(
    "change",
    [
        {"cursor": np.int64(640), "epoch": np.array(3)},
        {"carry": {"mix": (np.uint32(7),), "/web": [9, 1, 2, 0]}},
        {"carry": [["mix", [7]], ["/web", [9, 1, 2, 0]]]},
    ],
)
def test_what_checkpoint_libraries_hand_back_is_read(change):
    state = fl.State.from_dict(STORED | change)
    assert state == STATE
    assert json.dumps(state.to_dict()) == json.dumps(STORED)


@pytest.mark.parametrize(
    ("data", "why"),
    [
        (json.dumps(STORED), "it is a str"),
        ({}, "has no 'carry'"),
        (STORED | {"step": 1}, "unknown key 'step'"),
        (STORED | {"format": 0}, "no format 0"),
        *[(STORED | {"cursor": bad}, "'cursor' is") for bad in (-1, 1.0, "1", True, None, 2**64)],
        (STORED | {"carry": None}, "'carry' is a NoneType"),
        (STORED | {"carry": [1]}, "pairs"),
        (STORED | {"carry": [["mix", [1]], ["mix", [2]]]}, "distinct names"),
        (STORED | {"carry": {"mix": 7}}, "entry 'mix'"),
        (STORED | {"carry": {"mix": [0.5]}}, "'mix' is 0.5"),
    ],
)
def test_corruption_is_named(data, why):
    with pytest.raises(fl.StateError, match=f"corrupt: .*{why}"):
        fl.State.from_dict(data)


def test_a_newer_format_is_named_whatever_its_keys():
    with pytest.raises(fl.StateError, match=r"newer format 2.*Upgrade"):
        fl.State.from_dict({"format": 2, "other": "keys"})


def test_weights_that_only_some_hosts_were_given_do_not_merge():
    parts = {name: fl.source(range(8)).shuffle(lanes=2) for name in "ab"}
    hosts = [fl.mix(parts, {"a": 1, "b": 1}).batch(2).shard(index, 2) for index in range(2)]
    states = [hosts[0].init(), hosts[1].reweigh(hosts[1].init(), {"a": 1, "b": 0})]
    with pytest.raises(fl.StateError, match="differ in 'weights'"):
        fl.State.merge(states)
