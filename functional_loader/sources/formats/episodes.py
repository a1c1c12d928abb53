"""Where each episode begins, in memory that grows with the episodes and not with the rows."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from functional_loader.errors import PipelineError
from functional_loader.progress import progress_bar
from functional_loader.sources.adapters.arrays import Columns
from functional_loader.sources.adapters.description import describe
from functional_loader.sources.protocol import Source
from functional_loader.tensors import Array, to_numpy

_IDS_AT_ONCE, _RECORDS_AT_ONCE = 2**16, 2**10


def episode_bounds(source: Source | Columns, episodes: Any) -> Array:
    """Each episode's first row, and then the number of rows."""
    rows = len(source)
    if episodes is None:
        return np.array([0, rows])
    if isinstance(episodes, str):
        return _runs(_field(source, episodes), rows)
    given = to_numpy(episodes)
    if given.shape[:1] == (rows,):
        return _runs((given[at : at + _IDS_AT_ONCE] for at in range(0, rows, _IDS_AT_ONCE)), rows)
    if given.ndim == 1 and given.dtype.kind in "iu" and (given >= 0).all() and given.sum() == rows:
        return np.concatenate([[0], np.cumsum(given, dtype=np.int64)])
    raise PipelineError(
        f"episodes must be a field's name, an id for each of the {rows} rows, or lengths that add "
        f"up to {rows}, not {given.dtype} values of shape {given.shape}. "
        "If they are where the episodes end, pass np.diff(ends, prepend=0)."
    )


def check_fields(source: Source | Columns, names: list[Any]) -> list[Any]:
    """The fields of the source's records, which must include `names`."""
    if not isinstance(source, Columns) and not len(source):
        return names
    record = source.tree if isinstance(source, Columns) else source[0]
    if not isinstance(record, Mapping):
        raise PipelineError(
            f"TimeWindows needs records that are dicts, not {type(record).__name__}. "
            'Name the fields by passing a dict of columns, as in {"x": array}.'
        )
    for name in names:
        if name not in record:
            raise PipelineError(f"The records have no field {name!r}, only {list(record)}.")
    return list(record)


def _field(source: Source | Columns, name: str) -> Iterator[Any]:
    check_fields(source, [name])
    step = _IDS_AT_ONCE if isinstance(source, Columns) else _RECORDS_AT_ONCE
    with progress_bar("Finding episodes", len(source), "row") as bar:
        for start in range(0, len(source), step):
            rows = list(range(start, min(start + step, len(source))))
            if isinstance(source, Columns):
                yield describe(source.tree[name]).read(rows)
            else:
                yield [record[name] for record in describe(source).read(rows)]
            bar.update(len(rows))


def _runs(pieces: Iterator[Any], rows: int) -> Array:
    """The bounds of the runs of equal ids."""
    starts, at, last = [], 0, None
    for piece in pieces:
        ids = np.asarray(piece).reshape(len(piece), -1)
        if (ids != ids).any():
            raise PipelineError("An episode's id is NaN. Give every row the id of its episode.")
        begins = last is None or (ids[0] != last).any()
        starts.append(at + np.flatnonzero(np.append(begins, (ids[1:] != ids[:-1]).any(axis=1))))
        at, last = at + len(ids), ids[-1]
    return np.concatenate([*starts, [rows]])
