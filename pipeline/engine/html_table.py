"""The table that a result displays as in a notebook."""

import html
from collections.abc import Iterable, Sequence

from rcnn.datasets.summary import escape_unprintable


def format_html_table(rows: Sequence[Sequence[str]], notes: Iterable[str] = (), *, caption: str = "") -> str:
    """Return a table whose first row is the header, and one paragraph per note. All text is escaped."""
    lines = [
        "".join(_format_element("td" if index else "th", cell) for cell in row)
        for index, row in enumerate(rows)
    ]
    head, *body = (f"<tr>{line}</tr>" for line in lines)
    title = _format_element("caption", caption) if caption else ""
    paragraphs = "".join(_format_element("p", note) for note in notes)
    # These classes keep MathJax from typesetting the text between two dollar signs.
    return (
        '<div class="tex2jax_ignore mathjax_ignore">'
        f"<table>{title}<thead>{head}</thead><tbody>{''.join(body)}</tbody></table>{paragraphs}</div>"
    )


def _format_element(tag: str, text: str) -> str:
    return f'<{tag} style="text-align: left">{html.escape(escape_unprintable(text))}</{tag}>'
