"""Pickles that a release made still load, and hold what they held.

They name the private modules in which the release defined its classes, so those names must resolve
for good, wherever the classes move.
"""

import base64
import dataclasses
import pickle

import pytest

import broker_sim
import dagwatch
from tests.released.compare import RELEASES, find_changes, read_record
from tests.released.values import TOPIC, VALUES, describe_value, store_orders

RECORDS = {release: read_record(release, "pickles") for release in RELEASES}
EVERY_SAMPLE = [(release, name) for release, record in RECORDS.items() for name in record]


def load(release, name):
    """The value as it loads from each protocol."""
    pickles = RECORDS[release][name]["pickles"].values()
    return [pickle.loads(base64.b64decode(text)) for text in pickles]


@pytest.mark.parametrize(("release", "name"), EVERY_SAMPLE)
def test_a_released_pickle_loads_as_a_whole_value_of_today(release, name, samples):
    fresh = samples[name]
    for value in load(release, name):
        assert type(value) is type(fresh)
        assert find_changes(name, RECORDS[release][name]["facts"], describe_value(value)) == []
        # Unpickling skips __init__, so a field that was added since would be left unset.
        fields = dataclasses.fields(value) if dataclasses.is_dataclass(value) else ()
        expected = [field.name for field in fields] + list(getattr(fresh, "__dict__", ()))
        assert [each for each in expected if not hasattr(value, each)] == []


@pytest.mark.parametrize("release", RELEASES)
def test_an_error_made_today_has_the_attributes_that_it_was_released_with(release, samples):
    for name, recorded in RECORDS[release].items():
        if isinstance(samples[name], dagwatch.DagwatchError):
            assert find_changes(name, recorded["facts"], describe_value(samples[name])) == []


@pytest.mark.parametrize("release", RELEASES)
@pytest.mark.parametrize(
    "name",
    [
        "Backoff with a seed",
        "BeforeNewest",
        "Checkpoint",
        "Checkpoint from Java",
        "DeadLetter",
        "Layout",
        "Layout after a split",
        "Layout of a classic topic",
        "Layout of a migrated topic",
        "LayoutChange",
        "MessageId",
        "Segment",
    ],
)
def test_a_loaded_value_equals_the_same_one_made_today(release, name, samples):
    for value in load(release, name):
        assert value == samples[name]
        assert hash(value) == hash(samples[name])


@pytest.mark.parametrize("release", RELEASES)
def test_a_layout_of_today_is_compared_with_a_loaded_one(release, samples):
    for earlier in load(release, "Layout"):
        change = samples["Layout after a split"].changes_since(earlier)
        assert not change.replaced
        assert [segment.id for segment in change.added] == [2, 3, 4]
        assert [segment.id for segment in change.sealed] == [0, 1]


@pytest.mark.parametrize("release", RELEASES)
@pytest.mark.parametrize("name", ["Checkpoint", "Checkpoint from Java"])
def test_a_consumer_resumes_from_a_loaded_checkpoint(release, name):
    async def scenario(sim):
        store_orders(sim)
        async with dagwatch.open_client(sim.url) as client:
            for start in load(release, name):
                opening = client.open_checkpoint_consumer(TOPIC, start=start, stop_at_end=True)
                async with opening as consumer:
                    assert [message.value async for message in consumer] == VALUES[2:]

    broker_sim.simulate(scenario)
