"""The handshake: CONNECT, what its answer means, and how a Pulsar Proxy differs from a broker.

A proxy serves two kinds of connection, and CONNECT chooses between them:

    no `proxy_to_broker_url`    It answers lookups itself, so that they lead back through it.
                                It serves no watch, producer or consumer.
    `host:port`, or empty       It bridges the connection to that broker, or to any broker.
                                A lookup there would name brokers that only the proxy can reach.

A broker ignores the field, so whatever works through a proxy also works without one. The client is
not told whether a URL is a proxy's: it connects without the field, and sees that from the answer.
"""

import re
from typing import Final, Literal, TypeAlias

from .._model.addresses import Address
from .._model.errors import (
    AuthError,
    ConnectError,
    DagwatchError,
    ProtocolError,
    UnsupportedBrokerError,
)
from .._model.version import __version__
from .._protocol import schema
from .._protocol.codes import PROTOCOL_VERSION
from .._protocol.frames import DEFAULT_MAX_MESSAGE_BYTES, Command
from .._protocol.refusals import is_at_connection_limit, is_not_ready, refusal
from .auth.tokens import NO_TOKEN, Token

_CLIENT_VERSION = f"dagwatch-{__version__}"

ANY_BROKER: Final = ""
# The broker that a proxy is asked to bridge a connection to.
ProxyTarget: TypeAlias = Address | Literal[""]

_BEFORE_PULSAR_5 = re.compile(r"Pulsar Server ?[0-4]\.")


class ProxyFoundError(ConnectError):
    """A connection that needs a broker has reached a proxy, and must be dialled again, bridged."""

    def __init__(self, address: Address, version: str) -> None:
        super().__init__(f"{address} is a proxy")
        self.version = version


class BridgeRefusedError(ConnectError):
    """A proxy said that it cannot bridge a connection."""


def connect_command(
    proxy_to: ProxyTarget | None, token: Token = NO_TOKEN, *, by_certificate: bool = False
) -> schema.Connect:
    """The first command on a connection. `by_certificate` says that TLS may identify the client."""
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


def auth_response(token: Token) -> schema.AuthResponse:
    """The answer to AUTH_CHALLENGE, which a broker sends when the credentials have expired."""
    proof = schema.AuthData(
        auth_method_name="token" if token else "tls", auth_data=token.reveal().encode()
    )
    return schema.AuthResponse(
        client_version=_CLIENT_VERSION, protocol_version=PROTOCOL_VERSION, response=proof
    )


def accept_answer(
    answer: Command, address: Address, proxy_to: ProxyTarget | None, *, needs_broker: bool
) -> int:
    """Check the answer to CONNECT, and return the broker's limit on the size of a message.

    It raises if the peer will not serve this client. If `needs_broker` is true, that includes a
    proxy that has answered for itself.
    """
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


def is_from_proxy(answer: schema.Connected) -> bool:
    """Whether a proxy gave this answer itself. Only a broker has a message size to announce."""
    return not answer.HasField("max_message_size")


def with_bridge_advice(fault: str, target: ProxyTarget) -> str:
    """Add a remedy to the failure of a handshake that asked for a bridge."""
    broker = f"the broker {target.authority}" if target else "a broker"
    # A proxy hangs up without a word both when the broker is down and when it refuses the login.
    return f"{fault}; check that {broker} is running behind that address, and lets this client in"


def blame_old_proxy(failure: DagwatchError, address: Address, version: str) -> DagwatchError:
    """Explain a failed bridge by the proxy's version, if the proxy is older than Pulsar 5.

    Such a proxy cannot parse an empty broker address and reports that as a failed login, although
    it has just accepted the same credentials.
    """
    if isinstance(failure, AuthError | BridgeRefusedError) and _BEFORE_PULSAR_5.match(version):
        return UnsupportedBrokerError(
            f"the proxy at {address} ({version}) is too old for scalable topics; "
            "use Pulsar 5.0 or later for the proxy too, or connect to the brokers directly"
        )
    return failure
