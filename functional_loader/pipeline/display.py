"""Shows a pipeline's stages as text, and as HTML for notebooks.

In the HTML, everything that a user wrote is escaped, so it stays text.
"""

from collections.abc import Iterator
from html import escape

from functional_loader.pipeline.stages.base import Stages

_MOST_PARTS_IN_TEXT, _MOST_PARTS_IN_HTML = 6, 12
_BOX = "border: 1px solid #8886; border-radius: 4px; padding: 2px 8px; margin: 2px 0"


def outline(stages: Stages, indent: str = "") -> Iterator[str]:
    """A line for each stage, with a combination's first few parts beneath it."""
    for number, stage in enumerate(stages):
        yield f"{indent}{'  .' if number else ''}{stage!r}"
        parts = list(stage.parts("").items())
        for branch, part in parts[:_MOST_PARTS_IN_TEXT]:
            yield f"{indent}    {branch[1:]}:"
            yield from outline(part, indent + "      ")
        if len(parts) > _MOST_PARTS_IN_TEXT:
            yield f"{indent}    and {len(parts) - _MOST_PARTS_IN_TEXT} more"


def as_html(stages: Stages) -> str:
    """A box for each stage from the top down, with a combination's parts side by side above it."""
    style = "display: inline-block; font: 13px/1.5 monospace; text-align: left"
    return f'<div style="{style}">{_column(stages)}</div>'


def _column(stages: Stages) -> str:
    boxes = []
    for stage in stages:
        parts = list(stage.parts("").items())
        shown = [
            f"<div><i>{escape(branch[1:])}</i>{_column(part)}</div>"
            for branch, part in parts[:_MOST_PARTS_IN_HTML]
        ]
        if len(parts) > _MOST_PARTS_IN_HTML:
            shown.append(f"<div>and {len(parts) - _MOST_PARTS_IN_HTML:,} more</div>")
        if shown:
            style = "display: flex; flex-wrap: wrap; gap: 8px; align-items: flex-end"
            boxes.append(f'<div style="{style}">{"".join(shown)}</div>')
        verb, bracket, arguments = repr(stage).partition("(")
        boxes.append(f'<div style="{_BOX}"><b>{escape(verb)}</b>{bracket}{escape(arguments)}</div>')
    return "".join(boxes)
