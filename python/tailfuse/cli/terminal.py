"""Printing in which every string is text: never markup, an escape sequence or a new line."""

import sys
from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.table import Table

from tailfuse.records.text import printable

_PIPE_WIDTH = 200


def say(line: object = "") -> None:
    print(printable(line))


def warn(line: object) -> None:
    print(printable(line), file=sys.stderr)


def table(names: Sequence[str], figures: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Columns of names, then of figures. An empty row is a gap. No cell is ever cut short."""
    shown = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for title in names:
        shown.add_column(title, overflow="fold")
    for title in figures:
        shown.add_column(title, justify="right", overflow="fold")
    for row in rows:
        if row:
            shown.add_row(*map(printable, row))
        else:
            shown.add_section()
    width = None if sys.stdout.isatty() else _PIPE_WIDTH
    Console(markup=False, highlight=False, emoji=False, width=width).print(shown)
