"""Shows a result in a notebook."""

from collections.abc import Iterable, Sequence
from typing import Any

from asr_train.core.errors import counted
from asr_train.core.terminal import Table
from asr_train.report.templates import template

_MOST_ROWS = 10


def as_html(parts: Iterable[str | Table | None]) -> str:
    """Sentences and tables. All of it stays text, and MathJax leaves it alone."""
    macros: Any = template("tables.html").module
    return f'<div class="tex2jax_ignore mathjax_ignore">{macros.for_a_notebook(filter(None, parts))}</div>'


def first_rows(heading: Sequence[str], rows: Sequence[Sequence[object]]) -> list[str | Table]:
    """The start of a long list, and how much more there is."""
    if not rows:
        return []
    cells = [list(map(str, row)) for row in rows[:_MOST_ROWS]]
    parts: list[str | Table] = [Table([list(heading), *cells], len(heading))]
    if len(rows) > _MOST_ROWS:
        parts.append(f"And {counted(len(rows) - _MOST_ROWS, 'more row')}.")
    return parts
