"""`python -m dagwatch`, which is the `dagwatch` command."""

from ._cli import main

main(prog_name="dagwatch")
