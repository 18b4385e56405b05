"""Seeks that fail or are refused, and the arguments of `Admin`'s calls for operators."""

import math
from contextlib import nullcontext
from datetime import datetime

import pytest

import dagwatch
from broker_sim._serving.http import failure, internal_error
from dagwatch._admin.subscriptions import is_reader_name
from tests.support.admin_faults import DENIED, answering
from tests.support.checkpoint_groups import Store
from tests.support.waiting import buffered


@pytest.fixture
async def admin(sim, producer):
    async with dagwatch.open_admin(sim.admin_url) as admin:
        await admin.create_subscription("orders", "s")
        await producer.send(b"paid", key="k")
        yield admin


@pytest.mark.parametrize(
    ("failures", "backlog"),
    [
        ([internal_error("Connection refused"), failure(503, "not loaded")], 0),
        ([failure(412, "Failed for Subscription Busy: Failed to fence subscription")], 0),
        ([internal_error("Connection refused")] * 3, 1),
        ([failure(412, "something else")], 1),
    ],
)
async def test_a_seek_is_repeated_twice_after_a_failure_that_may_pass(admin, failures, backlog):
    unsent = iter(failures)
    with (
        answering("/seek", lambda: next(unsent, None)),
        pytest.raises(dagwatch.AdminError, match="moved in part") if backlog else nullcontext(),
    ):
        await admin.seek("orders", "s", "latest")
    assert (list(unsent), await admin.backlog("orders")) == ([], {"s": backlog})


async def test_a_seek_to_latest_takes_back_what_a_consumer_has_prefetched(sim, client, admin):
    async with client.open_queue_consumer("orders", "s") as consumer:
        await buffered(consumer)
        await admin.seek("orders", "s", "latest")
        async with client.open_producer("orders") as producer:
            await producer.send(b"new")
        assert (await consumer.receive()).value == b"new"


async def test_without_a_superuser_a_seek_over_an_empty_sealed_segment_moves_nothing(sim, admin):
    sim.split("orders", 0)
    sim.split("orders", 1)
    sim.unload("orders")
    await admin.seek("orders", "s", "latest")
    with (
        answering("/admin/v2/segments/", lambda: DENIED),
        pytest.raises(dagwatch.AuthError, match=r"empty sealed.*Nothing was moved.*superuser"),
    ):
        await admin.seek("orders", "s", "earliest")
    assert (await admin.backlog("orders"), sim.violations) == ({"s": 0}, [])


async def test_a_seek_by_segments_passes_over_one_where_the_subscription_is_missing(sim, admin):
    sim.split("orders", 0)
    sim.split("orders", 1)
    await admin.seek("orders", "s", "latest")
    absent = failure(404, "Subscription not found on segment: s")
    with answering("/8000-ffff-2/subscription/", lambda: absent):
        await admin.seek("orders", "s", "earliest")
    assert (await admin.backlog("orders"))["s"] == 1


async def test_a_checkpoint_group_cannot_be_moved(client, admin):
    async with client.open_checkpoint_consumer("orders", group="g", store=Store()):
        with pytest.raises(dagwatch.AdminError, match="is a checkpoint group"):
            await admin.seek("orders", "g", "earliest", force=True)


@pytest.mark.parametrize(
    ("call", "arguments", "words"),
    [
        ("seek", {"to": "first"}, "'earliest', 'latest' or a datetime"),
        ("seek", {"to": 0}, "must be a datetime"),
        ("seek", {"to": datetime.fromisoformat("2026-01-01")}, "time zone"),
        ("seek", {"to": "latest", "force": "no"}, "force must be True or False"),
        ("set_retention", {"seconds": 60, "max_bytes": 0}, "keeps nothing"),
        ("set_retention", {"seconds": None, "max_bytes": 0}, "keeps nothing"),
        ("set_retention", {"seconds": 0, "max_bytes": 1}, "keeps nothing"),
        ("set_retention", {"seconds": -1}, "0 or more"),
        ("set_retention", {"seconds": math.inf}, "finite"),
        ("set_retention", {"seconds": 60 * 2**31}, "None for no limit"),
        ("set_retention", {"seconds": 60, "max_bytes": -1}, "max_bytes must be from 0"),
        ("set_auto_scaling", {"enabled": "off"}, "True or False"),
    ],
)
async def test_a_wrong_argument_is_named_before_anything_is_dialled(call, arguments, words):
    names = {"seek": ["t", "s"], "set_retention": ["a/b"], "set_auto_scaling": ["t"]}[call]
    async with dagwatch.open_admin("http://nothing.in-memory.invalid") as admin:
        with pytest.raises((ValueError, TypeError), match=words):
            await getattr(admin, call)(*names, **arguments)


def test_a_reader_is_told_from_a_subscription_with_that_word_in_its_name():
    readers = ["reader-0123456789", "team-reader-qwert", "multiTopicsReader-0123456789"]
    durable = ["proofreader-eu", "proofreader-north", "reader-billing"]
    assert [name for name in readers + durable if is_reader_name(name)] == readers
