"""What all charts share. matplotlib is imported only when one is drawn."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

# SVG text is left for the browser to render in its own fonts. Mathtext is off, because a name may contain `$`.
STYLE: Any = {
    "svg.fonttype": "none",
    "font.size": 9,
    "text.parse_math": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
}
_COLOURS = ("1f77b4", "ff7f0e", "2ca02c", "d62728", "9467bd", "8c564b", "e377c2", "7f7f7f", "bcbd22", "17becf")


def colour(place: int) -> str:
    return f"#{_COLOURS[place % len(_COLOURS)]}"


@contextmanager
def inline_chart(charts: dict[str, str], title: str) -> Iterator[Any]:
    """Yields axes to draw on, and then adds their SVG element to `charts`."""
    import matplotlib
    from matplotlib.figure import Figure

    with matplotlib.rc_context(STYLE):
        figure = Figure((4.6, 2.7))
        yield figure.add_axes((0.13, 0.16, 0.84, 0.8))
        text = io.StringIO()
        figure.savefig(text, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    charts[title] = "<svg" + text.getvalue().partition("<svg")[2]
