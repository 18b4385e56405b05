"""What `subscriptions peek`, `skip` and `seek` say when the user or the broker is at fault."""

import pytest

import broker_sim
import dagwatch
from dagwatch._admin.positions import Position, why_not_moved
from dagwatch._admin.stats import AttachedConsumer, Cursor
from tests.support.command_line import invoke
from tests.support.waiting import take


@pytest.fixture
async def sim():
    async with broker_sim.open_simulator(brokers=2, proxy=True) as sim:
        sim.create("t")
        async with dagwatch.open_admin(sim.admin_url) as admin:
            await admin.create_subscription("t", "s")
        yield sim


@pytest.fixture
def cli(sim):
    async def run(words, status=0, **variables):
        urls = {"DAGWATCH_URL": sim.pulsar_url, "DAGWATCH_ADMIN_URL": sim.admin_url}
        return await invoke(f"subscriptions {words}", status, **urls | variables)

    return run


async def test_values_stay_text_and_a_whole_batch_goes_only_when_asked(sim, cli):
    sim.set_policies("public/default", acknowledgment_at_batch_index_level_enabled=False)
    sim.append("t", 0, [b"\x1b[2J\nlistener=", None, b"x" * 1000], keys=["\x1b\n", None, None])
    text = (await cli("peek t s")).stdout
    _, first, second, third = text.splitlines()
    assert first.endswith(r"\x1b\n  \x1b[2J\nlistener=")
    assert second.endswith("(null)")
    assert third.endswith("x... (1,000 bytes)")
    error = (await cli(f"skip t s {first.split()[0]}", 1)).stderr
    assert r"\x1b[2J\nlistener=" in error
    assert "--whole-batch" in error
    assert sim.backlog("t", "s") == 3
    done = await cli(f"skip t s {first.split()[0]} --whole-batch")
    assert done.stdout.count("is skipped") == 3
    done = await cli("peek t s")
    assert (done.stdout, done.stderr) == ("", "'s' has no unacknowledged messages\n")


async def test_doubts_beside_consumers_and_without_an_admin_url_are_named(sim, cli):
    sim.append("t", 0, [b"a", b"b"])
    async with dagwatch.open_client(sim.pulsar_url) as client:
        async with client.open_queue_consumer("t", "s") as consumer:
            await take(consumer, 2, ack=False)
            done = await cli("peek t s")
            assert done.stdout.count("maybe") == 2
            assert "stop the consumers and peek again" in done.stderr
        async with client.open_stream_consumer("t", "other") as member:
            await take(member, 1, ack=False)
            error = (await cli("peek t other", 1, DAGWATCH_ADMIN_URL=None)).stderr
            assert "held by a stream member" in error
            assert "Give --admin-url" in error
            assert "--force" in (await cli("seek t other --to 1h --dry-run", 1)).stderr
            assert "Java members" in (await cli("seek t other --to 1h --force")).stderr


async def test_mistakes_are_explained(cli):
    for words, status, text in [
        ("skip t s 0:1", 2, "is not a message id"),
        ("skip t s 0:1:0:0", 1, "has no message 0:1:0:0"),
        ("peek tt s", 1, "public/default has 't'"),
        ("peek t s --wait soon", 2, "is not a duration"),
        ("peek t a/b", 2, "subscription"),
        ("seek t s --to 2999-01-01", 2, "is in the future"),
        ("seek t s --to 90", 2, "a duration such as 10m"),
        ("seek t s --to 1960-01-01 --dry-run", 2, "--to must be after"),
    ]:
        assert text in (await cli(words, status)).stderr


async def test_a_seek_that_the_broker_confirms_and_ignores_fails(sim, cli, monkeypatch):
    sim.append("t", 0, [b"a"])
    await cli("seek t s --to latest")
    assert "No backlog has grown" in (await cli("seek t s --to 0s")).stderr
    monkeypatch.setattr("broker_sim._model.cursor.Cursor.seek", lambda *_: None)
    for to in "earliest", "1h":
        error = (await cli(f"seek t s --to {to}", 1)).stderr
        assert "not confirmed on segment 0 (its backlog does not reach its beginning)" in error
    sim.append("t", 0, [b"b"])
    assert "it still has a backlog" in (await cli("seek t s --to latest", 1)).stderr


def at(backlog, stored=100, *, by=None):
    return Position(stored, Cursor(backlog, (AttachedConsumer(by),) if by else ()), 10 * backlog)


@pytest.mark.parametrize(
    ("to", "before", "after", "is_moved"),
    [
        ("latest", at(5), at(0), True),
        ("latest", at(5), at(5), False),
        ("latest", at(1), at(3, 130), True),  # a producer has sent three since
        ("latest", at(1), at(4, 130), False),
        ("earliest", at(0, by="old"), at(4, by="new"), True),  # it has acknowledged six again
        ("earliest", at(4, by="old"), at(4, by="old"), False),
        ("earliest", at(0), at(10), True),
    ],
)
def test_a_seek_is_checked_under_traffic(to, before, after, is_moved):
    assert (why_not_moved(to, before, after) is None) == is_moved
