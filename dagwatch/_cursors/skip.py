"""Acknowledges one message of a subscription by its id.

A broker confirms an ack of an entry that it does not have, takes an ack without a bit set for the
whole batch, and may be set to confirm an ack of part of a batch and drop it. So the entry is read
first, and what it holds decides what is sent:

    one message, or a corrupt entry   the entry's id
    a batch                           the entry's id, with a bit set that lacks only this message,
                                      once a temporary reader has shown that the broker keeps those
    a chunk                           the ids of all the chunks of its message
"""

import trio

from .._checkpoint.chunks import is_last_chunk
from .._checkpoint.fetch import MessageCall
from .._checkpoint.look_back import find_chunks, find_message
from .._consume.batch_index_acks import drops_partial_acks
from .._consume.joined_entry import JoinedEntry
from .._consume.options import SubscriptionOptions
from .._consume.received_entry import ReadStatistics, ReceivedEntry
from .._consume.subscription_type import SHARED
from .._model.errors import BrokerError, CommitError, RequestTimeoutError
from .._model.message_id import MessageId
from .._model.names import TopicName
from .._net.connection import Connection
from .._protocol import schema
from .._protocol.batches import all_bits
from .._session.pool import ConnectionPool
from .._topic.readers import EntryId
from .._topic.segment import SegmentSession
from .cursor import find_cursors, ids_to_acknowledge, is_held, no_such_subscription, open_cursor
from .entries import Contents, StoredMessage, examine, stored_messages


class Skip(MessageCall):
    """One call of `Client.skip`. Opening it changes nothing, and `acknowledge` does the rest.

    Attributes:
        contents: What the message's entry holds.
        entry_ids: That entry, or all the chunks of the message.
    """

    _options: SubscriptionOptions
    contents: Contents
    entry_ids: list[EntryId]

    def __init__(
        self,
        pool: ConnectionPool,
        topic: TopicName,
        message_id: MessageId,
        options: SubscriptionOptions,
        *,
        whole_batch: bool = False,
    ) -> None:
        super().__init__(pool, "skip", topic, message_id, options)
        self._whole_batch = whole_batch
        self._has_cursor = self._is_ack_dropped = False

    @property
    def is_part_of_batch(self) -> bool:
        """Whether the entry has other messages, which must stay as they are."""
        return self.contents.size > 1 and not self._whole_batch

    async def messages(self) -> list[StoredMessage]:
        """What `acknowledge` covers."""
        indexes = [self._id._index] if self.is_part_of_batch else list(range(self.contents.size))
        return await stored_messages(self, self.segment, self.entry, self.contents, indexes)

    async def acknowledge(self, *, wait: float = 0, dry_run: bool = False) -> bool:
        """Send the ack, and wait for its receipt. With `dry_run`, only find out whether it could.

        Returns False if the cursor had passed the message already. It waits that many seconds for
        a stream member to let go of the segment.
        """

        async def job(session: SegmentSession, connection: Connection) -> bool | BrokerError:
            options = self._options
            try:
                async with open_cursor(session, connection, options, SHARED, wait=wait) as cursor:
                    if await cursor.mark() >= max(self.entry_ids):
                        return False
                    if not (dry_run or self._is_ack_dropped):
                        await cursor.acknowledge(self._ack_ids())
                    return True
            except BrokerError as error:
                if not is_held(error):
                    raise
                return error

        # Attaching creates a missing cursor, which a dry run or a refusal must not leave behind.
        outcome: bool | BrokerError | None = True
        if self._has_cursor or not (dry_run or self._is_ack_dropped):
            outcome = (await self.run_on_segments([self.segment], job)).get(self.segment.id)
        if outcome is None:
            raise self._not_found("its segment has been pruned")
        if isinstance(outcome, BrokerError):
            raise BrokerError(
                f"a stream member of {self._options.subscription!r} holds segment "
                f"{self.segment.id} of {self._status.topic}, so {self._id} is not skipped; stop "
                f"the members and try again ({outcome.code})",
                code=outcome.code,
                reason=outcome.reason,
                retryable=True,
            )
        if outcome and self._is_ack_dropped:
            raise CommitError(
                f"{self._id} is not skipped, since it is in a batch of {self.contents.size:,} and "
                "the broker keeps only the acks of whole batches; have its setting "
                "acknowledgmentAtBatchIndexLevelEnabled turned on, or give up the others too with "
                "`dagwatch subscriptions skip --whole-batch`"
            )
        return outcome

    async def _open(self) -> None:
        await super()._open()
        # A corrupt entry has one id, but its sender may have been given one for each message.
        claimed = self.entry.metadata.num_messages_in_batch if self.contents.is_corrupt else 0
        self._require_index_below(max(self.contents.size, claimed))
        self._has_cursor = bool(await find_cursors(self, self._options, [self.segment]))
        # A subscription that was offline during a split has no cursors on the children.
        segments = self.layout.segments.values()
        if not (self._has_cursor or await find_cursors(self, self._options, segments)):
            raise no_such_subscription(self.layout.topic, self._options.subscription)

    async def _read(self, session: SegmentSession, connection: Connection) -> ReceivedEntry | str:
        entry = await super()._read(session, connection)
        if isinstance(entry, str):
            return entry
        self.entry_ids = [entry.entry_id]
        if entry.is_chunk:
            self.entry_ids = await find_chunks(session, connection, entry)
            if is_last_chunk(entry) and not entry.is_damaged:  # its value is worth showing
                limit, first = self._options.max_message_bytes, self.entry_ids[0]
                joined = await find_message(
                    entry, first, limit, ReadStatistics(), session, connection
                )
                entry = joined if isinstance(joined, JoinedEntry) else entry
        self.contents = examine(entry, self._options)
        if self.is_part_of_batch:
            self._is_ack_dropped = await self._probe(session, connection, entry.entry_id)
        return entry

    async def _probe(
        self, session: SegmentSession, connection: Connection, entry_id: EntryId
    ) -> bool:
        timeout = self._pool.settings.request_timeout
        with trio.move_on_after(timeout):
            return await drops_partial_acks(session, connection, entry_id)
        raise RequestTimeoutError(
            f"{self._id} is not skipped: {connection.address} has not shown in {timeout:g} s that "
            "it keeps the ack of part of a batch"
        )

    def _ack_ids(self) -> list[schema.MessageIdData]:
        size = self.contents.size
        staying = all_bits(size) - (1 << self._id._index) if self.is_part_of_batch else 0
        return ids_to_acknowledge(self.entry_ids, size, staying)
