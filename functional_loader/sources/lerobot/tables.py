"""Loads the episodes' numbers into arrays, so that a window anywhere costs no decoding."""

import io
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from functional_loader._util.tensors import Array
from functional_loader.errors import SourceError
from functional_loader.sources.arrow.rows import ArrowRows
from functional_loader.sources.lerobot.metadata import Episode
from functional_loader.storage.block_reads import blaming, survey
from functional_loader.storage.file_set import FileSet


class Tables(NamedTuple):
    """The rows of some episodes, one episode after another.

    Attributes:
        first_rows: Where each episode begins among all the rows of all the files.
    """

    columns: dict[str, Array]
    first_rows: Array


def load_tables(
    files: FileSet, episodes: Sequence[Episode], names: list[str], images: list[str]
) -> Tables:
    """The columns `names`. The files must also have the columns `images`, which are not read."""
    number_of = {files.name(file): file for file in range(len(files))}
    wanted = list(dict.fromkeys([*names, "episode_index"]))
    loaded = survey(files, lambda files, file: _load(files, file, wanted, images))
    before = np.cumsum([0, *(len(columns["episode_index"]) for columns in loaded)])
    runs = [_runs(columns["episode_index"].ravel()) for columns in loaded]
    places = []
    for episode in episodes:
        file = number_of[episode.table]
        own_runs = runs[file].get(episode.number, [])
        places.append((file, _rows_of(episode, own_runs, files.shown(file))))
    columns = {}
    for name in names:
        with blaming(lambda: f"The files of {files.root} disagree on the shape of a feature"):
            columns[name] = np.concatenate([loaded[file][name][rows] for file, rows in places])
        for stored in loaded:
            del stored[name]
    return Tables(columns, np.array([before[file] + rows.start for file, rows in places]))


def _load(files: FileSet, file: int, names: list[str], images: list[str]) -> dict[str, Array]:
    import pyarrow.parquet as pq

    with blaming(lambda: f"{files.shown(file)} is truncated, corrupt or not a Parquet file"):
        # One request for a file of numbers, but none for the bytes of pictures.
        content = files.open(file) if images else io.BytesIO(files.content(file))
        reader = pq.ParquetFile(content, pre_buffer=False)
        if missing := set(names + images).difference(reader.schema_arrow.names):
            raise SourceError(
                f"{files.shown(file)} has no column {min(missing)!r}, which meta/info.json "
                f"promises. It has {reader.schema_arrow.names}. Choose among them with features=."
            )
        table = reader.read(names, use_threads=False)
        return {name: _as_array(table.select([name])) for name in names}


def _as_array(table: Any) -> Array:
    """A table's one column: of numbers where its rows have one shape, and of objects otherwise."""
    import pyarrow as pa

    values, shape = table.column(0).combine_chunks(), [table.num_rows]
    values = getattr(values, "storage", values)
    while hasattr(values, "value_lengths") and len(values) and not values.null_count:
        lengths = values.value_lengths().to_numpy()
        if np.ptp(lengths):
            break
        shape.append(int(lengths[0]))
        values = values.flatten()
    is_number = pa.types.is_integer, pa.types.is_floating, pa.types.is_boolean
    if any(test(values.type) for test in is_number) and not values.null_count:
        numbers: Array = values.to_numpy(zero_copy_only=False)
        return numbers.reshape(shape)
    rows = ArrowRows(table).__getitems__(range(table.num_rows))
    return np.fromiter((row[table.column_names[0]] for row in rows), object, len(rows))


def _runs(numbers: Array) -> dict[int, list[slice]]:
    """For each episode in a file, the runs of rows that have its number."""
    starts = np.flatnonzero(np.diff(numbers, prepend=-1)).tolist()
    runs: dict[int, list[slice]] = {}
    for start, stop in itertools.pairwise([*starts, len(numbers)]):
        runs.setdefault(int(numbers[start]), []).append(slice(start, stop))
    return runs


def _rows_of(episode: Episode, runs: list[slice], file: str) -> slice:
    """The episode's rows, which must be one run of the stated length."""
    lengths = [run.stop - run.start for run in runs]
    if lengths != [episode.length]:
        found = sum(lengths) if len(runs) < 2 else f"them in {len(runs)} places"
        raise SourceError(
            f"Episode {episode.number} should have {episode.length} frames in a row, but {file} "
            f"has {found}. Leave it out with episodes=."
        )
    return runs[0]
