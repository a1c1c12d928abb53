"""Gives records the types that a data set's card states, as `datasets` does.

Class labels become their numbers, and text, numbers and times are converted into one another.
Other features, such as images, come as they are stored.
"""

import datetime
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from functional_loader.errors import SourceError

_LISTS = ("list", "large_list", "sequence", "feature")
_KINDS = {
    "text": r"(large_)?string",
    "integer": r"u?int\d+",
    "float": r"float\d*|double|halffloat",
    "bool": "bool",
    "time": r"timestamp.*",
    "date": r"date\d+.*",
}


@dataclass(frozen=True)
class Feature:
    """The stated type of a column, or of a part of one.

    Attributes:
        kind: A key of `_KINDS`, or "label", "list", "struct" or "other".
        dtype: Arrow's name for the type of a single value.
        labels: For a class label, the number of each name.
        item: For a list, the type of its items.
        fields: For a struct, the type of each field.
    """

    kind: str
    dtype: str = ""
    labels: dict[str, int] = field(default_factory=dict)
    item: "Feature | None" = None
    fields: "dict[str, Feature]" = field(default_factory=dict)

    @property
    def class_names(self) -> list[str]:
        """The names of a class label, or of a list of them such as a sentence's tags."""
        return self.item.class_names if self.item else list(self.labels)

    def convert(self, value: Any) -> Any:
        """The value with this type. Raises `ValueError` or `TypeError` if it cannot have it."""
        if value is None:
            return None
        if self.kind == "struct" and isinstance(value, dict):
            converted = {name: kind.convert(value.get(name)) for name, kind in self.fields.items()}
            return value | converted
        # Long lists of numbers are left as they are, since converting them would be slow.
        if self.item and isinstance(value, list) and self.item.kind not in ("integer", "float"):
            return list(map(self.item.convert, value))
        if self.kind == "label" and isinstance(value, str):
            return self._label_number(value)
        if self.kind == "text" and not isinstance(value, str):
            return _as_text(value)
        if self.kind == "integer" and type(value) is not int:
            if isinstance(value, float) and not value.is_integer():
                raise ValueError(f"{value} is not a whole number")
            return int(value)
        if self.kind == "float":
            return float(value)
        if self.kind == "bool" and value in (0, 1):
            return bool(value)
        if self.kind in ("time", "date") and isinstance(value, str):
            time = datetime.datetime.fromisoformat(value) if value else None
            return time.date() if time and self.kind == "date" else time
        return value

    def changes(self, stored: Any) -> bool:
        """Whether `convert` is needed for values of this pyarrow type."""
        if self.item:
            return hasattr(stored, "value_type") and self.item.changes(stored.value_type)
        if self.kind == "struct":
            shared = (own for own in getattr(stored, "fields", ()) if own.name in self.fields)
            return any(self.fields[own.name].changes(own.type) for own in shared)
        stored_kind = _kind_of(str(getattr(stored, "value_type", stored)))
        if self.kind in ("label", "time", "date"):
            return stored_kind == "text"
        return "other" not in (self.kind, stored_kind) and self.kind != stored_kind

    def _label_number(self, name: str) -> int | None:
        if name in self.labels:
            return self.labels[name]
        if re.fullmatch(r"-1|\d+", name) and int(name) < len(self.labels):
            return int(name)
        if not name:
            return None
        raise ValueError(f"{name!r} is none of the classes {list(self.labels)!r:.200}")


def _as_text(value: Any) -> str:
    if isinstance(value, bool | dict | list):
        return json.dumps(value, separators=(",", ":"))
    return str(value).removesuffix(".0")


def _kind_of(dtype: str) -> str:
    return next((kind for kind, names in _KINDS.items() if re.fullmatch(names, dtype)), "other")


def parse_features(stated: Any) -> dict[str, Feature]:
    """The type of each column, from a card's YAML (a list) or from `datasets`' JSON (a dict)."""
    if isinstance(stated, list):
        return {str(column["name"]): _parse(column) for column in stated}
    return {name: _parse(column) for name, column in (stated or {}).items()}


def _parse(stated: Any) -> Feature:
    if isinstance(stated, str):
        return Feature(_kind_of(stated), stated)
    if isinstance(stated, list):  # In YAML the fields of a struct, and in JSON a list's one type.
        if all(isinstance(entry.get("name"), str) for entry in stated):
            return Feature("struct", fields=parse_features(stated))
        return Feature("list", item=_parse(stated[0]))
    if stated.get("_type") == "ClassLabel" or "class_label" in stated:
        names = stated.get("class_label", stated).get("names") or []
        if isinstance(names, dict):
            names = [names[number] for number in sorted(names, key=int)]
        return Feature("label", labels={str(name): number for number, name in enumerate(names)})
    if stated.get("_type", "Value") not in ("Value", "List", "LargeList", "Sequence"):
        return Feature("other")
    for key in ("dtype", "struct", *_LISTS):
        if stated.get(key):
            inner = _parse(stated[key])
            return Feature("list", item=inner) if key in _LISTS else inner
    return Feature("other")


def csv_types(features: dict[str, Feature]) -> dict[str, str]:
    """`Csv`'s `types=`. Text must be read as text, or `007` would lose its zeros."""
    types = {}
    for name, feature in features.items():
        if feature.kind in ("text", "label", "time", "date"):
            types[name] = "string"
        elif feature.kind == "integer":
            types[name] = "uint64" if feature.dtype == "uint64" else "int64"
        elif feature.kind == "float":
            types[name] = feature.dtype
    return types


class Converted:
    """The records of a source or a block, with some of their columns converted."""

    def __init__(self, rows: Any, features: dict[str, Feature], where: str) -> None:
        self._rows, self._features, self._where = rows, features, where

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> Any:
        return self._record(self._rows[index])

    def __getitems__(self, indices: Sequence[int]) -> list[Any]:
        return list(map(self._record, self._rows.__getitems__(indices)))

    def value(self, column: str, stored: Any) -> Any:
        """One value of a column, converted."""
        try:
            return self._features[column].convert(stored)
        except (ValueError, TypeError) as error:
            raise SourceError(
                f"A value in the column {column!r} of {self._where} does not have the type that "
                f"the card states: {error}. To ignore the card, pass "
                f"sources.allow({self._where!r}, 'settings') in place of the path."
            ) from error

    def _record(self, stored: Any) -> Any:
        if not isinstance(stored, dict):
            return stored
        return stored | {name: self.value(name, stored.get(name)) for name in self._features}
