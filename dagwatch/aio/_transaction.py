"""Transactions, for asyncio."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from .._threads.transaction import TransactionBridge, TransactionFace
from ._waiting import done


class Transaction(TransactionFace):
    """Sends and acks that take effect together, or not at all.

    Get one from `Client.open_transaction`, and pass it as `transaction=`.
    """


@asynccontextmanager
async def run_transaction(bridge: TransactionBridge) -> AsyncIterator[Transaction]:
    try:
        bridge.open()
        await done(bridge.opened)
        yield Transaction(bridge)
        await asyncio.sleep(0)  # for the sends that were called earlier, and have given way
        bridge.commit()
        await done(bridge.ended)
    except BaseException:
        bridge.give_up()
        await done(bridge.ended)
        raise
    bridge.ended.result()
