"""Code that travels by value."""

import importlib.util
import pickle
import sys
import types

import cloudpickle
import pytest

from mprunner import MultiProcWrapper
from mprunner.serialize import pickling
from tests.workers.sabotage import Thing

SOURCE = "LIMIT = 3\nclass Gauge:\n    def read(self):\n        return LIMIT\n"


def test_modules_that_no_path_leads_to_reach_a_spawned_worker(tmp_path, monkeypatch):
    (tmp_path / "plugin.py").write_text(SOURCE)
    spec = importlib.util.spec_from_file_location("loaded_from_a_file", tmp_path / "plugin.py")
    modules = [importlib.util.module_from_spec(spec), types.ModuleType("made_at_run_time")]
    for module in modules:
        monkeypatch.setitem(sys.modules, module.__name__, module)
        exec(SOURCE, vars(module))
    with MultiProcWrapper([Thing], start_method="spawn") as wrapper:
        for module in modules:
            gauge, value = wrapper.exec_remote("run", (lambda kind: (kind(), kind().read()), module.Gauge), proc=0)
            module.LIMIT = 4
            assert (type(gauge), value, gauge.read()) == (module.Gauge, 3, 4)
            assert module.__name__ not in cloudpickle.list_registry_pickle_by_value()


def test_local_classes_of_one_name_come_home_as_themselves():
    def define():
        class Jam(Exception):
            pass

        return Jam

    kinds = [define(), define()]
    with MultiProcWrapper([lambda kind=kind: Thing(kind()) for kind in kinds]) as wrapper:
        assert list(map(type, wrapper.exec_remote("get"))) == kinds


def test_importable_code_travels_as_a_name():
    assert pickle.loads(pickling.dumps(Thing)) is Thing
    assert len(pickling.dumps(Thing)) < 100


def test_what_cannot_be_pickled_is_named():
    with pytest.raises(TypeError, match=r"options: expected something that can be pickled.*generator"):
        pickling.ByValue((n for n in ()), "options")
