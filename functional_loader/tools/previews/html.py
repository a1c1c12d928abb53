"""A sheet as one HTML file that needs nothing else, runs no script and fetches nothing."""

import base64
import struct
import zlib
from collections.abc import Iterable, Iterator, Sequence
from html import escape

import numpy as np

from functional_loader._util.tensors import Array
from functional_loader.tools.previews.sheet import Segment, Sheet

_HEAD = """\
<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy"
 content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width, initial-scale=1">
<style>
:root { color-scheme: light dark }
body { font: 14px/1.4 system-ui, sans-serif; margin: 24px }
h1 { font-size: 18px; overflow-wrap: anywhere }
h2 { font-size: 15px; margin: 24px 0 8px; overflow-wrap: anywhere }
pre { overflow-x: auto }
table { border-collapse: collapse }
th, td { padding: 3px 16px 3px 0; text-align: left; vertical-align: top; min-width: 2.5em;
  border-bottom: 1px solid #8884; overflow-wrap: anywhere }
.grid { display: grid; gap: 12px; grid-template-columns: repeat(auto-fill, minmax(140px, 1fr)) }
figure { margin: 0; font-size: 12px; overflow-wrap: anywhere }
img { width: 100%; aspect-ratio: 1; object-fit: contain; background: #8882 }
.wide { grid-template-columns: repeat(auto-fill, minmax(min(480px, 100%), 1fr)) }
.wide img { aspect-ratio: auto; max-height: 160px; object-position: left }
img.small { image-rendering: pixelated }
.row { display: flex; margin: 3px 0; font-size: 12px; line-height: 22px }
.row b { flex: none; width: 28px; font-weight: normal }
.row span { flex-basis: 0; min-width: 0; overflow: hidden; white-space: nowrap; color: #000;
  text-indent: 4px; text-overflow: ellipsis }
</style>
"""


def page(sheet: Sheet) -> bytes:
    """The content of the HTML file."""
    return (_HEAD + "\n".join(_parts(sheet)) + "\n</html>\n").encode()


def _parts(sheet: Sheet) -> Iterator[str]:
    yield _tag("title", sheet.title) + _tag("h1", sheet.title)
    yield _tag("pre", "\n".join(sheet.stages))
    yield _table(("field", "shape", "dtype", "range"), sheet.fields)
    for name, (pictures, owners) in sheet.pictures.items():
        figures = map(_figure, pictures.pixels, map(sheet.caption, owners))
        kind = "grid wide" if pictures.wide else "grid"
        yield f'{_tag("h2", name)}<div class="{kind}">{"".join(figures)}</div>'
    for name, rows in sheet.segments.items():
        yield _tag("h2", name)
        for row, segments in enumerate(rows):
            yield f'<div class="row"><b>{row}</b>{"".join(map(_segment, segments))}</div>'
    columns = [list(map(str, range(len(sheet.records)))), sheet.records, *sheet.values.values()]
    yield _tag("h2", "Rows") + _table(("row", "records", *sheet.values), zip(*columns, strict=True))


def _tag(name: str, text: str) -> str:
    return f"<{name}>{escape(text)}</{name}>"


def _table(head: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = ["".join(_tag("th", cell) for cell in head)]
    lines += ["".join(_tag("td", cell) for cell in row) for row in rows]
    return "<table>" + "\n".join(f"<tr>{line}</tr>" for line in lines) + "</table>"


def _figure(pixels: Array, caption: list[str]) -> str:
    source = "data:image/png;base64," + base64.b64encode(_png(pixels)).decode()
    kind = "small" if max(pixels.shape) < 128 else "large"
    image = f'<img class="{kind}" alt="{escape(caption[0])}" src="{source}">'
    return f"<figure>{image}<figcaption>{'<br>'.join(map(escape, caption))}</figcaption></figure>"


def _segment(segment: Segment) -> str:
    style = f"flex-grow: {segment.length}; background: {segment.colour}"
    about = escape(f"{segment.record or f'segment {segment.id}'}: {segment.length:,} tokens")
    return f'<span style="{style}" title="{about}">{escape(segment.record)}</span>'


def _png(pixels: Array) -> bytes:
    """Encodes RGB pixels as a PNG. That is simple enough that a page needs no Pillow."""
    height, width, _ = pixels.shape
    lines = np.pad(pixels.reshape(height, -1), ((0, 0), (1, 0)))  # A 0 means no filter.
    header = b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)
    chunks = header, b"IDAT" + zlib.compress(lines.tobytes()), b"IEND"
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
        for chunk in chunks
    )
