"""`dagwatch export`."""

import click


@click.command("export")
def export() -> None:
    """Write a topic's messages to a file."""
