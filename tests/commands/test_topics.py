"""`dagwatch topics` and `dagwatch schemas`, through a proxy."""

import json
from dataclasses import dataclass, make_dataclass

import pytest

import broker_sim
import dagwatch
from broker_sim._serving.http import DONE
from dagwatch._cli.topics import asking
from dagwatch.schemas import Json, String
from tests.support.admin_faults import DENIED, answering
from tests.support.command_line import invoke, run

DAY, GB = 86400, 2**30


@pytest.fixture
async def sim(monkeypatch):
    async with broker_sim.open_simulator(proxy=True) as sim:
        monkeypatch.setenv("DAGWATCH_ADMIN_URL", sim.admin_url)
        sim.create("orders", properties={"team": "pay\x1b[2J\nroll"})
        sim.create_classic("old", 2)
        yield sim


@pytest.fixture
async def admin(sim):
    async with dagwatch.open_admin(sim.admin_url) as admin:
        yield admin


async def facts(command):
    return [json.loads(line) for line in (await run(f"{command} --json")).splitlines()]


async def test_classic_topics_are_listed_after_the_scalable_ones_and_migrated_ones_once(sim):
    sim.create_classic("moved", 1)
    sim.migrate("moved")
    scalable = "topic://public/default/moved\ntopic://public/default/orders\n"
    assert await run("topics list") == f"{scalable}persistent://public/default/old\n"
    assert [each["classic"] for each in await facts("topics list")] == [False, False, True]
    assert await run("topics list --scalable") == scalable
    with answering("/persistent/", lambda: DENIED):
        done = await invoke("topics list")
    assert (done.stdout, "classic topics are not listed" in done.stderr) == (scalable, True)


async def test_a_topic_is_shown_with_its_settings_segments_and_subscriptions(sim, admin):
    await admin.split("orders", 0)
    await admin.create_subscription("orders", "billing")
    await admin.add_schema("orders", String())
    await admin.set_retention("public/default", seconds=DAY, max_bytes=GB)
    assert (await run("topics show orders")).splitlines() == [
        "topic         topic://public/default/orders",
        "kind          scalable, epoch 1",
        "auto-scaling  off",
        "retention     1d, up to 1G a segment (the namespace's policy)",
        "schema        STRING, version 0",
        r"property      team=pay\x1b[2J\nroll",
        "",
        "SEGMENT  RANGE      STATE   PARENTS",
        "      0  0000-ffff  sealed  -",
        "      1  0000-7fff  active  0",
        "      2  8000-ffff  active  0",
        "",
        "SUBSCRIPTION  BACKLOG",
        "billing             0",
    ]
    (shown,) = await facts("topics show orders")
    assert (shown["backlog"], len(shown["segments"])) == ({"billing": 0}, 3)
    assert shown["retention"] == {"seconds": DAY, "max_bytes": GB}
    assert "classic, partitions: 2" in await run("topics show old")
    assert "has 'orders'" in await run("topics show oders", 1)
    with answering("/retention", lambda: DENIED):
        assert "retention      this role may not read it" in await run("topics show old")


async def test_a_migration_is_previewed_and_names_the_subscriptions_to_register(sim, admin):
    async with dagwatch.open_client(sim.pulsar_url) as client:
        async with client.open_queue_consumer("old", "nightly"):
            pass
    (preview,) = await facts("topics migrate old --dry-run")
    assert (preview["segments"], preview["to_register"]) == (2, ["nightly"])
    assert len(await admin.topics("public/default")) == 1
    done = await invoke("topics migrate old")
    assert done.stdout == "epoch 0: 2[0000-7fff] 3[8000-ffff]\n"
    assert "cannot be undone" in done.stderr
    assert "no consumer is attached to 'nightly'" in done.stderr
    assert "is scalable already" in await run("topics migrate old --dry-run", 1)


async def test_automatic_scaling_is_shown_and_switched(sim):
    for word, expected in [("", (False, True)), ("on", (True, False)), ("default", (False, True))]:
        (shown,) = await facts(f"topics auto-scaling orders {word}")
        assert (shown["auto_scaling"], shown["inherited"]) == expected
    with answering("/autoScalePolicy", lambda: DENIED):
        assert (await run("topics auto-scaling orders")).endswith("orders: off\n")
    assert "is a classic topic" in await run("topics auto-scaling old off", 1)


@pytest.mark.parametrize(
    ("before", "flags", "after", "deletes"),
    [
        (None, "--time 1d --size unlimited", (DAY, None), False),
        ((0, 0), "--size 1.5gb", (None, 1.5 * GB), False),
        ((1440, 1024), "--time 2d", (2 * DAY, GB), False),
        ((1440, 1024), "--time -1", (None, GB), False),
        ((1440, 1024), "--time 90s --size 2G", (120, 2 * GB), True),
        ((1440, -1), "--size 1T", (DAY, 1024 * GB), True),
        ((1440, 1024), "--time 0", (0, 0), True),
        ((1440, 1024), "--unset", None, True),
    ],
)
async def test_a_retention_that_can_delete_messages_needs_force(
    sim, admin, before, flags, after, deletes
):
    sim.set_policies("public/default", retention=before)
    unchanged, command = await admin.retention("public/default"), f"topics retention {flags}"
    preview = await invoke(f"{command} --dry-run --json")
    assert json.loads(preview.stdout)["can_delete"] == deletes
    assert ("can delete messages for good" in preview.stderr) == deletes
    if deletes:
        assert "add --force" in await run(command, 1)
    assert await admin.retention("public/default") == unchanged
    await run(command + " --force" * deletes)
    assert await admin.retention("public/default") == after


async def test_a_default_that_cannot_be_read_may_keep_everything(sim):
    assert (
        await run("topics retention")
        == "retention of public/default: none (the broker's default)\n"
    )
    with answering("/brokers/", lambda: DENIED):
        assert "which this role may not read" in await run("topics retention")
        assert (await facts("topics retention"))[0]["retention"] is None
        assert "add --force" in await run("topics retention --time 1d", 1)
        assert "for ever" in await run("topics retention --time unlimited")


async def test_a_mistake_in_a_retention_is_named(sim):
    for flags, words in [
        ("--time soon", "not a duration"),
        ("--time 7", "not a time with a unit"),
        ("--size 10", "not a size such as 500M"),
        ("--time 1d --size 0", "keeps nothing"),
        ("--time 0 --size unlimited", "keeps nothing"),
        ("--time 999999w", "more than a broker takes"),
        ("--unset --time 1d", "takes no --time"),
        ("--dry-run", "give the change"),
        ("orders", "must be tenant/namespace"),
    ]:
        assert words in await run(f"topics retention {flags}", 2), flags


@pytest.mark.parametrize("command", ["retention --time 1d", "auto-scaling orders on"])
async def test_a_change_that_the_broker_only_confirms_is_a_failure(sim, command, monkeypatch):
    monkeypatch.setattr(asking, "_CONFIRM_PAUSES", [0])
    with answering("/admin/", lambda: DONE, "POST"):
        assert "accepted the change, but" in await run(f"topics {command}", 1)


async def test_schemas_are_listed_and_shown(admin):
    @dataclass
    class Order:
        total: int

    later = make_dataclass("Order", [("total", int), ("note", str, "é\x9b2J")])
    assert "has no schema" in (await invoke("schemas list orders")).stderr
    assert "has no schema" in await run("schemas show orders", 1)
    for model in (Order, later):
        await admin.add_schema("orders", Json(model))
    assert (await run("schemas list orders")).splitlines() == [
        "VERSION  TYPE  NAME   FIELDS",
        "      0  JSON  Order  total",
        "      1  JSON  Order  total, note",
    ]
    listed = await facts("schemas list orders")
    assert await facts("schemas show orders 0") == listed[:1]
    done = await invoke("schemas show orders")
    assert json.loads(done.stdout) == json.loads(listed[1]["definition"])
    assert r'"é\u009b2J"' in done.stdout
    assert done.stderr.startswith("version 1: JSON\n")
    assert "no schema version 7; it has 1 and 0" in await run("schemas show orders 7", 1)
    assert "not found" in await run("schemas list oders", 1)
    await admin.add_schema("old", String())
    assert (await run("schemas list old")).endswith("0  STRING  -     -\n")
    assert await run("schemas show old") == ""
