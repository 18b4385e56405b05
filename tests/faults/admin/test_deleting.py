"""Deletes that a broker fails or leaves unfinished."""

import json
from contextlib import nullcontext

import pytest

import dagwatch
from tests.support.responses import http
from tests.support.tap import open_listener


@pytest.mark.parametrize(
    ("statuses", "error"),
    [
        ([500, 204], None),
        ([500, 404], None),
        ([500, 500, 500], dagwatch.AdminError),
        ([404], dagwatch.TopicNotFoundError),
        ([412], dagwatch.AdminError),
    ],
)
async def test_only_an_internal_error_is_tried_again(statuses, error):
    unsent = list(statuses)

    async def serve(stream):
        async with stream:
            is_delete = (await stream.receive_some()).startswith(b"DELETE")
            status = unsent.pop(0) if is_delete else 200
            body = b'{"reason": "topic not found"}' if status == 404 else b""
            await stream.send_all(http(status, body))

    async with (
        open_listener(serve, memory=True) as address,
        dagwatch.open_admin(f"http://{address}") as admin,
    ):
        with pytest.raises(error) if error else nullcontext():
            await admin.delete("orders")
    assert unsent == []


@pytest.mark.parametrize("call", ["layout", "delete"])
async def test_a_name_that_a_delete_left_taken_is_explained(call):
    cause = "Failed to deserialize payload for key '/topics/public/default/orders'"
    body = json.dumps(
        {"reason": f"\n --- An error ---\n\nMessage: {cause}\n\nStacktrace:"}
    ).encode()

    async def serve(stream):
        async with stream:
            await stream.receive_some()
            await stream.send_all(http(500, body))

    async with (
        open_listener(serve, memory=True) as address,
        dagwatch.open_admin(f"http://{address}") as admin,
    ):
        with pytest.raises(dagwatch.AdminError, match=r"/orders'.*removes the key") as caught:
            await getattr(admin, call)("orders")
    assert caught.value.reason == cause
