"""The admin port's HTTP, byte for byte, also for requests that no client of ours would send."""

from urllib.parse import urlsplit

import pytest
import trio

import broker_sim

TOPIC = b"/admin/v2/scalable/public/default/t"
HEADERS = b" HTTP/1.1\r\nHost: sim\r\n"
TOO_LARGE = HEADERS + b"Content-Length: 1048577\r\n\r\n" + bytes(1048577)


async def exchange(request):
    async with (
        broker_sim.open_simulator() as sim,
        await trio.open_tcp_stream("127.0.0.1", urlsplit(sim.admin_url).port) as stream,
    ):
        await stream.send_all(request)
        await stream.send_eof()
        return b"".join([data async for data in stream])


async def test_a_reply_without_content_has_no_length():
    reply = await exchange(b"PUT " + TOPIC + HEADERS + b"\r\n")
    assert reply == b"HTTP/1.1 204 No Content\r\nConnection: close\r\n\r\n"


@pytest.mark.parametrize(
    ("sent", "status"),
    [
        pytest.param(b"GET " + TOPIC + HEADERS + b"\r\n", 404, id="missing topic"),
        pytest.param(b"GET " + TOPIC + b" HTTP/1.0\r\n\r\n", 404, id="HTTP 1.0"),
        pytest.param(b"hello\r\n\r\n", 400, id="not HTTP"),
        pytest.param(b"GET /\xff" + HEADERS + b"\r\n", 400, id="not ASCII"),
        pytest.param(b"PUT " + TOPIC + HEADERS + b"Content-Length: 9\r\n\r\n{", 400, id="cut off"),
        pytest.param(b"PUT " + TOPIC + TOO_LARGE, 413, id="too large"),
    ],
)
async def test_a_refusal_gives_its_reason_as_json(sent, status):
    head, _, body = (await exchange(sent)).partition(b"\r\n\r\n")
    assert head.startswith(b"HTTP/1.1 %d " % status)
    assert b"Content-Length: %d" % len(body) in head.split(b"\r\n")
    assert body.startswith(b'{"reason": ')


@pytest.mark.parametrize(
    ("rest", "status"), [(HEADERS + b"\r\n", 404), (TOO_LARGE, 413)], ids=["plain", "too large"]
)
async def test_a_reply_to_head_has_no_body(rest, status):
    reply = await exchange(b"HEAD " + TOPIC + rest)
    assert reply.startswith(b"HTTP/1.1 %d " % status)
    assert reply.endswith(b"\r\n\r\n")


async def test_a_client_that_sends_nothing_gets_nothing():
    assert await exchange(b"") == b""
