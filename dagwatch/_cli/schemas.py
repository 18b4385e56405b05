"""`dagwatch schemas`."""

import click


@click.group("schemas")
def schemas() -> None:
    """Show a topic's schemas."""
