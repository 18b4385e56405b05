"""A simulated Apache Pulsar 5 cluster, for testing against faults. Start with `open_simulator`."""

import logging

from . import blocking
from ._opening import open_simulator
from ._simulator import Simulator, StoredMessage

__all__ = ["Simulator", "StoredMessage", "blocking", "open_simulator"]

logging.getLogger("broker_sim").addHandler(logging.NullHandler())
