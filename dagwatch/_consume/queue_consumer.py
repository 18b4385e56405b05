"""The public queue consumer."""

import time
from collections.abc import Iterable
from typing import Self

import trio

from .._admin import Admin
from .._link.resource import YIELD_INTERVAL_SECONDS, Resource
from .._link.supervisor import Supervisor
from .._model.errors import ClosedError, CommitError, DagwatchError
from .._model.layout import Layout
from .._model.message import Message, time_from_ms
from .._model.names import TopicName
from .._model.statistics import ConsumerStatistics
from .._watch.layout_session import LayoutSession
from .delivery import Delivery
from .engine import Engine
from .registration import Registration


class QueueConsumer(Resource):
    """Shares a subscription's messages with its other consumers, at least once and in no order.

    Get one from `Client.open_queue_consumer`.
    """

    _session: LayoutSession

    def __init__(
        self,
        supervisor: Supervisor,
        topic: TopicName,
        subscription: str,
        *,
        create: bool,
        name: str,
        max_buffer_bytes: int,
        admin: Admin | None,
    ) -> None:
        super().__init__(supervisor, "consumer", str(topic))
        self._session = LayoutSession(
            supervisor, self._health, topic, create=create, on_layout=self._follow
        )
        self._engine = Engine(self._session, subscription, name, max_buffer_bytes)
        self._registration = Registration(supervisor, admin, subscription)
        self._received = self._bytes_received = self._acked = 0
        self._last_publish_ms: int | None = None
        self._next_yield = 0.0

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Message:
        try:
            return await self.receive()
        except ClosedError:
            raise StopAsyncIteration from None

    @trio.lowlevel.enable_ki_protection
    async def receive(self) -> Message:
        """Wait for the next message. If this is cancelled, no message is lost.

        While messages are buffered it lets other tasks run once a millisecond, not on every call.
        """
        if time.perf_counter() < self._next_yield:
            await trio.lowlevel.checkpoint_if_cancelled()
        else:
            await trio.lowlevel.checkpoint()
            self._next_yield = time.perf_counter() + YIELD_INTERVAL_SECONDS
        while (message := self.receive_nowait()) is None:
            await self._health.wait_until(
                lambda: self._engine.inbox or self._closing or self._stopped
            )
        return message

    @trio.lowlevel.enable_ki_protection
    def receive_nowait(self) -> Message | None:
        """The next message, or None if none is buffered."""
        self._check_open()
        message = self._engine.inbox.take()
        if message is not None:
            self._received += 1
            self._bytes_received += len(message.value or b"")
            self._last_publish_ms = message._origin.publish_ms
        return message

    @trio.lowlevel.enable_ki_protection
    def ack(self, message: Message) -> None:
        """Mark this message alone as done. The broker is told in the background."""
        if not isinstance(message, Message):
            raise TypeError(f"message must be a Message, not {type(message).__name__}")
        delivery = message._origin
        if not isinstance(delivery, Delivery) or delivery.source.owner is not self._engine:
            raise ValueError(f"{message} came from another consumer; acknowledge it there")
        if self._stopped and self._health.error is None:
            raise self._closed_error()
        self._acked += delivery.acknowledge(message._index)

    def ack_all(self, messages: Iterable[Message]) -> None:
        for message in messages:
            self.ack(message)

    def statistics(self) -> ConsumerStatistics:
        published = self._last_publish_ms
        return ConsumerStatistics(
            **self._basic_statistics(),
            received=self._received,
            bytes_received=self._bytes_received,
            buffered_bytes=self._engine.buffered_bytes,
            unacked=self._received - self._acked,
            gaps=self._engine.gaps,
            corrupt_entries=self._engine.corrupt_entries,
            last_publish_time=None if published is None else time_from_ms(published),
        )

    async def _open(self) -> None:
        await super()._open()
        assert self._session.layout is not None
        await self._registration.open(self._session.layout)
        self._check_open()

    def _follow(self, layout: Layout) -> None:
        self._engine.follow(layout)
        self._registration.follow(layout)

    async def _flush(self) -> None:
        self._engine.send_acks()
        await self._health.wait_until(lambda: self._engine.acks_confirmed)

    def _release(self, cause: DagwatchError) -> None:
        if self._health.error is None and not self._engine.acks_confirmed:
            self._unreported = CommitError(
                f"{self._health.name} closed with unconfirmed acks, whose messages may come again; "
                f"{self._health.waiting_for or 'the broker sent no receipt'}"
            )
        self._engine.stop()
        self._registration.stop()
