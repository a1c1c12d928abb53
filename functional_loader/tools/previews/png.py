"""A sheet as one PNG, drawn by Pillow."""

import io
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from functional_loader._util.extras import require
from functional_loader._util.tensors import Array
from functional_loader.tools.previews.sheet import Segment, Sheet

_MARGIN, _GAP, _LINE, _SIDE, _COLUMNS = 16, 8, 17, 128, 8
_WIDTH = _COLUMNS * (_SIDE + _GAP) - _GAP
_GREY = "#555555"


def pillow(module: str) -> Any:
    return require(f"PIL.{module}", "images", "A PNG preview")


def poster(sheet: Sheet) -> bytes:
    """The content of the PNG file."""
    canvas = _Canvas()
    canvas.heading(sheet.title)
    canvas.table([("field", "shape", "dtype", "range"), *sheet.fields])
    for name, (pictures, owners) in sheet.pictures.items():
        canvas.heading(name)
        canvas.grid(
            pictures.pixels, list(map(sheet.caption, owners)), 2 if pictures.wide else _COLUMNS
        )
    for name, rows in sheet.segments.items():
        canvas.heading(name)
        for row, segments in enumerate(rows):
            canvas.strip(row, segments)
    if not sheet.pictures and (sheet.values or not sheet.segments):
        numbers = list(map(str, range(len(sheet.records))))
        lines = zip(numbers, sheet.records, *sheet.values.values(), strict=True)
        canvas.heading("Rows")
        canvas.table([("row", "records", *sheet.values), *lines])
    return canvas.png()


class _Canvas:
    """Lays things out from the top down, and draws them once the height is known."""

    def __init__(self) -> None:
        self._image = pillow("Image")
        self._small, self._large = _font(12), _font(15)
        self._y = 0
        self._strokes: list[Callable[[Any], Any]] = []
        self._pictures: list[tuple[Any, tuple[int, int]]] = []

    def _text(self, x: float, y: int, text: str, width: float, **style: Any) -> None:
        """Text that is shortened to fit `width`: at its end or, with `keep_end`, at its start."""
        style = {"font": self._small, "fill": "black", **style}
        keep_end = style.pop("keep_end", False)
        kept = text = text[-200:] if keep_end else text[:200]
        while kept and style["font"].getlength(text) > width:
            kept = kept[1:] if keep_end else kept[:-1]
            text = kept and (f"...{kept}" if keep_end else f"{kept}...")
        self._strokes.append(lambda pen: pen.text((_MARGIN + x, y), text, **style))

    def heading(self, text: str) -> None:
        self._text(0, self._y + _MARGIN, text, _WIDTH, font=self._large)
        self._y += _MARGIN + _LINE + _GAP

    def table(self, lines: Sequence[Sequence[str]]) -> None:
        columns = list(zip(*lines, strict=True))
        widths = [max(map(self._small.getlength, column)) + 3 * _GAP for column in columns]
        most = _WIDTH  # If the table is too wide, only its widest columns are narrowed.
        while most > 6 * _GAP and sum(min(width, most) for width in widths) > _WIDTH:
            most -= _GAP
        for number, line in enumerate(lines):
            x = 0.0
            for cell, width in zip(line, widths, strict=True):
                colour = "black" if number else _GREY
                self._text(x, self._y, cell, min(width, most) - _GAP, fill=colour)
                x += min(width, most)
            self._y += _LINE

    def grid(self, pictures: list[Array], captions: list[list[str]], columns: int) -> None:
        """Pictures in rows of `columns`, each with its caption's lines beneath it."""
        width = (_WIDTH + _GAP) // columns - _GAP
        height = _SIDE + len(captions[0]) * _LINE + _GAP + 2
        for row, pixels in enumerate(pictures):
            x, y = row % columns * (width + _GAP), self._y + row // columns * height
            scale, ways = min(_SIDE / len(pixels), width / pixels.shape[1]), self._image.Resampling
            size = [max(round(side * scale), 1) for side in pixels.shape[1::-1]]
            way = ways.NEAREST if scale > 1 else ways.LANCZOS
            place = _MARGIN + x + (width - size[0]) // 2, y + (_SIDE - size[1]) // 2
            self._pictures.append((self._image.fromarray(pixels).resize(size, way), place))
            first, *values = captions[row]
            number, _, name = first.partition("  ")
            indent, y = self._small.getlength(f"{number}  "), y + _SIDE + 2
            self._text(x, y, number, width, fill=_GREY)
            self._text(x + indent, y, name, width - indent, keep_end=True)
            for line, value in enumerate(values, 1):
                self._text(x, y + line * _LINE, value, width, fill=_GREY)
        self._y += -(-len(pictures) // columns) * height

    def strip(self, row: int, segments: list[Segment]) -> None:
        """A packed row, as a bar with a colour for each segment."""
        x, y = 28.0, self._y
        scale = (_WIDTH - x) / sum(segment.length for segment in segments)
        self._text(0, y + 3, str(row), x, fill=_GREY)
        for segment in segments:
            width = segment.length * scale
            box = _MARGIN + x, y, _MARGIN + x + width, y + _LINE + 3
            self._strokes.append(partial(_rectangle, box, segment.colour))
            self._text(x + 4, y + 3, segment.record, width - _GAP, keep_end=True)
            x += width
        self._y += _LINE + 7

    def png(self) -> bytes:
        image = self._image.new("RGB", (_WIDTH + 2 * _MARGIN, self._y + _MARGIN), "white")
        pen = pillow("ImageDraw").Draw(image)
        for picture, place in self._pictures:
            image.paste(picture, place)
        for stroke in self._strokes:
            stroke(pen)
        image.save(file := io.BytesIO(), "PNG")
        return file.getvalue()


def _rectangle(box: tuple[float, ...], colour: str, pen: Any) -> None:
    pen.rectangle(box, fill=colour)


def _font(size: int) -> Any:
    """A font of the system if there is one, since Pillow's own has few letters."""
    fonts = pillow("ImageFont")
    for name in ("DejaVuSans.ttf", "Arial.ttf", "arial.ttf"):
        with suppress(OSError, ImportError):
            return fonts.truetype(name, size)
    return fonts.load_default(size)
