"""`dagwatch watch` with an admin URL, printing lines."""

import json

import pytest

import broker_sim
from tests.support.command_line import run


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
            output = await run(
                f"watch t --once --json --url {sim.url} --admin-url {other.admin_url}"
            )
    layout, failure = map(json.loads, output.splitlines())
    assert (layout["event"], failure["event"]) == ("layout", "stats_unavailable")
    assert other.admin_url in failure["cause"]


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        ("s", "give --admin-url"),
        ("--interval 5", "give --admin-url"),
        ("--interval nan", "from 0 to 3600 seconds"),
        ("--admin-url nonsense", "--admin-url"),
    ],
)
async def test_a_mistake_is_a_usage_error(sim, arguments, error):
    assert error in await run(f"watch t {arguments} --url {sim.url}", 2)
