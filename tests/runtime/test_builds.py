"""`Builds` makes each build once, and holds only those that were used last."""

import pickle
import weakref

import pytest

from tilewright.runtime.builds import Builds


class Build:
    def __init__(self, sizes=()):
        self.sizes = sizes


def test_the_build_that_was_used_least_recently_is_freed():
    builds = Builds(2)
    held = {key: weakref.ref(builds.get(key, Build)) for key in "abac"}
    assert [key for key, build in held.items() if build()] == ["a", "c"]
    assert builds.find("a") is held["a"]() and builds.find("b") is None


def test_builds_of_one_key_are_told_apart_by_the_inputs_that_they_serve():
    def get(key, size):
        return builds.get(key, lambda: Build(range(size, 2 * size)), lambda b: size in b.sizes)

    builds = Builds(4)
    small, large = get("float32", 2), get("float32", 8)
    assert (get("float32", 3), get("float32", 15)) == (small, large)
    assert get("int8", 3) is not small


def test_neither_a_failure_nor_a_pickle_holds_a_build():
    builds = Builds(1)
    first = builds.get("a", Build)
    with pytest.raises(ZeroDivisionError):
        builds.get("b", lambda: 1 / 0)
    assert builds.items() == [("a", first)]
    assert pickle.loads(pickle.dumps(builds)).items() == []
