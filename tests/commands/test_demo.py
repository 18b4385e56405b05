import json

import pytest
from click.testing import CliRunner

from dagwatch import StreamConsumer
from dagwatch._cli import main
from dagwatch._cli.demo import Count, Tally
from tests.support.processes import dagwatch


def assert_nothing_lost(done):
    assert (done.returncode, done.stderr) == (0, "")
    *story, count = map(json.loads, done.stdout.splitlines())
    assert count["sent"] >= 1600
    assert (count["lost"], count["out_of_order"], count["reconnects"]) == (0, 0, 2)
    assert count["received"] == count["sent"] + count["duplicated"]
    assert [line["text"] for line in story if line["event"] == "layout"][-1].startswith("epoch 3")


def test_the_demo_loses_nothing_on_its_own_simulator():
    assert_nothing_lost(dagwatch("demo", "--json"))


@pytest.mark.pulsar
def test_the_demo_loses_nothing_on_a_real_broker_and_leaves_no_topic(standalone):
    admin = ["--admin-url", standalone.admin_url]
    assert_nothing_lost(dagwatch("demo", "--json", "--url", standalone.url, *admin))
    assert "dagwatch-demo" not in dagwatch("topics", "list", *admin).stdout


@pytest.mark.parametrize(
    ("comes_late", "verdict"), [(False, " 1 lost"), (True, " 1 out of key order")]
)
def test_the_demo_exits_with_1_when_a_message_is_lost_or_late(monkeypatch, comes_late, verdict):
    async def withhold_the_first(consumer):
        nonlocal calls, first
        calls += 1
        if calls == 1:
            consumer.ack(first := await consumer.receive())
        return first if comes_late and calls == 200 else await consumer.receive()

    calls, first = 0, None
    monkeypatch.setattr(StreamConsumer, "__anext__", withhold_the_first)
    result = CliRunner().invoke(
        main, "demo", env={"DAGWATCH_URL": None, "DAGWATCH_ADMIN_URL": None}
    )
    assert result.exit_code == 1
    assert verdict in result.stdout


def test_the_tally_tells_loss_from_repeats_and_disorder():
    tally = Tally()
    for number in range(4):
        tally.note_sent("k", number)
    for number in (0, 2, 1, 1, 0):
        tally.note_received("k", number)
    assert tally.count(7) == Count(4, 5, lost=1, duplicated=2, out_of_order=1, reconnects=7)
