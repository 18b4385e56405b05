"""The producer of one consumer's dead letters.

A dead letter is written once, and its message is acknowledged only after its receipt. So this
producer differs from others in these ways:

- It has no `send_timeout`, and waits out a full backlog. A send that was given up may be stored
  all the same, so trying again could write the letter twice.
- Before it resends a letter whose receipt is missing, it looks for it (`resend_check.py`).
- A letter outlives a call that is cancelled, and the next call for that message waits for it.
- It has no schema. Each letter brings the one that its message was written with (`copies.py`).
- It checks no argument, since whatever a topic took must pass (`packing.py`).
"""

import sys
from contextlib import aclosing
from typing import TypeAlias

import trio

from .._admin.client import Admin
from .._model.dead_letter import DeadLetter
from .._model.errors import DagwatchError, SendError
from .._model.layout import Layout
from .._model.log import log
from .._model.message import Message
from .._model.message_id import MessageId
from .._model.names import TopicName
from .._produce.copies import Copy
from .._produce.messages import (
    ANY_CHUNK_BYTES,
    EXTRAS,
    KEY,
    OPTIONS,
    VALUE,
    EntryOptions,
    OutgoingMessage,
    send_error,
)
from .._produce.options import ProducerOptions
from .._produce.packing import Packer
from .._produce.producer import Producer
from .._protocol.refusals import can_pass, is_too_large
from .._schemas.base import SchemaInfo
from .._session.pool import ConnectionPool
from .._session.reconnect import Delays
from .._topic.writers import Writers
from .properties import letter_properties
from .subscription import SubscriptionCreator

DEFAULT_SUBSCRIPTION = "dead-letters"

_SegmentIdentity: TypeAlias = tuple[int, int | None]  # its id, and when it was created


class _Letter:
    """The outcome of one dead letter, for all the calls that wait for it."""

    def __init__(self) -> None:
        self.done = trio.Event()
        self.error: DagwatchError | None = None


class DeadLetterProducer(Producer):
    """Sends dead letters, with properties that say where each came from and why.

    Opening it creates the topic, and the subscription that keeps the letters.

    Args:
        source_subscription: The subscription whose messages they are.
    """

    def __init__(
        self,
        pool: ConnectionPool,
        target: DeadLetter,
        *,
        name: str,
        source_subscription: str,
        admin: Admin | None,
    ) -> None:
        options = ProducerOptions(
            name=name,
            compression=None,
            linger=0,
            # `process` limits how many letters there are, and holds their messages anyway.
            max_buffer_bytes=sys.maxsize,
            send_timeout=None,
            classic_batch_by_key=True,
            classic_hashing="murmur3",
            encrypt=target.encrypt,
            avoids_duplicates=True,
            relays_schemas=True,
            may_drop_schemas=True,
        )
        self._topic = TopicName.parse(target.topic)
        super().__init__(pool, self._topic, options, create=True)
        self._target, self._source_subscription, self._admin = target, source_subscription, admin
        # `process` calls from tasks that end only with the client, so each letter is claimed.
        self._letters: dict[tuple[str, MessageId], _Letter] = {}
        self._writers = Writers(self._session, may_drop=True)
        self._max_message_bytes = 0
        # Those that need no further attempt. A topic that is replaced has the same ids again.
        self._subscribed_segments: set[_SegmentIdentity] = set()
        self._subscribing: trio.CancelScope | None = None  # while that goes on in the background
        self._creator: SubscriptionCreator | None = None  # of the latest attempt

    async def send_to_dead_letter(self, message: Message, error: str) -> None:
        """Return once the dead letter is stored. `error` is the text of what the handler raised.

        Raises:
            SendError: It was refused. This is `retryable` only if the letter is surely not stored.
            DagwatchError: The producer is closed, or has failed for good.
        """
        await trio.lowlevel.checkpoint_if_cancelled()
        identity = message.topic, message.id
        if (letter := self._letters.get(identity)) is None:
            self._status.check_open()
            letter = self._letters[identity] = _Letter()
            self._pool.start_soon(lambda: self._deliver(message, error, letter))
        await letter.done.wait()
        if self._letters.get(identity) is letter:
            del self._letters[identity]
        if letter.error is not None:
            raise letter.error

    def explain(self) -> str | None:
        """A sentence on what holds the dead letters up, if anything does."""
        if self._context.compressing.borrowed_tokens:
            return "a large message is being compressed"
        return self.statistics().waiting_for or self._writers.explain()

    def _letter_for(self, message: Message[object], error: str) -> OutgoingMessage:
        copy = Copy.of(message)
        properties = letter_properties(copy.properties, message, self._source_subscription, error)
        return copy._replace(properties=properties).to_outgoing()

    @trio.lowlevel.enable_ki_protection
    async def _deliver(self, message: Message[object], error: str, letter: _Letter) -> None:
        status = self._status
        try:
            await status.wait_until(lambda: status.has_opened or status.is_closing)
            writer = await self._writers.schema_of(message)
            await self._send_a_form_that_fits(message, self._letter_for(message, error), writer)
        except DagwatchError as failure:
            letter.error = failure
        except BaseException:  # the client is closing
            letter.error = status.closed_error()
            raise
        finally:
            letter.done.set()

    async def _send_a_form_that_fits(
        self, message: Message[object], letter: OutgoingMessage, writer: SchemaInfo | None
    ) -> None:
        self._status.check_open()
        options = self._context.options
        limit = self._max_message_bytes - options.encryption_overhead
        is_encrypted = options.encryptor is not None
        packer = Packer(letter[VALUE], letter[KEY], letter[EXTRAS], prefers_a_batch=is_encrypted)
        obstacle: object = None
        async with aclosing(packer.forms(limit, self._context.compressing)) as forms:
            async for form in forms:
                obstacle = await self._offer(letter, EntryOptions(packed=form, writer=writer))
                if obstacle is None:
                    return
        if packer.can_be_cut(limit):
            cut = EntryOptions(packed=packer.to_cut, chunk_bytes=ANY_CHUNK_BYTES, writer=writer)
            if (obstacle := await self._offer(letter, cut)) is None:
                return
        text = (
            f"the dead letter of {message!r} does not fit {self._status.topic}: it has about "
            f"{packer.least_size:,} bytes even if it is compressed, each chunk would repeat its "
            f"keys and properties, and {obstacle or f'the broker takes {limit:,} at most'}"
        )
        raise send_error(text, letter, maybe_stored=False, retryable=False)

    async def _offer(self, letter: OutgoingMessage, form: EntryOptions) -> DagwatchError | None:
        """Send a letter in one form. Returns the refusal if that is too large."""
        try:
            await self._send_checked((*letter[:OPTIONS], form))
        except SendError as error:
            if isinstance(cause := error.__cause__, DagwatchError) and is_too_large(cause):
                return cause
            error.retryable &= not error.maybe_stored
            raise
        return None

    # The subscription.

    async def _open(self) -> None:
        await super()._open()
        delays = Delays(self._pool.settings.backoff)
        while error := await self._try_to_subscribe():
            if self._target.subscription is None:  # the consumer opens even without it
                self._subscribe_in_the_background()
                break
            if self._pool.settings.fail_fast or not can_pass(error):
                raise error
            await trio.sleep(delays.take())
        await self._abort_open_if_stopped()

    def _explain_opening(self) -> str:
        return f"the subscription that keeps the dead letters of {self._topic} is being created"

    def _follow(self, layout: Layout) -> None:
        super()._follow(layout)
        if self._status.has_opened:  # a new segment need not inherit its parent's cursors
            self._subscribe_in_the_background()

    def _learn_limit(self, max_message_bytes: int, *, classic: bool) -> None:
        super()._learn_limit(max_message_bytes, classic=classic)
        self._max_message_bytes = max_message_bytes

    def _release(self, cause: DagwatchError) -> None:
        super()._release(cause)
        if self._subscribing is not None:
            self._subscribing.cancel()
        if self._creator is not None:
            self._creator.stop()

    async def _try_to_subscribe(self) -> DagwatchError | None:
        """Try until no active segment is left to subscribe to. Returns the error that ends that."""
        named = self._target.subscription
        name = named or DEFAULT_SUBSCRIPTION
        while segments := self._segments_to_subscribe_to():
            creator = self._creator = SubscriptionCreator(self._pool, self._topic, self._admin)
            try:
                await creator.create(name, unless_there_is_another=named is None)
            except DagwatchError as error:
                if self._status.is_closed:
                    return None
                if not can_pass(error):
                    self._subscribed_segments = segments
                log.warning(
                    "the subscription %r to %s was not created, so the broker may delete "
                    "dead letters before they are read: %s",
                    *(name, self._topic, error),
                )
                return error
            self._subscribed_segments = segments
        return None

    def _segments_to_subscribe_to(self) -> set[_SegmentIdentity]:
        layout = self._session.layout
        if layout is None or not (self._target.keep or self._target.subscription):
            return set()
        active = {(segment.id, segment._created_ms) for segment in layout.active}
        return set() if active <= self._subscribed_segments else active

    def _subscribe_in_the_background(self) -> None:
        @trio.lowlevel.enable_ki_protection
        async def subscribe() -> None:
            delays = Delays(self._pool.settings.backoff)
            with scope:
                while await self._try_to_subscribe():  # noqa: ASYNC110 (a backoff)
                    await trio.sleep(delays.take())
            self._subscribing = None

        if self._subscribing is None and not self._status.is_closing:
            scope = self._subscribing = trio.CancelScope()
            self._pool.start_soon(subscribe)
