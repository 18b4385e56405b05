"""Describes the public interface of the dagwatch that is imported, as plain data.

A description maps the name of each thing to facts about it:

    "dagwatch.open_client": {"kind": "function", "async": false}
    "dagwatch.open_client(keepalive)": {"by_keyword": true, "default": 10}
    "$ broker-sim --port": {"kind": "option", "default": 6650, ...}

The facts are chosen so that a compatible change only adds to them, which is what `compare` checks.
They leave out what no caller depends on: private base classes, the module that defines a class,
help texts, and annotations other than the choices of a `Literal`.
"""

import dataclasses
import http.client
import importlib
import inspect
import pkgutil
import tomllib
from pathlib import Path
from types import SimpleNamespace
from typing import Literal, get_args, get_origin
from urllib.parse import urlsplit

import click
import prometheus_client
from _pytest.fixtures import getfixturemarker
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader

import broker_sim
import dagwatch

PACKAGES = ("dagwatch", "broker_sim")
MODULES = (
    "dagwatch",
    "dagwatch.aio",
    "dagwatch.blocking",
    "dagwatch.otel",
    "dagwatch.prometheus",
    "dagwatch.testing",
    "broker_sim",
    "broker_sim.blocking",
)

# Only the library makes these, so their constructors are free to change.
MADE_BY_THE_LIBRARY = {
    "Admin",
    "Checkpoint",
    "CheckpointConsumer",
    "Client",
    "Layout",
    "Message",
    "MessageId",
    "NamespaceWatch",
    "Producer",
    "QueueConsumer",
    "Receipt",
    "Segment",
    "Simulator",
    "StreamConsumer",
    "Watch",
}

# The methods behind `with`, `for` and their async forms.
_SPECIAL_METHODS = {
    "__aenter__",
    "__aexit__",
    "__aiter__",
    "__anext__",
    "__enter__",
    "__exit__",
    "__iter__",
    "__next__",
}

# The requests and their bodies, which are sent in this order to one simulator.
_ADMIN_REQUESTS = {
    "PUT namespaces/t/n": None,
    "POST namespaces/t/n/deduplication": "true",
    "PUT scalable/t/n/orders?numInitialSegments=2": '{"team": "pay"}',
    "GET scalable/t/n?property=team=pay": None,
    "GET scalable/t/n/orders": None,
    "POST scalable/t/n/orders/split/0": None,
    "POST scalable/t/n/orders/merge/2/3": None,
    "POST scalable/t/n/orders/rebucket/1?bucketCount=8": None,
    "PUT scalable/t/n/orders/subscriptions/billing?type=QUEUE": None,
    "GET scalable/t/n/orders/stats": None,
    "GET scalable/t/n/orders/segments/0/stats": None,
    "DELETE scalable/t/n/orders/subscriptions/billing": None,
    "PUT namespaces/t/n/unload": None,
    "DELETE scalable/t/n/orders?force=true": None,
    "PUT persistent/t/n/plain": None,
    "DELETE persistent/t/n/plain": None,
    "PUT persistent/t/n/parted/partitions": "2",
    "GET persistent/t/n/parted/partitions": None,
    "DELETE persistent/t/n/parted/partitions": None,
    "PUT persistent/t/n/old/partitions": "2",
    "POST scalable/t/n/old/migrate": None,
}


def describe_interface():
    """Describe the modules, the commands, the pytest plugin, the metrics and the admin routes."""
    pyproject = Path(dagwatch.__file__).parents[1] / "pyproject.toml"
    project = tomllib.loads(pyproject.read_text(encoding="utf-8"))["project"]
    described = {}
    for name, value in public_names().items():
        described.update(describe_name(name, value))
    for name, target in project["scripts"].items():
        described.update(describe_command(name, pkgutil.resolve_name(target)))
    for name, target in project["entry-points"]["pytest11"].items():
        described.update(_describe_pytest_plugin(name, pkgutil.resolve_name(target)))
    described.update(_describe_metrics())
    described.update(_describe_admin_routes())
    return described


def public_names():
    """Everything in the `__all__` of a public module, by its full name."""
    return {
        f"{module.__name__}.{name}": getattr(module, name)
        for module in map(importlib.import_module, MODULES)
        for name in sorted(module.__all__)
    }


def public_members(cls):
    """The public members of a class, with those that it inherits from a class of ours."""
    inherited = {name for base in cls.__mro__[1:] if _is_ours(base) for name in vars(base)}
    fields = [field.name for field in _fields(cls)]
    return {
        name: inspect.getattr_static(cls, name, None)
        for name in sorted({*vars(cls), *inherited, *fields})
        if not name.startswith("_") or name in _SPECIAL_METHODS
    }


def describe_name(name, value):
    """Yield the name and facts of a value, and then those of its members and arguments."""
    if inspect.isclass(value):
        yield from _describe_class(name, value)
    elif callable(value):
        yield name, {"kind": "function", "async": inspect.iscoroutinefunction(value)}
        yield from _describe_arguments(name, value)
    else:
        yield name, {"kind": "module" if inspect.ismodule(value) else type(value).__name__}


def _describe_class(name, cls):
    facts = {"kind": "class", "bases": _public_bases(cls)}
    if cls.__hash__ is not None:
        facts["hashable"] = True
    if cls.__eq__ is not object.__eq__:
        facts["compares_by_value"] = True
    if dataclasses.is_dataclass(cls):
        facts |= {"dataclass": True, "frozen": cls.__dataclass_params__.frozen}
    yield name, facts
    if cls.__name__ not in MADE_BY_THE_LIBRARY and inspect.isfunction(cls.__init__):
        yield from _describe_arguments(name, cls.__init__, skip=1)
    for member_name, member in public_members(cls).items():
        yield from _describe_member(f"{name}.{member_name}", cls, member_name, member)


def _describe_member(name, cls, member_name, member):
    if member_name in {field.name for field in _fields(cls)}:
        yield name, {"kind": "attribute", "dataclass_field": True}
    elif callable(function := getattr(cls, member_name)):
        needs_instance = not isinstance(member, classmethod | staticmethod)
        kind = "method" if needs_instance else "class method"
        yield name, {"kind": kind, "async": inspect.iscoroutinefunction(function)}
        if member_name not in _SPECIAL_METHODS:
            yield from _describe_arguments(name, function, skip=int(needs_instance))
    elif hasattr(member, "__get__"):
        # A caller who reads it cannot tell a property from a slot.
        yield name, {"kind": "attribute"}
    else:
        yield name, {"kind": "attribute", "value": _plain(member)}


def _describe_arguments(name, function, skip=0):
    arguments = list(inspect.signature(function).parameters.values())[skip:]
    for position, argument in enumerate(arguments):
        facts = {}
        if argument.kind is argument.VAR_KEYWORD:
            yield f"{name}(**)", facts
            continue
        if argument.kind is argument.VAR_POSITIONAL:
            yield f"{name}(*)", {"position": position}
            continue
        if argument.kind is not argument.KEYWORD_ONLY:
            facts["position"] = position
        if argument.kind is not argument.POSITIONAL_ONLY:
            facts["by_keyword"] = True
        if argument.default is argument.empty:
            facts["required"] = True
        else:
            facts["default"] = _plain(argument.default)
        if choices := sorted(_literal_choices(argument.annotation)):
            facts["choices"] = choices
        yield f"{name}({argument.name})", facts


def _literal_choices(annotation):
    if get_origin(annotation) is Literal:
        return set(get_args(annotation))
    return {choice for part in get_args(annotation) for choice in _literal_choices(part)}


def _public_bases(cls):
    ours = [name for name, value in public_names().items() if value in cls.__mro__[1:]]
    others = [
        f"{base.__module__}.{base.__name__}"
        for base in cls.__mro__[1:-1]
        if not _is_ours(base) and base.__module__ not in ("abc", "typing")
    ]
    return sorted(ours + others)


def _is_ours(cls):
    return cls.__module__.partition(".")[0] in PACKAGES


def _fields(cls):
    return dataclasses.fields(cls) if dataclasses.is_dataclass(cls) else ()


def _plain(default):
    """A default in a form that JSON holds. It is never a list, since a list may grow."""
    if default is None or isinstance(default, bool | int | float | str):
        return default
    if dataclasses.is_dataclass(default):
        compared = [field.name for field in _fields(default) if field.compare]
        return {"kind": type(default).__name__} | {n: _plain(getattr(default, n)) for n in compared}
    return repr(default)


def describe_command(name, command, parent=None, prefix="$"):
    """Yield the name and facts of a click command, its parameters and its sub-commands."""
    context = click.Context(command, parent, name, **command.context_settings)
    path = f"{prefix} {name}"
    yield path, {"kind": "command"}
    parameters = command.get_params(context)
    arguments = [each for each in parameters if isinstance(each, click.Argument)]
    for position, argument in enumerate(arguments):
        facts = {"kind": "argument", "position": position}
        yield f"{path} {argument.name.upper()}", facts | _parameter_facts(argument)
    for option in (each for each in parameters if isinstance(each, click.Option)):
        spellings = sorted(option.opts + option.secondary_opts)
        facts = {"kind": "flag" if option.is_flag else "option", "spellings": spellings}
        for long_name in [each for each in spellings if each.startswith("--")] or spellings:
            yield f"{path} {long_name}", facts | _parameter_facts(option)
    if isinstance(command, click.Group):
        for child in command.list_commands(context):
            yield from describe_command(child, command.get_command(context, child), context, path)


def _parameter_facts(parameter):
    info = parameter.to_info_dict()
    if info.get("is_flag"):
        facts = {"default": bool(info["default"])}
    else:
        facts = {"values": info["nargs"]} | _type_facts(info["type"])
        facts |= {"required": True} if info["required"] else {"default": _plain(info["default"])}
    if info["multiple"]:
        facts["repeatable"] = True
    if variables := info["envvar"]:
        facts["environment"] = [variables] if isinstance(variables, str) else list(variables)
    return facts


def _type_facts(info):
    if "choices" in info:
        return {"choices": sorted(info["choices"])}
    kind = info["name"].removesuffix(" range")
    if kind not in ("integer", "float"):
        return {"type": "text"}  # to the user, whichever class parses it
    return {"type": kind, "lowest": info.get("min"), "highest": info.get("max")}


def _describe_pytest_plugin(name, plugin):
    yield f"pytest plugin {name}", {}
    for attribute, value in vars(plugin).items():
        if fixture := getfixturemarker(value):
            is_async = inspect.isasyncgenfunction(inspect.unwrap(value))
            facts = {"scope": fixture.scope, "autouse": fixture.autouse, "async": is_async}
            yield f"pytest fixture {fixture.name or attribute}", facts
    lines = []
    plugin.pytest_configure(SimpleNamespace(addinivalue_line=lambda _, line: lines.append(line)))
    for line in lines:
        yield f"pytest marker {line.partition('(')[0]}", {}


def _describe_metrics():
    """Export the metrics of a client that has sent and received, so that each has a sample."""
    described = {}

    async def scenario(sim):
        registry, reader = prometheus_client.CollectorRegistry(), InMemoryMetricReader()
        provider = MeterProvider([reader], shutdown_on_exit=False)
        async with (
            dagwatch.open_client(sim.url) as client,
            client.open_producer("orders", create=True) as producer,
            client.open_queue_consumer("orders", "billing") as consumer,
        ):
            registry.register(dagwatch.prometheus.Collector(client))
            dagwatch.otel.observe(client, meter_provider=provider)
            await producer.send(b"paid")
            consumer.ack(await consumer.receive())
            described.update(_describe_prometheus(registry))
            described.update(_describe_opentelemetry(reader))

    broker_sim.simulate(scenario)
    return described


def _describe_prometheus(registry):
    for family in registry.collect():
        facts = {"kind": family.type, "unit": family.unit}
        labels = _label_facts([sample.labels for sample in family.samples])
        suffix = "_total" if family.type == "counter" else ""
        yield f"Prometheus metric {family.name}{suffix}", facts | labels


def _describe_opentelemetry(reader):
    [resource] = reader.get_metrics_data().resource_metrics
    [scope] = resource.scope_metrics
    for metric in scope.metrics:
        kind = "counter" if getattr(metric.data, "is_monotonic", False) else "gauge"
        facts = {"kind": kind, "unit": metric.unit, "meter": scope.scope.name}
        labels = _label_facts([point.attributes for point in metric.data.data_points])
        yield f"OpenTelemetry metric {metric.name}", facts | labels


def _label_facts(samples):
    return {
        # As one text and not a list, because a new label changes the identity of every series.
        "labels": ", ".join(sorted({label for labels in samples for label in labels})),
        "sources": sorted({labels["source"] for labels in samples}),
    }


def _describe_admin_routes():
    with broker_sim.blocking.open_simulator() as sim:
        for request, body in _ADMIN_REQUESTS.items():
            method, path = request.split()
            connection = http.client.HTTPConnection(urlsplit(sim.admin_url).netloc, timeout=60)
            connection.request(
                method, f"/admin/v2/{path}", body, {"Content-Type": "application/json"}
            )
            with connection.getresponse() as response:
                status = response.status
            connection.close()
            yield f"simulator route {method} /admin/v2/{path}", {"status": status}
