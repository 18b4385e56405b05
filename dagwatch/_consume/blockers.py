"""What keeps a consumer from advancing, as its parts report it to `Health`."""

from collections.abc import Hashable
from typing import NamedTuple


class Blocker(NamedTuple):
    """Something that holds up work at this moment. It has no age: `Health` works that out.

    Attributes:
        subject: Tells it from the other blockers of its topic, and from one look to the next.
        progress: A value that changes whenever the subject advances, which starts its age again.
        what: The sentence for `waiting_for`.
        needs_demand: It holds up only messages that are yet to be handed out, so it does not
            count while the consumer is paused or stopped.
        outlasts_a_reconnect: A reconnect hides it for a while, and does not cure it.
        is_logged: The log has told of it already.
    """

    subject: Hashable
    progress: Hashable
    what: str
    needs_demand: bool = False
    outlasts_a_reconnect: bool = False
    is_logged: bool = False
