"""Reports for people, and for programs."""

import json
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from hpcdev.log import printable

if TYPE_CHECKING:
    from rich.console import Console


def print_json(data: object) -> None:
    print(json.dumps(data, indent=2))


def console() -> "Console":
    """Names and paths stay text: no markup, no emoji, and no line is wrapped or cut."""
    from rich.console import Console

    return Console(markup=False, emoji=False, highlight=False, soft_wrap=True, width=10_000)


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    from rich.cells import cell_len

    # rich's Table pads the last column, and the blanks would wrap in a narrow terminal.
    cells = [["-" if cell is None else printable(str(cell)) for cell in row] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(header, *cells, strict=True)]

    def line(row: Sequence[str]) -> str:
        pairs = zip(row, widths, strict=True)
        return "  ".join(cell + " " * (width - cell_len(cell)) for cell, width in pairs).rstrip()

    print_text(line(header), "bold")
    print_text("\n".join(map(line, cells)))


def print_text(text: str, style: str | None = None) -> None:
    console().print("\n".join(map(printable, text.split("\n"))), style=style)
