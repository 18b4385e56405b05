"""What the servers of one simulator share."""

import logging
import ssl
from dataclasses import dataclass, field

from .._model.cluster import Cluster
from .auth import Tokens
from .bandwidth import Bandwidth
from .command_faults import CommandFaults
from .throttling import PublishRates

log = logging.getLogger("broker_sim")

_TLS_SCHEME_OF = {"pulsar": "pulsar+ssl", "ws": "wss", "http": "https"}


@dataclass
class Deployment:
    """The cluster's state, with its addresses, its security and the network faults in force.

    It also collects *violations*: rules of the protocol that a client has broken. A real broker
    tolerates many of them silently, and the simulator fails the test for them.
    """

    cluster: Cluster
    tokens: Tokens
    ssl_context: ssl.SSLContext | None
    # The URLs that clients dial: one mapping for each broker, or one for the proxy alone. Its keys
    # are "pulsar", "ws" and "http", even with TLS.
    urls: list[dict[str, str]] = field(default_factory=list)
    # The URLs by which brokers name each other. With a proxy or listeners, no client can reach
    # them.
    internal_urls: list[dict[str, str]] = field(default_factory=list)
    # Each advertised listener's URLs, by its name.
    listeners: dict[str, list[dict[str, str]]] = field(default_factory=dict)
    violations: list[str] = field(default_factory=list)
    command_faults: CommandFaults = field(default_factory=CommandFaults)
    bandwidth: Bandwidth = field(default_factory=Bandwidth)
    publish_rates: PublishRates = field(default_factory=PublishRates)

    @property
    def is_slowed(self) -> bool:
        """Whether clients may be sending faster than the brokers read."""
        return bool(self.bandwidth.up.limits or self.publish_rates.limits)

    def url(self, scheme: str, authority: str) -> str:
        return f"{_TLS_SCHEME_OF[scheme] if self.ssl_context else scheme}://{authority}"

    def report(self, rule: str) -> None:
        """Record and log a violation."""
        log.warning("a client broke a rule: %s", rule)
        self.violations.append(rule)
