import pytest
import trio

import broker_sim
import dagwatch
from tests.support.responses import http
from tests.support.tap import open_listener


@pytest.mark.parametrize(
    ("answer", "error", "words"),
    [
        (None, dagwatch.RequestTimeoutError, "within 30 s"),
        (b"", dagwatch.ConnectError, "HTTP port"),
        (b"\x00\x00\x00\x09 nonsense", dagwatch.ProtocolError, "no valid HTTP"),
        (http(200, b"{}")[:-1], dagwatch.ProtocolError, "no valid HTTP"),
        (http(200, b"<html>"), dagwatch.ProtocolError, "unexpected answer"),
        (http(200, b'{"epoch": 0, "segments": []}'), dagwatch.ProtocolError, "unexpected answer"),
        (http(307, header=b"Location: /again\r\n"), dagwatch.ProtocolError, "too many times"),
        (http(307, header=b"Location: ftp://a/\r\n"), dagwatch.ProtocolError, "unusable redirect"),
        (http(401), dagwatch.AuthError, "HTTP 401"),
        (http(404, b"<html>"), dagwatch.AdminError, "no reason given"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_a_bad_answer_is_one_of_our_errors_and_names_the_address(answer, error, words):
    async def serve(stream):
        async with stream:
            await stream.receive_some()
            if answer is None:
                await trio.sleep_forever()
            await stream.send_all(answer)

    async with open_listener(serve, memory=True) as address:
        async with dagwatch.open_admin(f"http://{address}") as admin:
            with pytest.raises(error, match=f"{address}.*{words}"):
                await admin.layout("orders")


async def test_changes_follow_a_redirect_to_the_controller():
    async with (
        broker_sim.open_simulator(brokers=3, in_memory=True) as sim,
        dagwatch.open_admin(f"http://nothing.in-memory.invalid,{sim.admin_url}") as admin,
    ):
        for topic in "abc":  # controllers go to the brokers in turn
            await admin.create(topic)
            assert (await admin.split(topic, 0)).epoch == 1
    with pytest.raises(dagwatch.ClosedError):
        await admin.layout("a")
