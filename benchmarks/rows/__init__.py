"""Every comparison, by table. The order of the rows is the order of the runs."""

from benchmarks.rows.bounds import BOUNDS
from benchmarks.rows.commands import COMMANDS
from benchmarks.rows.growth import GROWTH
from benchmarks.rows.others import OTHERS
from benchmarks.rows.row import Row
from benchmarks.rows.services import SERVICES
from benchmarks.rows.splits import SPLITS
from benchmarks.rows.targets import TARGETS

__all__ = ["TABLES", "Row"]

TABLES = {
    "services": SERVICES,
    "targets": TARGETS,
    "others": OTHERS,
    "growth": GROWTH,
    "commands": COMMANDS,
    "splits": SPLITS,
    "bounds": BOUNDS,
}
