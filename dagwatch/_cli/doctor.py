"""`dagwatch doctor`."""

import click


@click.command("doctor")
def doctor() -> None:
    """Check the way to a cluster, and its settings."""
