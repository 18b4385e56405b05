"""`dagwatch import`."""

import click


@click.command("import")
def import_() -> None:
    """Send an export's messages to a topic."""
