"""Finds out whether a client is still there, when another wants its producer's name."""

from collections.abc import Callable

from dagwatch._protocol import schema

from .peer import Peer

_ANSWER_SECONDS = 5


class Liveness:
    def __init__(self, peer: Peer, on_silence: Callable[[], None]) -> None:
        self._peer, self._on_silence = peer, on_silence
        self._waiting: list[Callable[[], None]] = []

    def check(self, then: Callable[[], None]) -> None:
        """Calls back once the client has answered a ping, has left, or has been dropped."""
        if not self._waiting:
            waiting = self._waiting
            self._peer.send(schema.Ping())
            self._peer.cluster.world.call_later(_ANSWER_SECONDS, lambda: self._expire(waiting))
        self._waiting.append(then)

    def note_departure(self) -> None:
        # Later, since in a crash the contender's connection ends in this same instant.
        if self._waiting:
            self._peer.cluster.world.call_later(0, self.conclude)

    def conclude(self) -> None:
        waiting, self._waiting = self._waiting, []
        for then in waiting:
            then()

    def _expire(self, waiting: list[Callable[[], None]]) -> None:
        if waiting is self._waiting:
            self._peer.dismiss(schema.Ping())
            self._on_silence()
