"""The progress bar, which is drawn on standard error if that is a terminal."""

import os
import stat
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import BinaryIO


@contextmanager
def progress_bar(
    verb: str, *, reads: BinaryIO | None = None, total: int | None = None, hidden: bool = False
) -> Iterator[Callable[[int, int], None]]:
    """Show a bar, and beside it a count such as "12 sent", where `verb` is "sent".

    It yields a function that takes how far to advance the bar, and the count so far. The bar is
    full at `total`, or at the size of the file `reads`. If neither is known, it pulses.
    """
    if hidden or not sys.stderr.isatty() or (reads and reads.isatty()):
        yield lambda _step, _count: None
        return
    from rich import progress  # imported late, to spare the other commands the time
    from rich.console import Console

    if reads and stat.S_ISREG((about := os.fstat(reads.fileno())).st_mode):
        total = about.st_size
    columns = (
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        "{task.fields[count]:,} " + verb,
    )
    console = Console(stderr=True)
    with progress.Progress(*columns, console=console, transient=True, redirect_stdout=False) as bar:
        task = bar.add_task("", total=total, count=0)
        yield lambda step, count: bar.update(task, advance=step, count=count)
