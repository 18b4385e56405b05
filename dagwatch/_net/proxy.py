"""How a Pulsar Proxy differs from a broker.

A proxy serves two kinds of connection, and the handshake chooses between them:

    no `proxy_to_broker_url`    It answers lookups itself, so that they lead back through it.
                                It serves no watch, producer or consumer.
    `host:port`, or empty       It bridges the connection to that broker, or to any broker.
                                A lookup there would name brokers that only the proxy can reach.

A broker ignores the field, so whatever works through a proxy also works without one.
"""

import re
from typing import Final, Literal, TypeAlias

from .._model.addresses import Address
from .._model.errors import AuthError, ConnectError, DagwatchError, UnsupportedBrokerError
from .._protocol import schema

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


def is_from_proxy(answer: schema.Connected) -> bool:
    """Whether a proxy gave this answer itself. Only a broker has a message size to announce."""
    return not answer.HasField("max_message_size")


def with_bridge_advice(fault: str, target: ProxyTarget) -> str:
    """Add a remedy to the failure of a handshake that asked for a bridge."""
    broker = f"the broker {target.authority}" if target else "a broker"
    # A proxy hangs up without a word both when the broker is down and when it refuses the login.
    return f"{fault}; check that {broker} is running behind that address, and lets this client in"


def blame_old_proxy(failure: DagwatchError, address: Address, version: str) -> DagwatchError:
    """The error for a first bridge that failed, at a proxy that has just let us in.

    An old proxy cannot parse an empty broker address, and reports that as a failed login.
    """
    if isinstance(failure, AuthError | BridgeRefusedError) and _BEFORE_PULSAR_5.match(version):
        return UnsupportedBrokerError(
            f"the proxy at {address} ({version}) is too old for scalable topics; "
            "use Pulsar 5.0 or later for the proxy too, or connect to the brokers directly"
        )
    return failure
