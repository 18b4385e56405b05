"""The buffered entries of a segment that it has received before.

All copies of an entry must share one `EntryAcks`, or an acknowledged message would be handed out
again. The tracker may have forgotten that by the time that a later copy is decoded, so it is
looked up when the copy comes, and kept here.
"""

from .._topic.readers import EntryId
from .acks import EntryAcks
from .received_entry import ReceivedEntry


class Repeats(dict[ReceivedEntry, EntryAcks]):
    """The acks of each such entry, until it is decoded."""

    def __init__(self) -> None:
        # A batch that came in part comes again if a transaction with the other part is aborted,
        # perhaps before it is decoded. These are the later copies of each such batch.
        self.of_undecoded: dict[EntryId, list[ReceivedEntry]] = {}

    def note_unknown(self, entry: ReceivedEntry) -> None:
        """An entry has come of which no copy is tracked."""
        if (later := self.of_undecoded.get(entry.entry_id)) is not None:
            later.append(entry)
        elif entry.unacked_bits is not None:
            self.of_undecoded[entry.entry_id] = []

    def note_decoded(self, entry_acks: EntryAcks) -> None:
        self.update(dict.fromkeys(self.of_undecoded.pop(entry_acks.entry_id, ()), entry_acks))

    def forget(self, entry: ReceivedEntry) -> None:
        self.pop(entry, None)
        self.of_undecoded.pop(entry.entry_id, None)

    def clear(self) -> None:
        super().clear()
        self.of_undecoded.clear()
