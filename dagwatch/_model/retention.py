"""What a namespace keeps of the messages that are acknowledged."""

from typing import NamedTuple


class Retention(NamedTuple):
    """The limits within which a broker keeps acknowledged messages, from `Admin.retention`.

    If nothing is kept, both are 0.

    Attributes:
        seconds: The age limit, or None to keep them for ever.
        max_bytes: The size limit of each segment or partition, or None for any size.
    """

    seconds: int | None
    max_bytes: int | None
