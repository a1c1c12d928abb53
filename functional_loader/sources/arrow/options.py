"""The arguments that all readers of tables share: `columns=` and `fill=`."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from functional_loader.errors import PipelineError, SourceError
from functional_loader.storage.file_set import FileSet


def repeated(names: Sequence[str]) -> str | None:
    """A name that occurs more than once, if any does."""
    return Counter(names).most_common(1)[0][0] if len(set(names)) < len(names) else None


def checked_columns(columns: Iterable[str] | None, argument: str = "columns") -> list[str] | None:
    """The names as a list. A set is sorted, since its own order differs between runs."""
    if columns is None:
        return None
    is_one = isinstance(columns, str) or not isinstance(columns, Iterable)
    names: list[Any] = [columns] if is_one else list(columns)
    if not names or not all(isinstance(name, str) for name in names) or repeated(names) is not None:
        raise PipelineError(
            f"{argument} must be a list of distinct names, or None, not {columns!r}."
        )
    return sorted(names) if isinstance(columns, set | frozenset) else names


def common_columns(
    files: FileSet, names: Sequence[Sequence[str]], counts: Iterable[int], wanted: list[str] | None
) -> list[str]:
    """The keys of a record: `wanted`, or else the columns that every file must have.

    `names` and `counts` are each file's column names and number of rows.
    """
    # A file with no rows may have been written with no columns.
    used = [file for file, count in enumerate(counts) if count]
    columns = wanted or list(names[used[0] if used else 0])
    chosen = set(columns)
    for file in used:
        found = list(names[file])
        twice = repeated([name for name in found if name in chosen])
        if twice is not None:
            raise SourceError(
                f"{files.shown(file)} has more than one column named {twice!r}, but a record is "
                "a dict. Leave it out of columns=."
            )
        if wanted is None and chosen != set(found):
            raise SourceError(
                f"{files.shown(file)} has the columns {found}, but {files.shown(used[0])} has "
                f"{columns}. Name those that all files have in columns=."
            )
        if missing := chosen.difference(found):
            raise SourceError(
                f"{files.shown(file)} has no column {min(missing)!r}. Its columns are {found}."
            )
    return columns


def checked_fill(fill: Mapping[str, Any] | None) -> dict[str, Any]:
    if fill is not None and not isinstance(fill, Mapping):
        raise PipelineError(f'fill must give a value for each column, as in {{"age": {fill!r}}}.')
    return dict(fill or {})


def check_fill_fits(fill: Mapping[str, Any], columns: Sequence[str], schema: Any) -> None:
    """Refuses a fill for a column that is not read, or whose type cannot hold the value."""
    for name, value in fill.items():
        if name not in columns:
            raise PipelineError(f"fill names {name!r}, but the columns read are {list(columns)}.")
        if name in schema.names and value is not None:
            _scalar(name, value, schema.field(name).type)


def filled(table: Any, fill: Mapping[str, Any]) -> Any:
    """A pyarrow `Table` or `RecordBatch` with these values in place of its columns' nulls."""
    import pyarrow as pa

    for name, value in fill.items():
        if value is None or not table[name].null_count:
            continue
        column = table[name]
        column.validate(full=True)  # pyarrow trusts the offsets, which may be corrupt.
        scalar = _scalar(name, value, column.type)
        is_untyped = pa.types.is_null(column.type)
        column = pa.repeat(scalar, len(column)) if is_untyped else column.fill_null(scalar)
        table = table.set_column(table.schema.get_field_index(name), name, column)
    return table


def _scalar(name: str, value: Any, kind: Any) -> Any:
    import pyarrow as pa

    try:
        if pa.types.is_integer(kind) and isinstance(value, float):
            return pa.scalar(value).cast(kind)  # A cast refuses a fraction, and does not drop it.
        return pa.scalar(value, None if pa.types.is_null(kind) else kind)
    except (pa.ArrowException, OverflowError, TypeError):
        raise PipelineError(
            f"fill has {value!r} for the column {name!r}, whose type {kind} cannot hold it."
        ) from None
