"""A brief attachment to a subscription's cursor on one segment.

A broker tells a cursor's position, and takes acks for it, only from a consumer that is attached.
Whether it admits one more depends on those that it has:

    attached already     ours is Shared                   ours is Exclusive
    nobody               admitted                         admitted, and keeps all others out
    queue consumers      admitted, and may ack anything   refused
    a stream member      refused                          refused

A refusal disturbs nobody. Neither does a consumer without permits, since it is sent nothing.
"""

import math
from collections.abc import AsyncGenerator, AsyncIterator, Iterable
from contextlib import asynccontextmanager, suppress
from functools import partial

import tenacity
import trio

from .._checkpoint.call import TopicCall
from .._consume.flow import flow_frames
from .._consume.options import SubscriptionOptions
from .._consume.received_entry import ReceivedEntry
from .._consume.subscribing import has_cursor
from .._consume.subscription_type import EXCLUSIVE, SHARED, SubscriptionType
from .._model.errors import BrokerError, RequestTimeoutError
from .._model.layout import Segment
from .._net.connection import Connection
from .._protocol import schema
from .._protocol.batches import to_words
from .._protocol.codes import AckType, InitialPosition, ServerError
from .._protocol.frames import Frame
from .._protocol.refusals import is_held_by_another, is_subscription_type_disabled
from .._topic.readers import LATEST, EntryId, count_backlog, get_last_message_id, message_id
from .._topic.segment import SegmentSession

_POLL_SECONDS = 0.05
_SILENCE_SECONDS = 5


class Cursor:
    """A consumer of ours on a subscription's cursor. It has no permits until `entries` grants any.

    Get one from `open_cursor`, within a job of `session`.
    """

    def __init__(self, session: SegmentSession, connection: Connection) -> None:
        self._session, self._connection = session, connection
        self.consumer_id = session.pool.new_id()
        self._put, self._arrived = trio.open_memory_channel[ReceivedEntry](math.inf)
        self._acknowledged = 0  # whole entries
        self._is_seeking = False

    async def backlog(self) -> int:
        """How many entries have a message that is not acknowledged."""
        return await count_backlog(self._session, self._connection, self.consumer_id)

    async def mark(self) -> EntryId:
        """The entry up to which all is acknowledged."""
        return (await get_last_message_id(self._session, self._connection, self.consumer_id)).mark

    async def acknowledge(self, ids: Iterable[schema.MessageIdData]) -> None:
        """Acknowledge entries or parts of them, and wait for the broker's receipt."""
        ack = schema.Ack(consumer_id=self.consumer_id, ack_type=AckType.INDIVIDUAL, message_id=ids)
        await self._connection.call(ack, self._session.about, schema.AckResponse)
        self._acknowledged += sum(not each.ack_set for each in ack.message_id)

    async def seek(self, time_ms: int | None) -> None:
        """Move the cursor to a time, or else to the end. That closes its consumers, even ours."""
        self._is_seeking = True
        seek = schema.Seek(consumer_id=self.consumer_id, message_publish_time=time_ms)
        if time_ms is None:
            seek.message_id.CopyFrom(message_id(LATEST))
        await self._connection.call(seek, self._session.about, schema.Success)

    async def entries(self, ahead: int = 1) -> AsyncGenerator[ReceivedEntry, None]:
        """Yield the backlog of this moment, in order. The consumer must be Exclusive.

        The broker may be that many entries `ahead` of the caller. It raises RequestTimeoutError if
        the broker counts entries that it does not send.
        """
        backlog, received, permits = await self.backlog(), 0, ahead
        while received < backlog:
            if 2 * permits >= ahead:  # a write for each entry would cost more than its reading
                self._connection.send_from(flow_frames(self.consumer_id, [permits]))
                permits = 0
            deadline = trio.current_time() + _SILENCE_SECONDS
            while (entry := await self._poll()) is None:
                # The broker acknowledges the entries of an aborted transaction as it passes them.
                backlog = min(backlog, await self.backlog() + self._acknowledged)
                if received >= backlog:
                    return
                if trio.current_time() >= deadline and not self._connection.is_catching_up:
                    raise RequestTimeoutError(
                        f"{self._connection.address} has not sent the next entry of "
                        f"{self._session.about} in {_SILENCE_SECONDS} s; an open transaction or a "
                        "limit on the dispatch rate may hold it back"
                    )
            received, permits = received + 1, permits + entry.permits
            yield entry

    async def _poll(self) -> ReceivedEntry | None:
        with suppress(trio.WouldBlock):
            return self._arrived.receive_nowait()
        with trio.move_on_after(_POLL_SECONDS):
            return await self._arrived.receive()
        return None

    def _on_frame(self, frame: Frame) -> None:
        if isinstance(frame.command, schema.CloseConsumer) and not self._is_seeking:
            self._session.restart("the broker closed its consumer, as it does for a seek or a move")
        elif isinstance(frame.command, schema.Message):
            self._put.send_nowait(ReceivedEntry.of(frame.command, frame.entry))


@asynccontextmanager
async def open_cursor(
    session: SegmentSession,
    connection: Connection,
    options: SubscriptionOptions,
    subscription_type: SubscriptionType,
    *,
    wait: float = 0,
) -> AsyncIterator[Cursor]:
    """Stay attached during a block. A segment that has no cursor gets one, at its earliest entry.

    While other consumers exclude ours, it keeps trying for `wait` seconds, and then raises the
    broker's refusal. Where a policy forbids Shared consumers, it is Exclusive.
    """
    cursor = Cursor(session, connection)
    consumer_id, start = cursor.consumer_id, InitialPosition.EARLIEST

    async def subscribe(kind: SubscriptionType) -> None:
        try:
            await session.subscribe(
                connection, kind.subscribe(session, consumer_id, options, start)
            )
        except BrokerError as error:
            if kind != SHARED or not is_subscription_type_disabled(error):
                raise
            await subscribe(EXCLUSIVE)

    session.listen(connection, consumer_id, cursor._on_frame)
    deadline = trio.current_time() + wait
    try:
        await tenacity.AsyncRetrying(
            retry=tenacity.retry_if_exception(is_held),
            wait=tenacity.wait_fixed(2 * _POLL_SECONDS),
            stop=lambda _: trio.current_time() >= deadline,
            sleep=trio.sleep,
            before_sleep=lambda _: session.attached(),  # or the attempt's time limit would end it
            reraise=True,
        )(subscribe, subscription_type)
        session.attached()
        yield cursor
    except BaseException:
        session.send_close(connection, schema.CloseConsumer(consumer_id=consumer_id))
        raise
    finally:
        connection.stop_listening(consumer_id)
    # The answer is awaited, since until then this consumer would exclude our next one.
    close = schema.CloseConsumer(consumer_id=consumer_id)
    await connection.call(close, session.about, schema.Success)


def ids_to_acknowledge(
    entry_ids: Iterable[EntryId], size: int, staying: int
) -> list[schema.MessageIdData]:
    """The ack of an entry of `size` messages, or of one message's chunks.

    `staying` has a bit for each message of the batch that the ack leaves as it is.
    """
    ids = [message_id(entry_id) for entry_id in entry_ids]
    if staying:
        ids[0].ack_set.extend(to_words(staying, size))
    return ids


def is_held(error: BaseException) -> bool:
    """Whether the subscription's consumers on a segment exclude ours."""
    return isinstance(error, BrokerError) and is_held_by_another(error)


async def find_cursors(
    call: TopicCall, options: SubscriptionOptions, segments: Iterable[Segment]
) -> set[int]:
    """Return the ids of those segments on which the subscription has a cursor, and create none."""
    found = await call.run_on_segments(segments, partial(has_cursor, options, EXCLUSIVE))
    return {segment_id for segment_id, exists in found.items() if exists}


def no_such_subscription(topic: str, subscription: str) -> BrokerError:
    reason = f"{topic} has no subscription {subscription!r}"
    code = ServerError.SubscriptionNotFound.name
    return BrokerError(reason, code=code, reason=reason, retryable=False)
