import os
import re

import pytest

import broker_sim
import dagwatch
from dagwatch._protocol import default_names
from dagwatch._protocol.default_names import default_name


@pytest.mark.parametrize(
    ("host", "part"),
    [
        ("web-3", "web-3"),
        ("web-3.eu.example.com", "web-3"),
        ("10.0.0.7", "10-0-0-7"),
        ("Zoë's Mac/Book;100%\n", "Zo-s-Mac-Book-100"),
        ("--help", "help"),
        ("\udcff", "unknown"),
        ("", "unknown"),
        ("x" * 255, "x" * 63),
    ],
)
def test_any_host_gives_a_name_that_needs_no_quoting(monkeypatch, host, part):
    monkeypatch.setattr(default_names.platform, "node", lambda: host)
    assert re.fullmatch(f"{part}-{os.getpid()}-[0-9a-f]{{16}}", default_name())


def test_a_prefix_keeps_the_host_out_and_the_name_unique(monkeypatch):
    monkeypatch.setenv("DAGWATCH_NAME_PREFIX", "billing/eu")
    assert re.fullmatch("billing-eu-[0-9a-f]{16}", default_name())


def test_each_name_is_new_and_has_the_pid_of_that_moment_as_after_a_fork(monkeypatch):
    assert default_name() != default_name()
    with monkeypatch.context() as patch:
        patch.setattr(os, "getpid", lambda: 4121)
        name = default_name()
    assert name.split("-")[-2] == "4121"


def test_a_seed_gives_the_same_name_on_every_host(monkeypatch):
    names = []

    async def scenario(sim):
        async with (
            dagwatch.open_client(sim.url) as client,
            client.open_queue_consumer("t", "s", create=True) as consumer,
            client.open_producer("t") as producer,
        ):
            await producer.send(b"x")
            names.append((await consumer.receive()).producer_name)

    for host in ("a", "b"):
        monkeypatch.setattr(default_names.platform, "node", lambda host=host: host)
        broker_sim.simulate(scenario, seeds=[1])
    assert names[0] == names[1]
