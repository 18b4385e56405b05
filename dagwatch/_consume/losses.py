"""Reports what a consumer cannot deliver, as its `on_gap` and `on_corrupt` ask.

There are two kinds of loss. A gap is a stretch of a segment that was deleted before it was read. A
corrupt entry is one that has come and cannot be decoded. Each is counted, logged and emitted as an
event. If the option says "raise", it is also queued in the inbox for a receive to raise.
"""

from .._model.errors import CorruptError, GapError
from .._model.events import Corrupt, Gap
from .._model.log import log
from .._protocol.entries import UnreadableEntryError, UnsupportedEntryError
from .._session.status import Status
from .._topic.readers import EntryId
from .inbox import Inbox
from .options import ConsumerOptions
from .topic_counts import TopicCounts

PRUNED = "was deleted before its end was seen"


class LossReporter:
    """Counts and reports the gaps and the corrupt entries of one topic's consumer."""

    def __init__(
        self, status: Status, inbox: Inbox, options: ConsumerOptions, counts: TopicCounts
    ) -> None:
        self._status, self._inbox, self._options, self._counts = status, inbox, options, counts
        self._reported: dict[int, set[EntryId]] = {}  # the corrupt entries, by segment id

    def describe_gap(self, segment_id: int, what_happened: str, *, certain: bool) -> GapError:
        """Make the error for a gap. `what_happened` continues "segment 3 of the topic ..."."""
        verdict = "messages are lost" if certain else "messages may be lost"
        text = f"segment {segment_id} of {self._status.topic} {what_happened}; {verdict}"
        return GapError(text, topic=self._status.topic, segment_id=segment_id, certain=certain)

    def report_gap(self, gap: GapError) -> None:
        """Count, log and emit a gap.

        `on_event` runs within this call and may take a checkpoint, so the caller's position must
        be up to date before it.
        """
        self._counts.gaps += 1
        log.warning("%s", gap)
        if self._options.on_gap == "raise":
            self._inbox.report(gap)
        self._status.emit(Gap, segment_id=gap.segment_id, certain=gap.certain)

    def skips(self, error: UnreadableEntryError) -> bool:
        """Whether an entry with that fault is passed for good. If not, it is held."""
        # Skipping acknowledges, which would destroy an entry that another client can read.
        return self._options.on_corrupt == "skip" and not isinstance(error, UnsupportedEntryError)

    def report_corrupt(
        self, segment_id: int, entry_id: EntryId, error: UnreadableEntryError
    ) -> CorruptError:
        """Report an entry, unless it has been reported before, and return the error for it."""
        position, reason = f"{entry_id[0]}:{entry_id[1]}", str(error)
        fate = "skipped" if self.skips(error) else "held"
        text = (
            f"entry {position} in segment {segment_id} of {self._status.topic} is {fate}: {error}"
        )
        report = CorruptError(
            text, topic=self._status.topic, segment_id=segment_id, position=position, reason=reason
        )
        reported = self._reported.setdefault(segment_id, set())
        if entry_id in reported:  # it comes again after every reconnect
            log.debug("%s", text)
            return report
        reported.add(entry_id)
        self._counts.corrupt_entries += 1
        log.warning("%s", text)
        if self._options.on_corrupt == "raise":
            self._inbox.report(report)
        self._status.emit(Corrupt, segment_id=segment_id, position=position, reason=reason)
        return report

    def forget(self, segment_id: int) -> None:
        """Forget the corrupt entries of a segment that has been pruned."""
        self._reported.pop(segment_id, None)
