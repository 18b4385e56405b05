"""`dagwatch dead-letters`."""

import click


@click.group("dead-letters")
def dead_letters() -> None:
    """List dead letters, and replay them."""
