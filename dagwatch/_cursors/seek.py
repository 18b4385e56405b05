"""Moves a subscription one segment at a time, as a consumer of that subscription may.

It stands in for the admin service's routes for single segments, which only a superuser may call.
`_admin/seeking.py` says when those are needed, and decides what is to be moved.
"""

from .._checkpoint.call import TopicCall
from .._consume.options import SubscriptionOptions
from .._consume.subscription_type import SHARED
from .._model.errors import BrokerError, TopicNotFoundError
from .._model.layout import Segment
from .._net.connection import Connection
from .._topic.segment import SegmentSession
from .cursor import find_cursors, open_cursor


class Seek(TopicCall):
    """One run of `dagwatch subscriptions seek`. Opening it changes nothing."""

    _options: SubscriptionOptions

    async def move(self, segment: Segment, time_ms: int | None) -> None:
        """Move the cursor of a segment that the admin service has described, if it has one."""

        async def job(session: SegmentSession, connection: Connection) -> BrokerError | None:
            async with open_cursor(session, connection, self._options, SHARED) as cursor:
                try:
                    await cursor.seek(time_ms)
                except BrokerError as error:
                    return error  # the session would repeat a search that cannot succeed
            return None

        ours = self.layout.segments.get(segment.id)
        if ours is None and segment.sealed:  # it has been pruned meanwhile
            return
        if ours is None or ours._created_ms != segment._created_ms:
            raise TopicNotFoundError(
                f"the brokers' {self.layout.topic} is not the one that the admin service has; "
                "check that both URLs are of one cluster"
            )
        if not await find_cursors(self, self._options, [ours]):
            return
        if refusal := (await self.run_on_segments([ours], job)).get(ours.id):
            raise refusal
