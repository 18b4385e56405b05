"""Transactions, for asyncio."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from .._threads.transaction import TransactionBridge, TransactionFace
from ._waiting import done


class Transaction(TransactionFace):
    """Sends and acks that take effect together, or not at all.

    Get one from `Client.open_transaction`, and pass it as `transaction=` to the sends and acks of
    that client's producers and consumers. Any number of tasks may share it.
    """


@asynccontextmanager
async def run_transaction(bridge: TransactionBridge) -> AsyncIterator[Transaction]:
    try:
        bridge.open()
        await done(bridge.opened)
        yield Transaction(bridge)
        # The first turn is for the sends that were called earlier, and have given way. In the
        # second, a timeout that expired while the body kept the loop busy cancels this task.
        await asyncio.sleep(0)
        await asyncio.sleep(0)
        bridge.leave(None)
        await done(bridge.ended)
    except BaseException as error:
        await _abort(bridge, error)
        raise
    bridge.finish()


async def _abort(bridge: TransactionBridge, error: BaseException) -> None:
    bridge.leave(error)
    if bridge.portal.is_inherited or isinstance(error, GeneratorExit):  # neither can wait
        return
    try:
        await done(bridge.ended)
    except asyncio.CancelledError as cancellation:
        bridge.leave(error := cancellation)
        raise
    finally:
        bridge.note_outcome(error)
