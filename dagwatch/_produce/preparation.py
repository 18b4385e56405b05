"""Gets what a batch needs before it can be written, where that takes time.

A message that goes in chunks is compressed first, and a dead letter needs its schema's version.
Only the batch that is next to be written is prepared, so a segment holds one compressed copy.
"""

from collections.abc import Callable
from functools import partial

import trio

from .._net.connection import Connection
from .._topic.segment import SegmentSession
from .batch import Batch
from .context import ProducerContext
from .packing import pack_alone
from .schema_versions import SchemaVersions


class Preparation:
    """Prepares a session's batches, one at a time, and calls `on_prepared` after each.

    The work belongs to the session's attempt. Whoever ends that must reset `is_under_way`.
    """

    def __init__(
        self,
        session: SegmentSession,
        context: ProducerContext,
        schemas: SchemaVersions,
        on_prepared: Callable[[], None],
    ) -> None:
        self.is_under_way = False
        self._session, self._context, self._schemas = session, context, schemas
        self._on_prepared = on_prepared

    def ensure(self, batch: Batch) -> bool:
        """Return whether the batch is prepared, and see to it if it is not."""
        assert batch.options is not None
        assert self._session.connection is not None
        is_unpacked = batch.is_chunked and batch.options.packed is None
        if not (is_unpacked or self._schemas.lacks_version_for(batch)):
            return True
        if not self.is_under_way:
            self.is_under_way = True
            self._session.run_in_attempt(partial(self._prepare, self._session.connection, batch))
        return False

    async def _prepare(self, connection: Connection, batch: Batch) -> None:
        await self._schemas.register(connection, batch)
        if batch.is_chunked and (options := batch.options) and options.packed is None:
            value, key, extras = batch.values[0], batch.keys[0], batch.extras.get(0, b"")
            codec, threads = self._context.options.compression_code, self._context.compressing
            packed = await pack_alone(value, key, extras, codec, threads)
            await trio.lowlevel.checkpoint_if_cancelled()  # the attempt may have ended meanwhile
            if not batch.done:
                batch.options = options._replace(packed=packed)
        self.is_under_way = False
        self._on_prepared()
