"""`fill=`, and warnings about values that would stop a run when they reach a batch."""

import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from functional_loader.errors import PipelineError
from functional_loader.sources.arrow.buffers import DTYPES


def checked_fill(fill: Mapping[str, Any] | None) -> dict[str, Any]:
    if fill is not None and not isinstance(fill, Mapping):
        raise PipelineError(f'fill must give a value for each column, as in {{"age": {fill!r}}}.')
    return dict(fill or {})


def check_fits(fill: Mapping[str, Any], columns: Sequence[str], schema: Any) -> None:
    for name, value in fill.items():
        if name not in columns:
            raise PipelineError(f"fill names {name!r}, but the columns read are {list(columns)}.")
        if name in schema.names and value is not None:
            _scalar(name, value, schema.field(name).type)


def filled(table: Any, fill: Mapping[str, Any]) -> Any:
    """A pyarrow `Table` or `RecordBatch` with these values in place of its columns' nulls."""
    for name, value in fill.items():
        if value is not None and (column := table[name]).null_count:
            import pyarrow as pa

            column.validate(full=True)  # pyarrow trusts the offsets, which may be damaged.
            scalar = _scalar(name, value, column.type)
            untyped = pa.types.is_null(column.type)
            column = pa.repeat(scalar, len(column)) if untyped else column.fill_null(scalar)
            table = table.set_column(table.schema.get_field_index(name), name, column)
    return table


def _scalar(name: str, value: Any, kind: Any) -> Any:
    import pyarrow as pa

    try:
        if pa.types.is_integer(kind) and isinstance(value, float):
            return pa.scalar(value).cast(kind)  # Unlike the next line, it does not drop a fraction.
        return pa.scalar(value, None if pa.types.is_null(kind) else kind)
    except (pa.ArrowException, OverflowError, TypeError):
        raise PipelineError(
            f"fill has {value!r} for the column {name!r}, whose type {kind} cannot hold it."
        ) from None


def holds_numbers(kind: Any) -> bool:
    return str(kind) in DTYPES


def numbers_with_nulls(table: Any) -> list[str]:
    columns = zip(table.column_names, table.columns, strict=True)
    return [name for name, column in columns if column.null_count and holds_numbers(column.type)]


def warn_of_nulls(where: str, columns: Iterable[str], fill: Mapping[str, Any]) -> None:
    if names := [name for name in columns if name not in fill]:
        warnings.warn(
            f"{where} has nulls in {names}, and a null cannot be batched with numbers. Replace "
            f"them with fill={{{names[0]!r}: ...}}, or fill with None to deal with them in a map.",
            stacklevel=3,
        )


def warn_of_large_integers(where: str, columns: Sequence[str]) -> None:
    if columns:
        warnings.warn(
            f"{where} has integers of 2**63 or more in {list(columns)}, which do not fit a "
            "batch's int64. Pass stored_types=True to keep them as uint64.",
            stacklevel=3,
        )
