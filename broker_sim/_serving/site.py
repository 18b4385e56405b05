"""What every handler can reach: the cluster, the brokers' addresses, and the list of violations."""

import logging
from dataclasses import dataclass, field

from .._model.cluster import Cluster

log = logging.getLogger("broker_sim")


@dataclass
class Site:
    cluster: Cluster
    # For each broker, its URL by scheme.
    urls: list[dict[str, str]] = field(default_factory=list)
    violations: list[str] = field(default_factory=list)

    def report(self, rule: str) -> None:
        log.warning("a client broke a rule: %s", rule)
        self.violations.append(rule)
