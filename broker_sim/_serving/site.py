"""What every handler can reach: the cluster, the brokers' addresses, and the list of violations."""

import logging
import ssl
from dataclasses import dataclass, field

from .._model.cluster import Cluster
from .interference import Interference
from .tokens import Tokens

log = logging.getLogger("broker_sim")

_TLS_SCHEME_OF = {"pulsar": "pulsar+ssl", "ws": "wss", "http": "https"}


@dataclass
class Site:
    cluster: Cluster
    tokens: Tokens
    ssl_context: ssl.SSLContext | None
    # For each broker, its URL by the plaintext name of its scheme.
    urls: list[dict[str, str]] = field(default_factory=list)
    violations: list[str] = field(default_factory=list)
    interference: Interference = field(default_factory=Interference)

    def url(self, scheme: str, authority: str) -> str:
        return f"{_TLS_SCHEME_OF[scheme] if self.ssl_context else scheme}://{authority}"

    def report(self, rule: str) -> None:
        log.warning("a client broke a rule: %s", rule)
        self.violations.append(rule)
