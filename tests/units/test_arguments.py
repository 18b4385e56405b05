"""A wrong argument is refused at the call, before anything is sent."""

import asyncio
import pickle
from random import Random

import pytest

import dagwatch
from dagwatch._model.addresses import parse_service_url
from dagwatch._model.names import TopicName
from dagwatch._session.reconnect import Delays

URL = "pulsar://127.0.0.1:6650"


@pytest.mark.parametrize(
    ("url", "addresses"),
    [
        ("pulsar://a", ["pulsar://a:6650"]),
        (" PULSAR://A.example:1/\r\n", ["pulsar://a.example:1"]),
        ("pulsar://a:1, b,a:1", ["pulsar://a:1", "pulsar://b:6650"]),
        ("pulsar://a:1,pulsar://b:2", ["pulsar://a:1", "pulsar://b:2"]),
        ("pulsar+ssl://a,b:1", ["pulsar+ssl://a:6651", "pulsar+ssl://b:1"]),
        ("ws://[::1]:9", ["ws://[::1]:9"]),
    ],
)
def test_a_url_lists_addresses(url, addresses):
    assert list(map(str, parse_service_url(url))) == addresses


@pytest.mark.parametrize(
    ("url", "complaint"),
    [
        ("", "must start with pulsar:// or ws://"),
        ("localhost:6650", "must start with"),
        ("http://localhost:8080", "must start with"),
        ("pulsar://", "where host:port belongs"),
        ("pulsar://a,", "where host:port belongs"),
        ("pulsar://a b", "where host:port belongs"),
        ("pulsar://a..b", "where host:port belongs"),
        ("pulsar://a:port", "where host:port belongs"),
        ("pulsar://::1", "where host:port belongs"),
        ("pulsar://[1]", "where host:port belongs"),
        ("pulsar://a:0", "port outside"),
        ("pulsar://a:65536", "port outside"),
        ("pulsar://a/orders", "no path"),
        ("pulsar+ssl://a,pulsar://b", "one scheme"),
    ],
)
def test_a_malformed_url_is_refused(url, complaint):
    with pytest.raises(ValueError, match=complaint):
        dagwatch.open_client(url)


@pytest.mark.parametrize("url", ["pulsar://me:secret@a", "ws://a?token=secret", "x://a#secret"])
def test_a_refused_url_does_not_reveal_its_secret(url):
    with pytest.raises(ValueError, match="credentials") as caught:
        dagwatch.open_client(url)
    assert "secret" not in str(caught.value)


@pytest.mark.parametrize(
    "name",
    ["a.1", "public/default/a.1", "topic://public/default/a.1", "persistent://public/default/a.1"],
)
def test_every_form_of_a_name_means_one_topic(name):
    assert str(TopicName.parse(name)) == "topic://public/default/a.1"


@pytest.mark.parametrize(
    ("option", "value", "error"),
    [
        ("connect_timeout", 0, ValueError),
        ("request_timeout", float("nan"), ValueError),
        ("keepalive", "10", TypeError),
        ("close_timeout", None, TypeError),
        ("backoff", 0.1, TypeError),
        ("on_event", asyncio.sleep, TypeError),
        ("admin_url", URL, ValueError),
    ],
)
def test_a_wrong_option_is_named(option, value, error):
    with pytest.raises(error, match=option):
        dagwatch.open_client(URL, **{option: value})


@pytest.mark.parametrize("bounds", [{"initial": 0}, {"initial": 31}, {"maximum": float("inf")}])
def test_a_backoff_needs_sane_bounds(bounds):
    with pytest.raises(ValueError, match=next(iter(bounds))):
        dagwatch.Backoff(**bounds)


@pytest.mark.parametrize(("initial", "maximum"), [(0.1, 30), (1, 1), (2, 3)])
def test_delays_stay_within_their_bounds_for_ever(initial, maximum):
    delays = Delays(dagwatch.Backoff(initial=initial, maximum=maximum, rng=Random(1)))
    assert all(initial <= delays.take() <= maximum for _ in range(5000))


def test_under_asyncio_opening_says_what_to_use():
    async def main():
        dagwatch.open_client(URL)

    with pytest.raises(RuntimeError, match=r"needs trio.*dagwatch\.aio"):
        asyncio.run(main())


def test_an_error_keeps_its_facts_through_pickling():
    error = dagwatch.SendError("lost", key="k", value=b"v", maybe_stored=True, retryable=True)
    copy = pickle.loads(pickle.dumps(error))
    assert (type(copy), str(copy), vars(copy)) == (dagwatch.SendError, "lost", vars(error))
