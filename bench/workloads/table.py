"""Parquet with 14 float32 and 26 int64 columns, in row groups of 50,000; 8,192 rows a batch.

The padded list is one more column, of 1 to 40 int32.
"""

from functools import partial

import numpy as np

from bench.contenders import Contender, ours

BLOCKS, BATCH = 5, 8192
UNIT = "rows"
FILES = ["table", "table_lists"]


def consume(batch):
    for column in batch.values():
        column[-1]
    return len(column), len(column)


def with_ours(data, key="table", stored_types=True, **options):
    import functional_loader as fl
    from functional_loader.sources import Parquet

    rows = fl.source(Parquet(data[key], stored_types=stored_types)).shuffle(blocks=BLOCKS)
    collate = fl.PadToLongest() if key == "table_lists" else None
    return ours(rows.batch(BATCH, collate=collate), **options)


def by_hand(data):
    """Reads some row groups, shuffles their rows in NumPy, and cuts them into batches."""
    import pyarrow.parquet as pq

    file, rng = pq.ParquetFile(data["table"]), np.random.default_rng(0)
    while True:
        for groups in rng.permutation(file.num_row_groups).reshape(-1, BLOCKS):
            table = file.read_row_groups(groups.tolist())
            order = rng.permutation(table.num_rows)
            columns = {name: table[name].to_numpy()[order] for name in table.column_names}
            for start in range(0, table.num_rows, BATCH):
                yield {name: column[start : start + BATCH] for name, column in columns.items()}


CONTENDERS = [
    Contender("functional_loader, stored types", "ours", with_ours),
    Contender("functional_loader, inline", "ours", partial(with_ours, workers=0)),
    Contender("functional_loader, default types", "ours", partial(with_ours, stored_types=False)),
    Contender(
        "functional_loader, with a padded list", "ours", partial(with_ours, key="table_lists")
    ),
    Contender("pyarrow and NumPy by hand", "peer", by_hand),
]
