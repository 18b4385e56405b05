"""`dagwatch watch` with an admin URL, printing lines."""

import json
import sys

import pytest

import broker_sim
from tests.support.command_line import invoke, run


@pytest.fixture
async def sim():
    async with broker_sim.open_simulator() as sim:
        sim.create("t")
        sim.append("t", 0, [b"x"])
        await run(f"subscriptions create t s --admin-url {sim.admin_url}")
        yield sim


async def test_rates_follow_the_layout(sim):
    command = f"watch t --once --interval 0.01 --url {sim.url} --admin-url {sim.admin_url}"
    layout, stats = map(json.loads, (await run(f"{command} --json")).splitlines())
    assert (layout["event"], stats["event"], stats["topic"]) == ("layout", "stats", layout["topic"])
    backlogs = {"s": {"backlog": 1, "backlog_per_second": 0}}
    assert stats["segments"] == [
        {"id": 0, "bytes_per_second": 0, "messages_per_second": 0, "subscriptions": backlogs}
    ]
    assert (await run(command)).endswith(
        "Z in: 0 B/s\n  s: backlog 1\n  segment 0: in 0 B/s, backlog 1 (0/s)\n"
    )


async def test_a_url_in_the_environment_adds_nothing_to_the_one_line_of_a_script(sim):
    for url in (sim.admin_url, "nonsense"):
        output = await run(f"watch t --once --url {sim.url}", DAGWATCH_ADMIN_URL=url)
        assert output == "epoch 0: 0[0000-ffff]\n"


async def test_the_layout_is_shown_without_the_admin_service(sim):
    async with broker_sim.open_simulator() as other:
        with other.outage():
            done = await invoke(
                f"watch t --once --json --url {sim.url} --admin-url {other.admin_url}", 1
            )
    layout, failure = map(json.loads, done.stdout.splitlines())
    assert (layout["event"], failure["event"]) == ("layout", "stats_unavailable")
    assert other.admin_url in failure["cause"]


async def test_one_look_at_a_wrong_subscription_fails(sim):
    error = await run(f"watch t z --once --url {sim.url} --admin-url {sim.admin_url}", 1)
    assert error.endswith("has no subscription 'z'; it has 's'\n")


@pytest.fixture
def first_poller(monkeypatch):
    """Ends a watch before it dials, and keeps its poller and what was sent while making that."""
    made = []

    async def only_make_the_poller(_cluster, _topic, make_poller, *_, **__):
        made.append(make_poller(made.append))

    monkeypatch.setattr(
        sys.modules["dagwatch._cli.monitoring.watch"], "_watch", only_make_the_poller
    )
    return made


async def test_a_script_that_follows_layouts_gets_no_rates_unasked(sim, first_poller):
    await run(f"watch t --json --url {sim.url}", DAGWATCH_ADMIN_URL=sim.admin_url)
    assert first_poller == [None]


async def test_a_plaintext_admin_url_in_the_environment_does_not_end_an_encrypted_watch(
    sim, first_poller, monkeypatch
):
    monkeypatch.setattr("click.testing._NamedTextIOWrapper.isatty", lambda _: True, raising=False)
    url = sim.pulsar_url.replace("pulsar:", "pulsar+ssl:")
    await run(f"watch t --url {url}", DAGWATCH_ADMIN_URL=sim.admin_url)
    unavailable, poller = first_poller
    assert "is not encrypted" in unavailable.cause
    assert poller is None


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        ("s", "give --admin-url"),
        ("s --once --interval 0", "--interval 0 shows no backlog"),
        ("--interval 5", "give --admin-url"),
        ("--interval nan", "from 0 to 3600 seconds"),
        ("--admin-url nonsense", "--admin-url"),
    ],
)
async def test_a_mistake_is_a_usage_error(sim, arguments, error):
    assert error in await run(f"watch t {arguments} --url {sim.url}", 2)
