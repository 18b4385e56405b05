"""Messages that cross to a producer's thread together, and their receipts."""

import trio

from .._model.errors import SendError
from .._model.log import log
from .._model.message import MessageId
from .._produce.batch import BATCH_OVERHEAD_BYTES, OutgoingMessage, key_as_given
from .._produce.buffer import MOST_OVERHEAD_BYTES
from .._produce.places import Places
from .._produce.producer import Producer, Receipt
from .portal import Portal

# For each message on its way, beyond its size: it may begin a batch, which holds room back too.
SET_ASIDE_BYTES = MOST_OVERHEAD_BYTES + BATCH_OVERHEAD_BYTES
# Stands in for an admitted draft, which a receipt that is kept must not keep alive.
_ADMITTED: OutgoingMessage = (None, None, None, b"", 0)


def deadline_after(producer: Producer, waited: float) -> float:
    """What a caller has waited in line counts towards `send_timeout`."""
    return trio.current_time() + producer._pending_sends.timeout - waited


def fail_latecomers(producer: Producer, count: int) -> None:
    """A fatal error or a hurried close has stopped it, just after their calls found it open."""
    producer._pending_sends.failed += count
    log.warning("%d messages were not stored: %s has stopped", count, producer._status.name)


class Post:
    """Single messages. More can join it until the portal's thread admits it."""

    def __init__(
        self,
        producer: Producer,
        draft: OutgoingMessage,
        deliver_at_ms: int | None,
        waited: float = 0,
    ) -> None:
        self.drafts = [draft]
        self.takes_more = deliver_at_ms is None and not waited
        self._producer, self._deliver_at_ms, self._waited = producer, deliver_at_ms, waited
        self._seen = 0
        self._places = Places()

    def admit(self) -> int:
        """Queue the drafts that are new. Returns the bytes that were set aside for them."""
        producer, first, self.takes_more = self._producer, self._seen, False
        drafts = self.drafts[first:]
        self._seen += len(drafts)
        if not producer._status.is_closed:
            self._queue(drafts, first)
            self.drafts[first : self._seen] = [_ADMITTED] * len(drafts)
        elif drafts:
            fail_latecomers(producer, len(drafts))
        return sum([draft[4] + SET_ASIDE_BYTES for draft in drafts])

    def receipt(self, index: int) -> Receipt | None:
        place = self._places.of(index)
        return place and Receipt(self._producer, *place)

    def refusal(self, index: int) -> SendError:
        value, key = self.drafts[index][:2]
        text = f"a message was not stored: {self._producer._status.name} has stopped"
        return SendError(
            text, key=key_as_given(key), value=value, maybe_stored=False, retryable=False
        )

    def _queue(self, drafts: list[OutgoingMessage], first: int) -> None:
        router, deadline = self._producer._router, deadline_after(self._producer, self._waited)
        self._places.runs += router.add_drafts(drafts, deadline, self._deliver_at_ms, first)


class Posted:
    """What the receipts of both faces share."""

    __slots__ = ("_index", "_portal", "_post")

    def __init__(self, portal: Portal, post: Post, index: int) -> None:
        self._portal, self._post, self._index = portal, post, index

    @property
    def _is_stored(self) -> bool:
        receipt = self._post.receipt(self._index)
        return receipt is not None and receipt._is_stored

    async def _await_outcome(self) -> None:
        if receipt := self._post.receipt(self._index):
            await receipt._await_outcome()

    def _outcome(self) -> MessageId | None:
        def read() -> MessageId | None:
            if receipt := self._post.receipt(self._index):
                return receipt._outcome()
            raise self._post.refusal(self._index)

        # A failure is counted as raised, which only the portal's thread may do.
        return read() if self._is_stored else self._portal.call(read)
