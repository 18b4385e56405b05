"""The fence that keeps the other members of a checkpoint group off a segment.

The controller assigns a segment to its next owner without waiting for the last one, and readers do
not exclude each other. But a broker allows only one Exclusive consumer under a subscription's name,
even if that is not durable. So a member holds a reader under the group's fence name, which has no
permits and reads nothing. The position cannot be given to that reader, since it is loaded later.
"""

from collections.abc import Callable
from functools import partial

from .._model.errors import DagwatchError
from .._model.layout import Segment
from .._net.connection import Connection
from .._protocol import schema
from .._protocol.frames import Frame
from .._protocol.refusals import is_being_released, is_held_by_another
from .._session.reconnect import Verdict
from .._topic.dag_watch import DagWatch
from .._topic.readers import (
    LATEST,
    EntryId,
    acknowledge_through,
    get_last_message_id,
    reader_command,
)
from .._topic.segment import SegmentSession


class Fence(SegmentSession):
    """Holds one segment for a member, or keeps asking for it. It is held while `is_attached`.

    Args:
        on_loss: Called at once when it is no longer held.
        on_change: Called when it is held, or is found to be taken.
    """

    def __init__(
        self,
        watch: DagWatch,
        segment: Segment,
        group: str,
        member: str,
        on_loss: Callable[[], None],
        on_change: Callable[[], None],
    ) -> None:
        super().__init__(watch, segment)
        self.is_taken = False  # by another member
        # `reader_prefix` has no part in it, or members that differ in that would not exclude each
        # other. A broker that asks for a prefix asks for it in the group's name too. The word
        # "reader" is how tools tell it from a durable subscription.
        self._subscription = f"{group}-reader-fence"
        self._consumer_name = f"{member}-seg-{segment.id}"
        self._on_loss, self._on_change = on_loss, on_change
        self._consumer_id = 0
        self._mark = LATEST

    def note_save(self, entry_id: EntryId) -> None:
        """Acknowledge what is saved, or the broker would report an ever larger backlog here."""
        if self.connection is not None and self.is_attached and entry_id > self._mark:
            self._mark = entry_id
            self.connection.send(acknowledge_through(self._consumer_id, entry_id))

    def attach(self, connection: Connection) -> None:
        self._consumer_id = self.pool.new_id()
        self.listen(connection, self._consumer_id, self._on_frame)
        self.run_in_attempt(partial(self._subscribe, connection))

    def detach(self, connection: Connection) -> None:
        self._on_loss()
        connection.stop_listening(self._consumer_id)
        self.send_close(connection, schema.CloseConsumer(consumer_id=self._consumer_id))

    def classify(self, error: DagwatchError) -> Verdict:
        was_taken = self.is_taken
        self.is_taken = is_held_by_another(error) or is_being_released(error)
        if self.is_taken != was_taken:
            self._on_change()
        return Verdict.WAIT if self.is_taken else super().classify(error)

    async def _subscribe(self, connection: Connection) -> None:
        command = reader_command(self, self._consumer_id, LATEST)
        command.subscription, command.consumer_name = self._subscription, self._consumer_name
        await self.subscribe(connection, command)
        self._mark = (await get_last_message_id(self, connection, self._consumer_id)).mark
        self.is_taken = False
        self.attached()
        self._on_change()

    def _on_frame(self, frame: Frame) -> None:
        if isinstance(frame.command, schema.CloseConsumer):
            self.restart("the broker closed it, as it does to move or prune a segment")
