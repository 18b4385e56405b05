"""A simulated Apache Pulsar 5 cluster, for testing clients and applications against faults.

It runs inside the test's process, and speaks Pulsar's binary protocol, dagwatch's WebSocket
protocol and the admin REST API.

- `open_simulator` runs one under trio, and `blocking.open_simulator` on a thread of its own.
- The `Simulator` that they give has the URLs, and operations that change topics and inject faults.
- `simulate` runs a scenario on a mock clock, so that a seed repeats it exactly.
- `Audit` checks that what was sent has been received.

To read the source, start at `_model`, which holds the cluster's state and rules. `_serving` puts
that model on the network, and the modules beside this one are the interface for tests.
"""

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
    # Every run of pytest imports this package for its plugin, so it loads nothing until it is used.
    _DEFINED_IN = {
        "Audit": "._audit",
        "Simulator": "._simulator",
        "StoredMessage": "._simulator",
        "open_simulator": "._opening",
        "simulate": "._replay",
    }

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        if name == "blocking":
            return importlib.import_module(".blocking", __name__)
        # Tracebacks, reprs and pickles show `__module__`. It is set on all names at once, because
        # a program can meet a class, such as `StoredMessage`, that it has never asked for by name.
        for public_name, module in _DEFINED_IN.items():
            value = getattr(importlib.import_module(module, __name__), public_name)
            value.__module__ = __name__
            globals()[public_name] = value
        return globals()[name]

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})


logging.getLogger("broker_sim").addHandler(logging.NullHandler())
