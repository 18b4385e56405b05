"""The checker's short way for usual messages gives what its full way does."""

from datetime import UTC, datetime

from hypothesis import given, settings
from hypothesis import strategies as st

from dagwatch._produce.checker import MessageChecker
from dagwatch._produce.options import ProducerOptions

TIMES = st.sampled_from(
    [
        None,
        datetime(2030, 1, 1, tzinfo=UTC),
        datetime(1970, 1, 1, tzinfo=UTC),
        datetime(1960, 1, 1, tzinfo=UTC),
        datetime.fromisoformat("2030-01-01"),  # without a time zone
        0,
    ]
)


def outcome(check, *arguments):
    try:
        return check(*arguments)
    except (TypeError, ValueError) as error:
        return type(error), str(error)


@settings(max_examples=200)
@given(
    value=st.sampled_from([None, b"", b"small", bytes(499), bytes(1000), bytes(1001)]),
    key=st.sampled_from([None, "", "k", "ключ", "k" * 600, b"binary", "\ud800", 7]),
    properties=st.sampled_from([None, {}, {"a": "b"}]),
    event_time=st.sampled_from([None, datetime(2020, 1, 1, tzinfo=UTC)]),
    deliver_at=TIMES,
    is_classic=st.booleans(),
    chunking=st.booleans(),
)
def test_a_delayed_message_is_checked_as_by_the_full_way(
    value, key, properties, event_time, deliver_at, is_classic, chunking
):
    options = ProducerOptions(
        name="test",
        compression=None,
        linger=0,
        max_buffer_bytes=100_000,
        send_timeout=None,
        classic_batch_by_key=True,
        classic_hashing="murmur3",
        chunking=chunking,
    )
    checker = MessageChecker(options)
    checker.learn_limit(2000, classic=is_classic)
    short = outcome(checker.check, value, key, properties, event_time, deliver_at)
    full = outcome(checker._check_fully, value, key, None, properties, event_time, deliver_at)
    assert short == full
