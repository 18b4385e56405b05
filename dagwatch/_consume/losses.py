"""Reports what a consumer cannot deliver, as its `on_gap` and `on_corrupt` ask."""

from .._model.errors import CorruptError, GapError
from .._model.events import Corrupt, Gap
from .._model.log import log
from .._protocol.entries import UnreadableEntryError, UnsupportedEntryError
from .._session.status import Status
from .inbox import Inbox
from .options import ConsumerOptions

PRUNED = "was deleted before its end was seen"


class Losses:
    def __init__(self, status: Status, inbox: Inbox, options: ConsumerOptions) -> None:
        self.gaps = self.corrupt_entries = 0
        self._status, self._inbox, self._options = status, inbox, options
        self._held: dict[int, set[tuple[int, int]]] = {}

    def describe_gap(self, segment_id: int, what_happened: str, *, certain: bool) -> GapError:
        verdict = "messages are lost" if certain else "messages may be lost"
        text = f"segment {segment_id} of {self._status.topic} {what_happened}; {verdict}"
        return GapError(text, segment_id=segment_id, certain=certain)

    def report_gap(self, gap: GapError) -> None:
        """`on_event` runs in here, and may take a checkpoint."""
        self.gaps += 1
        log.warning("%s", gap)
        if self._options.on_gap == "raise":
            self._inbox.report(gap)
        self._status.emit(Gap, segment_id=gap.segment_id, certain=gap.certain)

    def skips(self, error: UnreadableEntryError) -> bool:
        # Skipping acknowledges, which would destroy an entry that another client can read.
        return self._options.on_corrupt == "skip" and not isinstance(error, UnsupportedEntryError)

    def corrupt(
        self, segment_id: int, entry_id: tuple[int, int], error: UnreadableEntryError
    ) -> CorruptError:
        position, reason = f"{entry_id[0]}:{entry_id[1]}", str(error)
        fate = "skipped" if self.skips(error) else "held"
        text = (
            f"entry {position} in segment {segment_id} of {self._status.topic} is {fate}: {error}"
        )
        report = CorruptError(text, segment_id=segment_id, position=position, reason=reason)
        held = self._held.setdefault(segment_id, set())
        if entry_id in held:  # it comes again after every reconnect
            log.debug("%s", text)
            return report
        held.add(entry_id)
        self.corrupt_entries += 1
        log.warning("%s", text)
        if self._options.on_corrupt == "raise":
            self._inbox.report(report)
        self._status.emit(Corrupt, segment_id=segment_id, position=position, reason=reason)
        return report

    def forget(self, segment_id: int) -> None:
        self._held.pop(segment_id, None)
