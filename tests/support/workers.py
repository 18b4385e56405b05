"""Runs `process` on trio until a state has come."""

from contextlib import asynccontextmanager
from functools import partial

import trio

from tests.support.waiting import until


async def hang(message):
    await trio.sleep_forever()


@asynccontextmanager
async def processing(consumer, handler, **options):
    """Runs `process` during the block, and then cancels it."""
    async with trio.open_nursery() as nursery:
        nursery.start_soon(partial(consumer.process, handler, **options))
        yield
        nursery.cancel_scope.cancel()


async def process_until(consumer, handler, condition, **options):
    async with trio.open_nursery() as nursery:
        nursery.start_soon(partial(consumer.process, handler, **options))
        await until(condition)
        consumer.stop()
    await consumer.commit()
