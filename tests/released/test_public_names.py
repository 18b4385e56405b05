"""What users see of a public name: its module in tracebacks and pickles, and its docstring."""

import inspect
import io
import pickle

import pytest

import dagwatch
from tests.released.interface import MODULES, PACKAGES, public_members, public_names
from tests.released.values import describe_value

CLASSES_AND_FUNCTIONS = {name: value for name, value in public_names().items() if callable(value)}


def defined_in(module):
    return {
        name: value
        for name, value in CLASSES_AND_FUNCTIONS.items()
        if name.rpartition(".")[0] == module
    }


@pytest.mark.parametrize("module", MODULES)
def test_a_public_class_or_function_goes_by_its_public_name(module):
    own_names = {
        name: f"{value.__module__}.{value.__qualname__}"
        for name, value in defined_in(module).items()
    }
    assert own_names
    assert {name: own for name, own in own_names.items() if own != name} == {}


@pytest.mark.parametrize("module", [each for each in MODULES if each.startswith("dagwatch")])
def test_every_public_class_function_method_and_property_has_a_docstring(module):
    documented = defined_in(module)
    for name, value in defined_in(module).items():
        for member in public_members(value) if inspect.isclass(value) else ():
            attribute = getattr(value, member, None)
            is_code = inspect.isroutine(attribute) or isinstance(attribute, property)
            if is_code and not member.startswith("_"):
                documented[f"{name}.{member}"] = attribute
    missing = [name for name, value in documented.items() if not has_docstring(value)]
    assert not missing, "\n".join(["These have no docstring:", *missing])


def has_docstring(value):
    text = (value.__doc__ or "").strip()
    # A dataclass that has none is given its signature as one.
    is_signature = inspect.isclass(value) and text.startswith(f"{value.__name__}(")
    return bool(text) and not is_signature


def test_every_public_value_has_a_sample(samples):
    """A new class needs a sample in `values.py`, or else a place in this list."""
    not_values = {
        "Admin",
        "Audit",
        "CheckpointConsumer",
        "CheckpointStore",
        "Client",
        "Collector",
        "NamespaceWatch",
        "OAuth2",
        "Producer",
        "QueueConsumer",
        "Receipt",
        "Simulator",
        "StreamConsumer",
        "Transaction",
        "Watch",
    }
    classes = [value for value in CLASSES_AND_FUNCTIONS.values() if inspect.isclass(value)]
    sampled = [type(value) for value in samples.values()]
    assert {cls.__name__ for cls in classes if cls not in sampled} == not_values


class RecordingUnpickler(pickle.Unpickler):
    """Notes the module of each class and function that a pickle names."""

    def __init__(self, data):
        super().__init__(io.BytesIO(data))
        self.modules = set()

    def find_class(self, module, name):
        self.modules.add(module)
        return super().find_class(module, name)


@pytest.mark.parametrize("protocol", [2, pickle.HIGHEST_PROTOCOL])
@pytest.mark.parametrize("messages", [False, True], ids=["other values", "messages"])
def test_a_new_pickle_round_trips_and_names_only_public_modules(samples, messages, protocol):
    private = {}
    for name, value in samples.items():
        if isinstance(value, dagwatch.Message) == messages:
            unpickler = RecordingUnpickler(pickle.dumps(value, protocol))
            loaded = unpickler.load()
            assert type(loaded) is type(value)
            assert describe_value(loaded) == describe_value(value)
            ours = {each for each in unpickler.modules if each.startswith(PACKAGES)}
            if ours - set(MODULES):
                private[name] = sorted(ours - set(MODULES))
    assert private == {}
