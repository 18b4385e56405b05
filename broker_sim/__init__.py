"""A simulated Apache Pulsar 5 cluster, for testing against faults. Start with `open_simulator`."""

import logging

from ._simulator import Simulator, StoredMessage, open_simulator

__all__ = ["Simulator", "StoredMessage", "open_simulator"]

logging.getLogger("broker_sim").addHandler(logging.NullHandler())
