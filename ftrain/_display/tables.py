"""A titled table with notes, as text for a terminal and as HTML for a notebook."""

import html
import unicodedata
from collections.abc import Collection, Sequence
from dataclasses import dataclass

# No colour is set but a translucent grey, so the page's theme shows through. The classes keep MathJax off a "$".
_BOX = '<div class="tex2jax_ignore mathjax_ignore" style="overflow-x:auto;margin-bottom:0.6em">'
_TABLE = "border-collapse:collapse;table-layout:auto;margin:0.4em 0;color:inherit;font-variant-numeric:tabular-nums"
_CELL = "padding:0.2em 0.7em;vertical-align:top;max-width:none"
_RULE = "border-top:1px solid rgba(128,128,128,0.35)"


@dataclass(frozen=True)
class Table:
    """A titled table with notes. Every string is plain text, which may come from a user: both renderings escape it.

    Examples:
        >>> print(Table("Leaves", ("path", "values"), [("w", "1,024"), ("bias", "8")], ["None is tied."], {"values"}))
        Leaves
          path  values
          w      1,024
          bias       8
          None is tied.
    """

    title: str
    columns: Sequence[str] = ()
    """The headings. Without them the rows have no header."""
    rows: Sequence[Sequence[str]] = ()
    """A row may omit its last cells. A row whose first cell is empty continues the row above."""
    notes: Sequence[str] = ()
    numeric: Collection[str] = ()
    """The columns that are aligned to the right."""

    def __str__(self) -> str:
        grid = [[_printable(cell) for cell in row] for row in self._grid()]
        widths = [max(map(_width, column)) for column in zip(*grid)]
        lines = ["  ".join(self._padded(k, cell, widths[k]) for k, cell in enumerate(row)).rstrip() for row in grid]
        return "\n  ".join([_printable(self.title), *lines, *map(_printable, self.notes)])

    def html(self) -> str:
        grid, fragments = self._grid(), [_BOX, f"<div><b>{escape(self.title)}</b></div>"]
        if grid:
            head = f"<thead>{self._row(grid.pop(0), 'th')}</thead>" if self.columns else ""
            body = "".join(self._row(row, "td") for row in grid)
            fragments.append(f'<table style="{_TABLE}">{head}<tbody>{body}</tbody></table>')
        fragments += [f'<div style="white-space:pre-wrap">{escape(note)}</div>' for note in self.notes]
        return "".join([*fragments, "</div>"])

    def _grid(self) -> list[list[str]]:
        """The header and the rows, padded to the same length."""
        rows = [self.columns, *self.rows] if self.columns and self.rows else self.rows
        length = max(map(len, rows), default=0)
        return [[*row, *[""] * (length - len(row))] for row in rows]

    def _is_numeric(self, k: int) -> bool:
        return k < len(self.columns) and self.columns[k] in self.numeric

    def _padded(self, k: int, cell: str, width: int) -> str:
        room = " " * (width - _width(cell))
        return room + cell if self._is_numeric(k) else cell + room

    def _row(self, row: Sequence[str], tag: str) -> str:
        cells = []
        for k, cell in enumerate(row):
            side, wrap = "right" if self._is_numeric(k) else "left", "pre-wrap" if len(cell) > 32 else "pre"
            cells.append(f'<{tag} style="{_CELL};text-align:{side};white-space:{wrap}">{escape(cell)}</{tag}>')
        rule = f";{_RULE}" if tag == "td" and row and row[0] else ""
        return f'<tr style="background:none{rule}">{"".join(cells)}</tr>'


def escape(text: str) -> str:
    return html.escape(_printable(text))


def number(value: float) -> str:
    """Format a number: rounded to an integer from 1,000 up to 1e10, and otherwise to four significant digits.

    Examples:
        >>> [number(value) for value in (65536.0, 0.123456, 3e-5, float("nan"))]
        ['65,536', '0.1235', '3e-05', 'nan']
    """
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e10 else f"{value:.4g}"


def _printable(text: str) -> str:
    """Escape line breaks, terminal codes and other unprintable characters."""
    return text if text.isprintable() else "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def _width(text: str) -> int:
    """The width of `text` in terminal cells."""
    return sum(0 if unicodedata.combining(c) else 1 + (unicodedata.east_asian_width(c) in "WF") for c in text)
