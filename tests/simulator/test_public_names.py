"""The simulator's public classes and functions go by the names under which users import them."""

import dataclasses
import inspect
import pickle
import subprocess
import sys
import typing

import pytest

import broker_sim
import broker_sim.blocking
from tests.support.processes import ROOT

PUBLIC = [
    (module, name)
    for module in (broker_sim, broker_sim.blocking)
    for name in module.__all__
    if name != "blocking"
]


@pytest.mark.parametrize(("module", "name"), PUBLIC)
def test_a_public_name_has_a_public_module_and_hints_that_resolve(module, name):
    value = getattr(module, name)
    assert (value.__module__, value.__qualname__) == (module.__name__, name)
    assert pickle.loads(pickle.dumps(value)) is value
    assert typing.get_type_hints(value.__init__ if inspect.isclass(value) else value)


def test_a_stored_message_is_a_dataclass_that_pickles_under_its_public_name():
    message = broker_sim.StoredMessage("k", b"v", {"a": "b"}, 3)
    assert list(typing.get_type_hints(type(message))) == list(dataclasses.asdict(message))
    assert b"_simulator" not in pickle.dumps(message)
    assert pickle.loads(pickle.dumps(message)) == message


def test_a_class_that_was_never_imported_by_name_has_its_public_module_too():
    code = """
from broker_sim.blocking import open_simulator
with open_simulator() as sim:
    sim.create("t")
    sim.append("t", 0, [b"v"])
    print(type(sim.messages("t")[0]))
"""
    printed = subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True)
    assert printed == "<class 'broker_sim.StoredMessage'>\n"


def test_both_ways_to_open_a_simulator_show_the_same_options():
    threaded = inspect.signature(broker_sim.blocking.open_simulator)
    assert threaded.parameters == inspect.signature(broker_sim.open_simulator).parameters
