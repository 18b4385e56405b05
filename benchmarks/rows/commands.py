"""`export` and `import`, beside the plainer commands."""

from dataclasses import replace

from benchmarks.rows.row import FLAT, Row
from benchmarks.trial import Trial


def _command(name: str, ours: Trial, base: Trial) -> list[Row]:
    """Its CPU beside a plainer command's, and its memory beside that for a tenth as much."""
    ours, base = (replace(each, count=1_000_000, max_rounds=3) for each in (ours, base))
    counted = replace(ours, calls=f"{ours.calls} of {{count:,}}")
    return [
        Row(f"{name}-cpu", ours, base, 2),
        Row(f"{name}-memory", counted, replace(counted, count=100_000), FLAT, figure="peak MiB"),
    ]


COMMANDS = [
    *_command(
        "export",
        Trial("blocking", "read", "commands.export", "`export`"),
        Trial("blocking", "read", "commands.consume", "`consume --json`"),
    ),
    *_command(
        "import",
        Trial("blocking", "produce", "commands.import_", "`import`"),
        Trial("blocking", "produce", "commands.produce", "`produce`"),
    ),
]
