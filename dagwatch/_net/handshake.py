"""The first command on a connection, its answer, and the later renewal of its token."""

from .._model.addresses import Address
from .._model.errors import DagwatchError, ProtocolError, UnsupportedBrokerError
from .._model.version import __version__
from .._protocol import schema
from .._protocol.codes import PROTOCOL_VERSION
from .._protocol.frames import DEFAULT_MAX_MESSAGE_BYTES, Command
from .._protocol.refusals import is_at_connection_limit, is_not_ready, refusal
from .auth.tokens import NO_TOKEN, Token
from .proxy import BridgeRefusedError, ProxyFoundError, ProxyTarget, is_from_proxy

_CLIENT_VERSION = f"dagwatch-{__version__}"


def greeting(
    proxy_to: ProxyTarget | None, token: Token = NO_TOKEN, *, by_certificate: bool = False
) -> schema.Connect:
    # A broker that does not know the method treats the client as one that has named none.
    method = "token" if token else "tls" if by_certificate else None
    return schema.Connect(
        client_version=_CLIENT_VERSION,
        protocol_version=PROTOCOL_VERSION,
        auth_method_name=method,
        auth_data=token.reveal().encode() if method else None,
        proxy_to_broker_url=proxy_to.authority if isinstance(proxy_to, Address) else proxy_to,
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


def accept_answer(
    answer: Command, address: Address, proxy_to: ProxyTarget | None, *, needs_broker: bool
) -> int:
    """Return the broker's limit on the size of a message, or raise if it will not serve us."""
    if isinstance(answer, schema.Error):
        raise _explain_refusal(answer, address, proxy_to)
    if not isinstance(answer, schema.Connected):
        raise ProtocolError(f"it answered the handshake with {answer.DESCRIPTOR.name}")
    if proxy_to is None and is_from_proxy(answer):
        if needs_broker:
            raise ProxyFoundError(address, answer.server_version)
    elif not answer.feature_flags.supports_scalable_topics:
        # A proxy puts its own version in the answer, and an old one drops the broker's flag.
        proxy_too = "" if proxy_to is None else ", and no older proxy in front of it"
        raise UnsupportedBrokerError(
            f"the broker at {address} ({answer.server_version}) offers no scalable topics; "
            f"use Pulsar 5.0 or later with scalableTopicsEnabled=true{proxy_too}"
        )
    return answer.max_message_size if answer.max_message_size > 0 else DEFAULT_MAX_MESSAGE_BYTES


def _explain_refusal(
    answer: schema.Error, address: Address, proxy_to: ProxyTarget | None
) -> DagwatchError:
    error = refusal(answer.error, answer.message, by=address, of="the connection")
    if proxy_to is not None and is_not_ready(error):
        return BridgeRefusedError(str(error))
    if is_at_connection_limit(error):
        # Its code is one that is otherwise final, but any client that leaves makes room.
        error.retryable = True
        error.args = (
            f"{error}; close other clients, or have the limit raised: a proxy's "
            "maxConcurrentInboundConnections, a broker's brokerMaxConnections, or their ...PerIp",
        )
    return error
