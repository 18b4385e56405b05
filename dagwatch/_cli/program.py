"""How the program ends when something is wrong, whichever command was running."""

import errno
import io
import os
import re
import sys
from typing import Any

import click

from .common import explain

_JWT = re.compile(r"eyJ[\w-]+\.[\w-]+\.[\w-]*")


class Program(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        _prepare_streams()
        try:
            return super().invoke(ctx)
        except KeyboardInterrupt:
            sys.exit(130)
        except click.exceptions.NoArgsIsHelpError:
            raise
        except click.ClickException as error:
            # Any argument may be quoted in it, and one of them may be a misplaced token.
            vars(error)["message"] = _JWT.sub("<hidden>", explain(error.message))
            raise
        except OSError as error:
            if error.errno == errno.EPIPE:
                raise  # click ends quietly
            _drop_unwritable_output()
            raise click.ClickException(explain(error)) from None


def _prepare_streams() -> None:
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:  # closed by the shell
            setattr(sys, name, open(os.devnull, mode))  # noqa: SIM115
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # for names that the locale lacks


def _drop_unwritable_output() -> None:
    """Python would try again as it exits, and report that in its own way."""
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
