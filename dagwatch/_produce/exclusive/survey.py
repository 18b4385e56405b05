"""Asks a segment who is attached to it and what its epoch is, without displacing anyone.

The protocol has no such question, but a PRODUCER with epoch 0 gets the answer as its refusal:

    an active segment   is asked with Exclusive, and names its producers, or else its epoch
    a sealed one        is asked with ExclusiveWithFencing. It has nobody to evict, and would
                        otherwise name the last producer that tried it, and not its epoch

A segment that has no epoch above 0 accepts the producer, which is closed at once.
"""

from collections.abc import Callable
from typing import NamedTuple

from ..._model.errors import DagwatchError
from ..._model.layout import Segment
from ..._net.connection import Connection
from ..._protocol import schema
from ..._protocol.codes import ProducerAccessMode
from ..._protocol.refusals import (
    exclusive_holder_in,
    is_fenced,
    is_terminated,
    newer_epoch_in,
    policy_of,
)
from ..._session.pool import MAX_SLOTS
from ..._topic.dag_watch import DagWatch
from ..._topic.segment import SURVEYOR, JobSession
from ..options import ProducerOptions
from ..schema_versions import SchemaVersions

# The publishing slot for the surveys of all producers that are opening. It carries no sends.
SURVEY_SLOT = MAX_SLOTS


class Finding(NamedTuple):
    """What a survey has learned of one segment."""

    epoch: int = 0  # also 0 if the broker did not say
    obstacle: DagwatchError | None = None  # the refusal, if other producers are attached


class Survey(JobSession[Finding]):
    """The session that asks one segment, on the connection of a publishing slot."""

    def __init__(
        self,
        watch: DagWatch,
        segment: Segment,
        options: ProducerOptions,
        slot: int,
        on_end: Callable[[], None] = lambda: None,
    ) -> None:
        super().__init__(watch, segment, lambda _, connection: self._ask(connection), on_end)
        self.own_slot, self._options = slot, options
        self._producer_id: int | None = None  # while the broker may have it attached

    @property
    def finding(self) -> Finding:
        return self.result or Finding()

    def detach(self, connection: Connection) -> None:
        producer_id, self._producer_id = self._producer_id, None
        if producer_id is not None:
            self.send_close(connection, schema.CloseProducer(producer_id=producer_id))

    async def _ask(self, connection: Connection) -> Finding:
        try:
            await self._send_producer(connection)
        except DagwatchError as error:
            if is_fenced(error):
                self._producer_id = None
                epoch = newer_epoch_in(error)
                if epoch is None and exclusive_holder_in(error) != SURVEYOR:
                    return Finding(obstacle=error)
                return Finding(epoch or 0)
            if not (is_terminated(error) or (self.is_sealed and _will_not_answer(error))):
                raise
        return Finding()

    async def _send_producer(self, connection: Connection) -> None:
        await self.require_partition(connection)
        modes, self._producer_id = ProducerAccessMode, self.pool.new_id()
        # It goes by the newest layout, since a topic that is created again reuses the names.
        mode = modes.EXCLUSIVE_WITH_FENCING if self.is_sealed else modes.EXCLUSIVE
        # A broker checks the schema and the encryption first, so they are the real producer's.
        command = schema.Producer(
            topic=self.locate(),
            producer_id=self._producer_id,
            producer_name=SURVEYOR,
            metadata=self.metadata,
            encrypted=self._options.encryptor is not None or None,
            producer_access_mode=mode,
            topic_epoch=0,
        )
        await SchemaVersions(self, self._options).create_producer(connection, command)


def _will_not_answer(error: DagwatchError) -> bool:
    """Whether a sealed segment may refuse like this for good, and so stop its children's producer.

    A backlog quota is one such cause. A segment that fails to load is asked again.
    """
    return policy_of(error) is not None or not error.retryable
