"""A simulated Apache Pulsar 5 cluster, for testing against faults. Start with `open_simulator`."""

import importlib
import logging
from typing import TYPE_CHECKING

__all__ = ["Audit", "Simulator", "StoredMessage", "blocking", "open_simulator", "simulate"]

if TYPE_CHECKING:
    from . import blocking
    from ._audit import Audit
    from ._opening import open_simulator
    from ._replay import simulate
    from ._simulator import Simulator, StoredMessage
else:
    # Loaded on first use, since every run of pytest imports this package for its plugin.
    _HOMES = {
        "Audit": "._audit",
        "Simulator": "._simulator",
        "StoredMessage": "._simulator",
        "open_simulator": "._opening",
        "simulate": "._replay",
    }

    def __getattr__(name: str) -> object:
        if name == "blocking":
            return importlib.import_module(".blocking", __name__)
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(_HOMES[name], __name__), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})


logging.getLogger("broker_sim").addHandler(logging.NullHandler())
