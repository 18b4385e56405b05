"""One connection's token, from the handshake through each expiry."""

import trio

from dagwatch._protocol import schema
from dagwatch._protocol.codes import NO_REQUEST_ID, PROTOCOL_VERSION, ServerError

from .peer import Peer
from .tokens import token_in

# Pulsar has one interval for both, of 60 s by default. A test should not have to wait that long.
_CHECK_SECONDS, _ANSWER_SECONDS = 1, 60


class Login:
    def __init__(self, peer: Peer) -> None:
        self._peer, self._tokens = peer, peer.site.tokens
        self._token: bytes | None = None
        self._can_refresh = False
        self._answered = trio.Event()

    def begin(self, command: schema.Connect) -> bool:
        self._can_refresh = command.feature_flags.supports_auth_refresh
        return self._present(token_in(command))

    def refresh(self, command: schema.AuthResponse) -> None:
        """A good answer gets no reply."""
        self._answered.set()
        self._present(token_in(command.response))

    async def watch_expiry(self) -> None:
        while self._tokens.are_required and not self._peer.is_dismissed:
            await trio.sleep(_CHECK_SECONDS)
            expired = self._token is not None and not self._tokens.accept(self._token)
            if expired and not (self._can_refresh and await self._challenge()):
                raise EOFError

    async def _challenge(self) -> bool:
        self._answered = trio.Event()
        challenge = schema.AuthData(auth_method_name="token", auth_data=b"PulsarAuthRefresh")
        self._peer.send(
            schema.AuthChallenge(challenge=challenge, protocol_version=PROTOCOL_VERSION)
        )
        with trio.move_on_after(_ANSWER_SECONDS):
            await self._answered.wait()
        return self._answered.is_set()

    def _present(self, token: bytes) -> bool:
        if self._tokens.accept(token):
            self._token = token
            return True
        code, reason = ServerError.AuthenticationError, "Failed to authenticate"
        self._peer.dismiss(schema.Error(request_id=NO_REQUEST_ID, error=code, message=reason))
        return False
