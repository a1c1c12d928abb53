"""An Arrow table in memory, with the options of the readers of tables."""

from collections.abc import Iterable, Mapping
from typing import Any

from functional_loader._util.extras import require
from functional_loader.errors import PipelineError
from functional_loader.sources.arrow import nulls
from functional_loader.sources.arrow.rows import ArrowRows
from functional_loader.sources.arrow.table_files import checked_columns


class ArrowTable(ArrowRows):
    """The rows of a table in memory, as dicts. Lists of numbers come as NumPy arrays.

    Args:
        table: A pyarrow table, or what `pyarrow.table` takes, such as a data frame.
        columns: The names of the columns to keep. By default, all of them.
        stored_types: Whether single numbers keep their column's type, such as float32 or uint64.
        fill: For some columns, the value that replaces a null.
    """

    def __init__(
        self,
        table: Any,
        columns: Iterable[str] | None = None,
        *,
        stored_types: bool = False,
        fill: Mapping[str, Any] | None = None,
    ) -> None:
        pa = require("pyarrow", "arrow", "sources.ArrowTable")
        table, fill = pa.table(table), nulls.checked_fill(fill)
        if wanted := checked_columns(columns):
            if missing := set(wanted).difference(names := table.column_names):
                raise PipelineError(f"There is no column {min(missing)!r}, only {names}.")
            table = table.select(wanted)
        nulls.check_fits(fill, table.column_names, table.schema)
        super().__init__(nulls.filled(table, fill), stored_types=stored_types)
        nulls.warn_of_nulls("The Arrow table", nulls.numbers_with_nulls(table), fill)
        if not stored_types:
            unsigned = [field.name for field in table.schema if field.type == "uint64"]
            maximum = require("pyarrow.compute", "arrow", "sources.ArrowTable").max
            large = [name for name in unsigned if (maximum(table[name]).as_py() or 0) >= 2**63]
            nulls.warn_of_large_integers("The Arrow table", large)
