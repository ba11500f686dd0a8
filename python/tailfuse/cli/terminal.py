"""Printing in which every string is text: never markup, an escape sequence or a new line."""

import contextlib
import io
import signal
import sys
import threading
from collections.abc import Iterable, Iterator, Sequence

from rich import box
from rich.console import Console
from rich.table import Table

from tailfuse.records.text import printable

_PIPE_WIDTH = 200


@contextlib.contextmanager
def interruptible() -> Iterator[None]:
    """For work that leaves nothing to clean up: Ctrl-C ends the process, even inside the engine.

    Python's own handler would wait for the call into C++ to return.
    """
    handled = signal.getsignal(signal.SIGINT) is signal.default_int_handler
    if not handled or threading.current_thread() is not threading.main_thread():
        yield
        return
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)


def spell_out_unencodable() -> None:
    """Let standard output escape what its encoding lacks, as standard error does."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


def say(line: object = "") -> None:
    print(printable(line))


def warn(line: object) -> None:
    print(printable(line), file=sys.stderr)


def table(names: Sequence[str], figures: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Columns of names, then of figures. An empty row is a gap. No entry is ever cut short."""
    width = None if sys.stdout.isatty() else _PIPE_WIDTH
    console = Console(markup=False, highlight=False, emoji=False, width=width)

    def entry(value: object) -> str:
        """Escaped here, so that the columns allow for it."""
        encoded = printable(value).encode(console.encoding, "backslashreplace")
        return encoded.decode(console.encoding)

    shown = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for title in names:
        shown.add_column(title, overflow="fold")
    for title in figures:
        shown.add_column(title, justify="right", overflow="fold")
    for row in rows:
        if row:
            shown.add_row(*map(entry, row))
        else:
            shown.add_section()
    console.print(shown)
