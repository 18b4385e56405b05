"""The session that follows which scalable topics a namespace holds.

After each attach the broker sends a snapshot of the names, and from then on only differences.
"""

from collections.abc import Callable, Mapping

from .._model.errors import ProtocolError
from .._net.connection import Connection
from .._protocol import schema
from .._protocol.entries import key_values
from .._protocol.frames import Frame
from .._protocol.refusals import refusal
from .._session.pool import ConnectionPool
from .._session.session import Session
from .._session.status import Status


class NamespaceSession(Session):
    """Keeps the set of names up to date, and passes the whole set to `on_names` at each update."""

    def __init__(
        self,
        pool: ConnectionPool,
        status: Status,
        namespace: str,
        properties: Mapping[str, str],
        on_names: Callable[[frozenset[str]], None],
    ) -> None:
        super().__init__(pool, status, f"the watch of the namespace {namespace}")
        self.id = pool.new_id()
        self._namespace, self._properties, self._on_names = namespace, properties, on_names
        self._names: frozenset[str] = frozenset()

    def attach(self, connection: Connection) -> None:
        # The command can carry a hash of the names that the client has. It is left out, because
        # if it matched the broker would not answer at all.
        connection.listen(self.id, self._on_frame)
        connection.send(
            schema.WatchScalableTopics(
                watch_id=self.id,
                namespace=self._namespace,
                property_filters=key_values(self._properties),
            )
        )

    def detach(self, connection: Connection) -> None:
        connection.stop_listening(self.id)
        connection.send(schema.WatchScalableTopicsClose(watch_id=self.id))

    def _on_frame(self, frame: Frame) -> None:
        update, connection = frame.command, self.connection
        if not isinstance(update, schema.WatchScalableTopicsUpdate) or connection is None:
            return
        if update.HasField("error"):
            self.refused(
                refusal(update.error, update.message, by=connection.address, of=self.about)
            )
        elif update.HasField("snapshot"):
            self._adopt(frozenset(update.snapshot.topics))
        elif not update.HasField("diff"):
            self.refused(ProtocolError(f"{connection.address} sent {self.about} an empty update"))
        elif self.is_attached:  # a diff before the snapshot is left over from an earlier attempt
            removed, added = frozenset(update.diff.removed), frozenset(update.diff.added)
            if removed & added:  # deleted and created again, which must not pass for no change
                self._adopt(self._names - removed)
            self._adopt(self._names - removed | added)

    def _adopt(self, names: frozenset[str]) -> None:
        self._names = names
        self._on_names(names)
        self.served()
