"""The simulator's own tests run as the fault tests do: in memory, on a mock clock."""

from tests.faults.conftest import *  # noqa: F403
from tests.faults.connecting.conftest import wire  # noqa: F401
