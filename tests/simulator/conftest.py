"""The simulator's own tests run as the fault tests do: in memory, on a mock clock."""

from tests.faults.conftest import *  # noqa: F403
