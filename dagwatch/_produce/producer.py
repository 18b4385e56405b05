"""The public producer."""

from collections.abc import Mapping
from datetime import datetime

import trio

from .._link.resource import Resource
from .._link.supervisor import Supervisor
from .._model.arguments import require_properties, require_utf8
from .._model.errors import DagwatchError
from .._model.layout import Layout
from .._model.message import MessageId, time_to_ms
from .._model.names import TopicName
from .._model.routing import hash_key
from .._model.statistics import ProducerStatistics
from .._protocol.entries import encode_member_header
from .._protocol.frames import DEFAULT_MAX_MESSAGE_BYTES
from .._watch.layout_session import LayoutSession
from .batches import ENTRY_OVERHEAD_BYTES
from .router import Router
from .sends import Send, Sends


class Producer(Resource):
    """Sends to a topic through splits, merges and outages. Get one from `Client.open_producer`."""

    _session: LayoutSession

    def __init__(
        self,
        supervisor: Supervisor,
        topic: TopicName,
        *,
        create: bool,
        name: str,
        send_timeout: float | None,
    ) -> None:
        super().__init__(supervisor, "producer", str(topic))
        self._session = LayoutSession(
            supervisor, self._health, topic, create=create, on_layout=self._follow
        )
        self._sends: Sends = Sends(
            self._health, supervisor.timers, send_timeout, lambda: self._router.drop_expired()
        )
        self._router = Router(self._session, name, self._sends)
        self._max_message_bytes = DEFAULT_MAX_MESSAGE_BYTES

    async def send(
        self,
        value: bytes | None,
        *,
        key: str | None = None,
        properties: Mapping[str, str] | None = None,
        event_time: datetime | None = None,
    ) -> MessageId | None:
        """Return once the message is stored, with its id or None if the broker gave none.

        Messages of one key are stored in the order of their calls. Raises SendError if that is not
        confirmed within `send_timeout`. A send that is cancelled may still be stored.
        """
        await trio.lowlevel.checkpoint_if_cancelled()
        self._check_open()
        send = self._prepare(value, key, properties, event_time)
        send.waiter = trio.Event()
        self._sends.add(send)
        self._router.route(send)
        try:
            await send.waiter.wait()
        finally:
            send.waiter = None
        if send.error is None:
            return send.message_id
        if self._health.error is not None:
            self._check_open()
        raise send.error

    def statistics(self) -> ProducerStatistics:
        sends = self._sends
        return ProducerStatistics(
            **self._basic_statistics(),
            sent=sends.sent,
            failed=sends.failed,
            pending_bytes=sends.pending_bytes,
        )

    def _prepare(
        self, value: object, key: str | None, properties: object, event_time: object
    ) -> Send:
        if isinstance(value, bytearray | memoryview):
            value = bytes(value)
        if value is not None and not isinstance(value, bytes):
            raise TypeError(f"value must be bytes or None, not {type(value).__name__}; encode it")
        key_hash = None if key is None else hash_key(require_utf8("key", key))
        event_ms = None if event_time is None else time_to_ms("event_time", event_time)
        header = encode_member_header(value, key, require_properties(properties), event_ms)
        send = Send(value, key, key_hash, header)
        # A broker closes the whole connection on an oversized frame.
        limit = self._max_message_bytes - ENTRY_OVERHEAD_BYTES
        if send.size > limit:
            raise ValueError(
                f"the message takes {send.size:,} bytes with its key and properties, "
                f"over the broker's limit of {limit:,}"
            )
        return send

    def _follow(self, layout: Layout) -> None:
        assert self._session.connection is not None
        self._max_message_bytes = self._session.connection.max_message_bytes
        self._router.follow(layout)

    async def _flush(self) -> None:
        await self._health.wait_until(lambda: self._sends.all_done)

    def _release(self, cause: DagwatchError) -> None:
        why = self._health.error or (
            f"the producer was closed while {self._health.waiting_for or 'it awaited a receipt'}"
        )
        self._router.stop()
        abandoned = self._sends.fail_all(why)
        if self._health.error is None:
            self._unreported = self._sends.unheard or abandoned
