"""The walk finds what an object holds without running any of its code."""

import functools
import types

import numpy as np

from mprunner.serialize import overlaps, walk
from mprunner.serialize.walk import Way

SCALE = 2


class Guarded(list):
    __slots__ = ("__dict__", "empty", "filled")

    def __getattr__(self, name):
        raise AssertionError(name)


def test_children_are_items_then_fields_then_slots():
    held = Guarded(["item"])
    held.field, held.filled = "field", "slot"
    assert walk.children(held) == [
        ((Way.ITEM, 0), "item"),
        ((Way.FIELD, "field"), "field"),
        ((Way.SLOT, "filled"), "slot"),
        ((Way.ATTRIBUTE, "__class__"), Guarded),
    ]
    assert walk.attributes_of(held) == {"field": "field", "filled": "slot"}


def test_each_path_leads_back_to_its_value_and_can_be_written():
    noise = types.SimpleNamespace(state=(0, "old"))
    root = functools.partial(lambda obs, more: noise, more=[])
    parts = list(walk.walk(root))
    assert all(walk.get(root, part.path) is part.value for part in parts)
    (path,) = [part.path for part in parts if part.value == "old"]
    assert walk.name_of(path) == "noise.state[1]"
    walk.put(root, path, "new")
    assert noise.state == (0, "new")


def test_the_scan_of_bytecode_covers_inner_functions():
    def outer(agent):
        count = 0

        def inner():
            nonlocal count
            count = agent.step() * SCALE

    assert walk.names_in(outer.__code__) == (("SCALE",), ("step",), ("count",), (), ())


def test_arrays_overlap_directly_or_through_another():
    flat = np.zeros(10)
    views = {"left": flat[:3], "middle": flat[5:1:-1], "right": flat[5:7], "beside": flat[7:]}
    found = overlaps.groups((*overlaps.bounds(view), name) for name, view in views.items())
    assert [(group.items, group.stop - group.start) for group in found] == [
        (["left", "middle", "right"], 56),
        (["beside"], 24),
    ]
