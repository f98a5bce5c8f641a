"""Lines and tables that fit a terminal. Anywhere else they are plain, whole and unwrapped, for grep to read."""

import textwrap
from collections.abc import Iterable, Sequence

from rich.console import Console

_INDENT, _GAP = "  ", "  "
_ROWS_ON_A_TERMINAL = 60
_NARROWEST_LAST_COLUMN = 30
# A longer cell pushes the rest of its own row aside, and not that of every row.
_WIDEST_COLUMN = 48


class Page:
    def __init__(self, cuts_tables: bool) -> None:
        self._console = console = Console(markup=False, emoji=False, highlight=False, soft_wrap=True)
        self._width = console.width if console.is_terminal else None
        self._most_rows = _ROWS_ON_A_TERMINAL if console.is_terminal and cuts_tables else None

    def line(self, text: str, style: str | None = None) -> None:
        self._console.print(text, style=style)

    def table(self, headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
        """Only the last column wraps, and its cells may have several lines. Nothing is printed without rows."""
        cells = [["" if cell is None else str(cell) for cell in row] for row in rows]
        if not (shown := cells[: self._most_rows]):
            return
        widths = [min(_WIDEST_COLUMN, max(map(len, column))) for column in zip(headings, *shown, strict=True)]
        self.line("\n" + self._row(headings, widths), "dim")
        print("\n".join(self._row(row, widths) for row in shown))
        if len(shown) < len(cells):
            self.line(f"{_INDENT}and {len(cells) - len(shown)} more, which a pipe or a file gets too", "dim")

    def _row(self, cells: Sequence[str], widths: Sequence[int]) -> str:
        start = _INDENT + "".join(cell.ljust(width) + _GAP for cell, width in zip(cells[:-1], widths, strict=False))
        parts = cells[-1].splitlines()
        if self._width is None:
            return (start + "; ".join(parts)).rstrip()
        if self._width - len(start) < _NARROWEST_LAST_COLUMN:
            return "\n".join([start.rstrip(), *_wrapped(parts, self._width, 3 * _INDENT)])
        return (start + "\n".join(_wrapped(parts, self._width, " " * len(start))).lstrip()).rstrip()


def _wrapped(parts: Sequence[str], width: int, margin: str) -> list[str]:
    wrapper = textwrap.TextWrapper(width, initial_indent=margin, subsequent_indent=margin + _INDENT)
    return [line for part in parts for line in wrapper.wrap(part)]
