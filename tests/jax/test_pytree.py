import copy
import json
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import functional_loader as fl

NUMBER = st.integers(0, 2**64 - 1)
CARRY = st.dictionaries(st.text(min_size=1), st.lists(NUMBER).map(tuple))
STATES = st.builds(
    fl.State, NUMBER, NUMBER, NUMBER, CARRY.map(lambda c: tuple(sorted(c.items()))), NUMBER
)


def packed_mix(*names):
    parts = {name: fl.source([[n] * n for n in range(1, 9)]).shuffle().pack(8) for name in names}
    return fl.mix(parts, dict.fromkeys(names, 1)).batch(4)


@given(STATES)
@settings(derandomize=True, deadline=None, database=None)
def test_any_state_is_one_uint32_leaf_and_comes_back(state):
    (leaf,), structure = jax.tree.flatten(state)
    assert (leaf.dtype, leaf.ndim) == (np.uint32, 1)
    assert structure == jax.tree.structure(fl.State(0))
    assert jax.tree.unflatten(structure, [leaf]) == state


def test_the_leaf_and_its_key_are_a_fixed_format():
    state = fl.State(2**32 + 1, 2, 3, (("mix", (4, 2**33)),), fingerprint=5)
    ((path, leaf),) = jax.tree_util.tree_leaves_with_path(state)
    assert jax.tree_util.keystr(path) == ".words"
    assert leaf.tolist() == [1, 1, 1, 2, 0, 3, 0, 5, 0, 3, 2, 0x78696D, 4, 0, 0, 2]


def test_a_state_from_jit_has_python_integers_and_steps_on():
    pipeline, traces = packed_mix("a", "b"), []

    @jax.jit
    def through(state):
        traces.append(repr(state))
        return state

    state = pipeline.init(seed=2**63)
    for expected, after in pipeline.iterate(state, steps=5):
        batch, state = pipeline.step(through(state))
        np.testing.assert_array_equal(batch["tokens"], expected["tokens"])
        held = through(state)
        assert held == after == copy.deepcopy(through(state))
        assert (hash(held), repr(held), type(held.cursor)) == (hash(after), repr(after), int)
        assert json.dumps(held.to_dict()) == json.dumps(after.to_dict())
    assert len(traces) == 1


def test_reading_a_field_under_jit_says_what_to_do():
    with pytest.raises(TypeError, match="outside jit"):
        jax.jit(lambda state: state.epoch)(fl.State(0))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda leaf: leaf.astype(np.float32), "is float32"),
        (lambda leaf: np.stack([leaf, leaf]), r"is uint32\[2, "),
        (lambda leaf: leaf[:5], r"is uint32\[5\]"),
        (lambda leaf: leaf[:-1], "truncated"),
        (lambda leaf: np.pad(leaf, (0, 4)), "padded with zeros"),
        (np.zeros_like, "no format 0"),
        (lambda leaf: leaf + 1, "newer format 2"),
    ],
)
def test_a_corrupt_leaf_is_a_state_error(change, message):
    pipeline = packed_mix("a")
    with pytest.raises(fl.StateError, match=message):
        pipeline.step(jax.tree.map(change, pipeline.init()))


def train_state(data):
    params = {"w": jnp.arange(3.0)}
    return {"params": params, "optimizer": optax.adam(0.1).init(params), "data": data}


@pytest.mark.parametrize("abstract", [False, True])
def test_orbax_restores_a_state_inside_the_train_state(tmp_path, abstract):
    pipeline = packed_mix("a", "b")
    state = pipeline.skip(pipeline.init(seed=2**40), 3)
    template = train_state(pipeline.init())
    if abstract:
        template = jax.tree.map(ocp.utils.to_shape_dtype_struct, jax.device_put(template))
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "saved", train_state(state))
        checkpointer.wait_until_finished()
        assert checkpointer.restore(tmp_path / "saved", template)["data"] == state


def test_a_template_lends_a_restored_state_neither_fingerprint_nor_parts(tmp_path):
    shuffled, plain = fl.source(range(9)).shuffle(), fl.source(range(9))
    mixed, wider = packed_mix("a"), packed_mix("a", "b")
    saved = {"one": shuffled.init(), "two": mixed.skip(mixed.init(), 3)}
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "saved", saved)
        checkpointer.wait_until_finished()
        found = checkpointer.restore(tmp_path / "saved", {"one": plain.init(), "two": wider.init()})
    assert found == saved
    assert wider.step(found["two"])[1] == wider.step(saved["two"])[1]
    with pytest.raises(fl.StateMismatch):
        plain.step(found["one"])


def test_orbax_restores_a_state_as_json_beside_the_train_state(tmp_path):
    pipeline = packed_mix("a", "b")
    state = pipeline.skip(pipeline.init(seed=2**64 - 1), 3)
    items = ocp.args.Composite(
        model=ocp.args.StandardSave({"w": jnp.ones(2)}), data=ocp.args.JsonSave(state.to_dict())
    )
    with ocp.CheckpointManager(tmp_path) as manager:
        manager.save(3, args=items)
    with ocp.CheckpointManager(tmp_path) as manager:
        found = manager.restore(3, args=ocp.args.Composite(data=ocp.args.JsonRestore()))
    assert fl.State.from_dict(found["data"]) == state


def test_without_the_import_jit_refuses_a_state():
    script = (
        "import jax, functional_loader as fl\n"
        "try: jax.jit(lambda s: s)(fl.State(1))\n"
        "except TypeError as error: print('functional_loader.state.State' in str(error))\n"
        "import functional_loader.jax\n"
        "print(jax.jit(lambda s: s)(fl.State(1)).seed)"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout.split() == ["True", "1"], done.stderr
