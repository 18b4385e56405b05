"""A consumer's session on one segment."""

from functools import partial
from typing import Protocol

from .._link.connection import Connection
from .._link.timers import Timer
from .._model.layout import Segment
from .._model.message import Message
from .._protocol import schema
from .._protocol.codes import AckType, InitialPosition, SubType
from .._protocol.entries import UnreadableEntryError, unpack_entry
from .._protocol.frames import Frame
from .._watch.layout_session import LayoutSession
from .._watch.readers import lacks_a_beginning
from .._watch.segment_session import SegmentSession
from .acks import Acks
from .delivery import Arrival, Delivery, permits_charged, permits_charged_for_damaged
from .inbox import Inbox, Prefetch

_ACK_INTERVAL_SECONDS = 0.1
_MAX_PERMITS_PER_FLOW = 2**31 - 1
# What an entry costs in memory beyond its bytes.
_ARRIVAL_OVERHEAD_BYTES = 1024


class Owner(Protocol):
    """The engine, as its feeds see it."""

    inbox: Inbox
    subscription: str
    name: str

    @property
    def budget_per_feed(self) -> int: ...

    def finish(self, feed: "Feed") -> None: ...

    def hold(self, feed: "Feed", position: str, reason: str) -> None: ...


class Feed(SegmentSession):
    def __init__(self, watch: LayoutSession, segment: Segment, owner: Owner) -> None:
        super().__init__(watch, segment)
        self.owner = owner
        self.prefetch = Prefetch()
        self.acks = Acks()
        self._consumer_id = 0
        self._has_cursor = False
        self._ack_timer = Timer()

    def attach(self, connection: Connection) -> None:
        self._consumer_id = self.supervisor.new_id()
        self.converse(partial(self._subscribe, connection))

    async def _subscribe(self, connection: Connection) -> None:
        # Latest, the broker's default, would skip what a child received before we learnt of it.
        start = InitialPosition.EARLIEST
        if self.is_sealed and not self._has_cursor and await lacks_a_beginning(self, connection):
            start = InitialPosition.LATEST
        connection.listen(self._consumer_id, self._on_frame)
        command = schema.Subscribe(
            topic=self.locate(),
            subscription=self.owner.subscription,
            subType=SubType.SHARED,
            consumer_id=self._consumer_id,
            consumer_name=f"{self.owner.name}-seg-{self.segment.id}",
            metadata=self.metadata,
            initialPosition=start,
            force_topic_creation=False,
        )
        await connection.call(command, self.about, schema.Success)
        self._resume()

    def detach(self, connection: Connection) -> None:
        # The broker will deliver again whatever is unacknowledged, the prefetch included.
        self.prefetch = Prefetch()
        self.owner.inbox.withdraw(self)
        self.acks.take_back()
        connection.stop_listening(self._consumer_id)
        self.say_farewell(connection, schema.CloseConsumer(consumer_id=self._consumer_id))

    def cut_next_entry(self) -> list[Message]:
        arrival = self.prefetch.pop()
        self._grant_permits()
        try:
            return arrival.cut(self.health.topic or "", self.segment.id, self)
        except UnreadableEntryError as error:
            self._hold(arrival.command, error)
            return []

    def acknowledged(self, delivery: Delivery) -> None:
        self.acks.add(delivery)
        if not self._ack_timer.pending:
            timers = self.supervisor.timers
            self._ack_timer = timers.call_later(_ACK_INTERVAL_SECONDS, self.send_acks)

    def send_acks(self) -> None:
        if self.connection is None or not self.is_attached:
            return
        for group in self.acks.take_unsent():
            command = schema.Ack(
                consumer_id=self._consumer_id,
                ack_type=AckType.INDIVIDUAL,
                message_id=[delivery.ack_id() for delivery in group],
            )
            confirmed = partial(self._on_ack_receipt, group)
            self.request(self.connection, command, schema.AckResponse, confirmed)

    def _resume(self) -> None:
        self._has_cursor = True
        self.attached()
        # Acks go before permits, or their messages would be delivered again.
        self.send_acks()
        self._grant_permits()

    def _on_ack_receipt(self, group: list[Delivery], _: schema.AckResponse) -> None:
        self.acks.confirm(group)
        self.served()
        self.health.wake()

    def _on_frame(self, frame: Frame) -> None:
        match frame.command:
            case schema.Message() as command:
                self._on_entry(command, frame.entry)
            case schema.ReachedEndOfTopic():
                self.owner.finish(self)
            case schema.CloseConsumer():
                self.restart("the broker closed it, as it does to move or prune a segment")

    def _on_entry(self, command: schema.Message, entry: bytes) -> None:
        try:
            metadata, payload = unpack_entry(entry)
        except UnreadableEntryError as error:
            self.prefetch.charge(permits_charged_for_damaged(command, entry))
            self._hold(command, error)
        else:
            size = len(entry) + _ARRIVAL_OVERHEAD_BYTES
            permits = permits_charged(command, metadata)
            self.prefetch.add(Arrival(command, metadata, payload, size, permits))
            self.owner.inbox.announce(self)
        self._grant_permits()

    def _hold(self, command: schema.Message, error: UnreadableEntryError) -> None:
        position = f"{command.message_id.ledgerId}:{command.message_id.entryId}"
        self.owner.hold(self, position, str(error))

    def _grant_permits(self) -> None:
        if self.connection is None or not self.is_attached:
            return
        permits = self.prefetch.permits_to_grant(self.owner.budget_per_feed)
        while permits > 0:
            granted = min(permits, _MAX_PERMITS_PER_FLOW)
            self.connection.send(schema.Flow(consumer_id=self._consumer_id, messagePermits=granted))
            permits -= granted
