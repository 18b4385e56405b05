"""The loads and saves that a group member's receives and its `save()` make.

A receive first counts the earlier saves as committed. Then it loads the records that are due, and
saves the changes that cover no unsaved message, such as the end of an empty segment.

A save must not move a record back. That could only happen if another member has had the segment
meanwhile, and a member that was cut off or frozen may not know so yet. So every save first loads
the record, and writes only a position that is further. Loading only now and then would not do: the
saves in between would overwrite the very record that shows the other member's work.
"""

from collections.abc import Callable
from functools import partial

from .._consume.topic_consumer import TopicState
from .._model.errors import CheckpointError
from .claim import Claim, Progress
from .group_reader import GroupReader
from .records import Record, decode_record, encode_record
from .store import CheckpointStore, Steps, StoreCalls, is_async_store


class StoreAccess:
    """All that a face needs to call a group's store. Only the attributes are for any thread.

    The caller's side must not let two `StoreCalls` overlap.

    Attributes:
        is_due: Whether a receive must make the calls of `begin_receive` before it takes a message.
    """

    def __init__(
        self, reader: GroupReader, store: CheckpointStore, is_due: Callable[[], bool]
    ) -> None:
        self.is_async, self.is_due = is_async_store(store), is_due
        self._reader, self._load, self._save = reader, store.load, store.save

    def begin_receive(self) -> StoreCalls:
        return StoreCalls(self._receive())

    def begin_save(self) -> StoreCalls:
        """The calls that save what has been handed out by now, however much later they are made."""
        self._reader.status.check_open()
        return StoreCalls(self._write(self._reader.changes()))

    def _receive(self) -> Steps:
        reader = self._reader
        self._commit()
        # A load can make others due. None is repeated, or a slow store would keep a receive here.
        loaded: set[int] = set()
        while self._is_open and (due := sorted(reader.loads_due - loaded)):
            loaded.update(due)
            for segment_id in due:
                yield from self._load_and_begin(segment_id)
            reader.reconcile()
        if self._is_open and (changes := reader.changes_without_messages()):
            yield from self._write(changes)
            self._commit()

    @property
    def _is_open(self) -> bool:
        return self._reader.state is not TopicState.STOPPED

    def _commit(self) -> None:
        for claim in self._reader.claims.values():
            claim.awaits_receive = False
        self._reader.reconcile()

    def _load_and_begin(self, segment_id: int) -> Steps:
        claim = self._reader.claims.get(segment_id)
        losses = claim.fence_losses if claim and claim.needs_load else None
        yield from self._look_up(segment_id)
        if claim and claim.needs_load and claim.fence_losses == losses:
            claim.begin(self._reader.records.sightings[segment_id].record)

    def _look_up(self, segment_id: int) -> Steps:
        reader = self._reader
        data = yield partial(self._load, segment_id)
        reader.store_calls += 1
        try:
            record = None if data is None else self._decode(data, segment_id)
        except CheckpointError as error:
            reader.status.fail(error)
        else:
            reader.records.note(segment_id, record)
        reader.status.check_open()

    def _decode(self, data: object, segment_id: int) -> Record:
        layout = self._reader.layout
        assert layout is not None
        record = decode_record(data, self._reader.options.subscription, layout.topic, segment_id)
        segment = layout.segments.get(segment_id)
        if segment and segment._created_ms != record.state.created_ms:
            raise CheckpointError(
                f"the record that the store has for segment {segment_id} is of an earlier "
                f"{layout.topic}, which was deleted and created again; empty the store"
            )
        return record

    def _write(self, changes: dict[Claim, Progress]) -> Steps:
        if not changes:
            return
        reader, records = self._reader, self._reader.records
        assert reader.layout is not None
        for claim in changes:
            claim.awaits_receive = reader.is_due = True
        for claim in changes:
            yield from self._check_record(claim)
        group, topic = reader.options.subscription, reader.layout.topic
        written = [
            Record(group, topic, claim.segment_id, state, claim.origin)
            for claim, (state, _) in changes.items()
            if state and records.is_change(claim.segment_id, state)
        ]
        if written:
            yield partial(self._save, {each.segment_id: encode_record(each) for each in written})
            reader.store_calls += 1
        for record in written:
            records.note(record.segment_id, record)
        for claim, progress in changes.items():
            claim.note_save(progress)
        reader.note_save()

    def _check_record(self, claim: Claim) -> Steps:
        """Load a record before it is written. If it has moved on, the fence has been lost."""
        records = self._reader.records
        known = records.state_of(claim.segment_id)
        yield from self._look_up(claim.segment_id)
        if (stored := records.state_of(claim.segment_id)) and stored.is_beyond(known):
            claim.note_fence_loss()
