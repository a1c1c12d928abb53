"""As `formats`, for the readers whose files another library decodes."""

import pyarrow as pa
import pyarrow.parquet
from array_record.python.array_record_module import ArrayRecordWriter

from functional_loader import sources
from tests.sources import formats
from tests.sources.formats import Example

ROWS = [{"n": n} for n in range(5)]


def parquet(folder):
    pa.parquet.write_table(pa.Table.from_pylist(ROWS), folder / "a", row_group_size=1)
    return Example(sources.Parquet, ["a"], ROWS)


def arrow(folder):
    with pa.ipc.new_file(folder / "a", pa.schema({"n": pa.int64()})) as writer:
        writer.write_table(pa.Table.from_pylist(ROWS))
    return Example(sources.Arrow, ["a"], ROWS)


def array_record(folder):
    writer, records = ArrayRecordWriter(str(folder / "a"), "group_size:1"), [b"x"] * 5
    for record in records:
        writer.write(record)
    writer.close()
    return Example(sources.ArrayRecord, ["a"], records)


EVERY_FORMAT = [*formats.WITHOUT_LISTING, parquet, arrow, array_record]
