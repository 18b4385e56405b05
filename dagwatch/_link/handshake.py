"""The first command on a connection, its answer, and the later renewal of its token."""

from .._model.addresses import Address
from .._model.errors import ProtocolError, UnsupportedBrokerError
from .._model.version import __version__
from .._protocol import schema
from .._protocol.codes import PROTOCOL_VERSION
from .._protocol.frames import DEFAULT_MAX_MESSAGE_BYTES, Command
from .._protocol.refusals import refusal
from .tokens import NO_TOKEN, Token

_CLIENT_VERSION = f"dagwatch-{__version__}"


def greeting(
    proxy_to: Address | None, token: Token = NO_TOKEN, *, by_certificate: bool = False
) -> schema.Connect:
    # A broker that does not know the method treats the client as one that has named none.
    method = "token" if token else "tls" if by_certificate else None
    return schema.Connect(
        client_version=_CLIENT_VERSION,
        protocol_version=PROTOCOL_VERSION,
        auth_method_name=method,
        auth_data=token.reveal().encode() if method else None,
        proxy_to_broker_url=proxy_to.authority if proxy_to else None,
        feature_flags=schema.FeatureFlags(
            supports_auth_refresh=True,
            supports_scalable_topics=True,
            supports_broker_entry_metadata=True,
        ),
    )


def renewal(token: Token) -> schema.AuthResponse:
    proof = schema.AuthData(
        auth_method_name="token" if token else "tls", auth_data=token.reveal().encode()
    )
    return schema.AuthResponse(
        client_version=_CLIENT_VERSION, protocol_version=PROTOCOL_VERSION, response=proof
    )


def accept_answer(answer: Command, address: Address) -> int:
    """Return the broker's limit on the size of a message, or raise if it will not serve us."""
    if isinstance(answer, schema.Error):
        raise refusal(answer.error, answer.message, by=address, of="the connection")
    if not isinstance(answer, schema.Connected):
        raise ProtocolError(f"it answered the handshake with {answer.DESCRIPTOR.name}")
    if not answer.feature_flags.supports_scalable_topics:
        raise UnsupportedBrokerError(
            f"the broker at {address} ({answer.server_version}) offers no scalable topics; "
            "use Pulsar 5.0 or later with scalableTopicsEnabled=true"
        )
    return answer.max_message_size if answer.max_message_size > 0 else DEFAULT_MAX_MESSAGE_BYTES
