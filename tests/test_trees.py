import threading
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from functional_loader._util import trees


class Pair(NamedTuple):
    left: object
    right: object


@dataclass(frozen=True, slots=True)
class Box:
    content: object


def test_leaves_have_paths_and_go_back_into_their_structure():
    tree = {"a": Pair(1, Box([2])), "b": (3, None)}
    paths = {"a.left": 1, "a.right.content": [2], "b.0": 3, "b.1": None}
    assert dict(trees.leaves(tree)) == paths
    assert trees.with_leaves(tree, "wxyz") == {"a": Pair("w", Box("x")), "b": ("y", "z")}


def test_a_fresh_copy_shares_nothing_that_can_be_edited():
    inner, array = [1], np.zeros(2)
    copy = trees.fresh({"a": [inner], "b": Box(array), "c": np.array([inner, None], object)})
    inner.append(2)
    array += 1
    assert copy["a"] == [[1]]
    assert copy["b"].content.tolist() == [0, 0]
    assert copy["c"][0] == [1]


def test_what_cannot_be_copied_is_handed_on():
    lock = threading.Lock()
    assert trees.fresh({"lock": lock})["lock"] is lock


class Holder:
    def __init__(self, **attributes):
        vars(self).update(attributes)


def test_an_object_of_plain_values_is_copied():
    original = Holder(tags=["a"])
    trees.fresh(original).tags.append("b")
    assert original.tags == ["a"]


def test_an_object_with_a_handle_is_copied_only_if_it_holds_an_array():
    client, sample = Holder(lock=threading.Lock()), Holder(lock=threading.Lock(), x=np.zeros(2))
    assert trees.fresh(client) is client
    copy = trees.fresh(sample)
    copy.x += 1
    assert sample.x.tolist() == [0, 0] and copy.lock is sample.lock


def test_an_object_within_another_is_copied_with_it_even_if_it_has_a_handle():
    original = Holder(inner=Holder(lock=threading.Lock(), tags=[]), x=np.zeros(2))
    trees.fresh(original).inner.tags.append("a")
    assert original.inner.tags == []


def test_an_object_that_cleans_up_after_itself_is_not_copied():
    class Temporary(Holder):
        def __del__(self):
            self.removed.append(True)

    original = Temporary(removed=[])
    assert trees.fresh(original) is original


def test_an_object_with_a_list_that_holds_itself_is_copied():
    original = Holder(x=np.zeros(1), cycle=[])
    original.cycle.append(original.cycle)
    trees.fresh(original).x += 1
    assert original.x.tolist() == [0]
