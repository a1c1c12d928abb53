"""The `Arrow` source: IPC files and streams, and the folders of Hugging Face's `save_to_disk`.

Opening reads only the headers of messages. Uncompressed local files are memory-mapped, and all
others are read one record batch at a time.
"""

import errno
import io
import json
import posixpath
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from functional_loader._util.extras import require
from functional_loader._util.lru import Recent
from functional_loader._util.strings import bounds_of
from functional_loader._util.tensors import Array
from functional_loader.errors import SourceError
from functional_loader.sources.arrow import messages as ipc
from functional_loader.sources.arrow.messages import KIND, NUMBER, START, STOP
from functional_loader.sources.arrow.rows import ArrowRows
from functional_loader.sources.arrow.table_files import FileFields, TableFiles, fields_of
from functional_loader.storage import local, memory_maps
from functional_loader.storage.block_reads import blaming, survey
from functional_loader.storage.file_set import FileSet

MANIFEST, SPLITS = "state.json", "dataset_dict.json"
_LARGEST_MANIFEST = 2**26
# How many mapped files a process keeps (they hold no descriptor), and how many views of their
# columns (2 KB each).
_MAPS, _VIEWS = 1024, 2**14


class Arrow(TableFiles):
    """The rows of Arrow IPC files or streams, as dicts. Lists of numbers come as NumPy arrays.

    It reads Feather 2 files too, and the folder of a Hugging Face data set's `save_to_disk`.
    A block is a record batch.

    Uncompressed local files are memory-mapped. A stream must end with the mark that closing its
    writer adds, since a truncated one would otherwise pass for a short one. Hugging Face's features
    are not decoded.
    """

    _BLOCK = "record batch"
    _SUFFIXES = (".arrow", ".arrows", ".feather", ".ipc", MANIFEST, SPLITS)
    _REQUIRES = "pyarrow", "arrow"

    def _survey(self, files: FileSet) -> tuple[Sequence[FileFields], list[Array]]:
        fields, batches, others = zip(*survey(files, _contents), strict=True)
        # Tables of messages. The others are each file's schema and dictionaries.
        self._batches, self._others = np.concatenate(batches), np.concatenate(others)
        self._other_bounds = bounds_of(np.array(list(map(len, others))))
        self._fetches_blocks = ipc.COMPRESSED_BATCH not in self._batches[:, KIND]
        self._mapped = self._fetches_blocks and not files.remote
        return fields, [found[:, NUMBER] for found in batches]

    def _open(self, files: FileSet) -> Array:
        self._files = files.only(_data_files(files))
        counts = super()._open(self._files)
        if self._mapped:
            self._decoded = Recent(1 + _VIEWS // max(len(self._columns), 1))
        else:
            self.read_block = self._read_block
        self._heads: Recent[tuple[bytes, Any]] = Recent(64)
        self._maps: Recent[Any] = Recent(_MAPS)
        return counts

    def _block(self, block: int) -> ArrowRows:
        if self._mapped:
            file, _ = self._file_blocks.locate(block)
            memory_maps.check_mapped(self._files.location(file), self._files.stat(file))
        return super()._block(block)

    def _schema(self, file: int) -> Any:
        return _schema(self._files, file, self._others[self._other_bounds[file]])[1]

    def _decode(self, file: int, number: int) -> Any:
        """Hands pyarrow a stream of just the schema, this batch's dictionaries and this batch."""
        batch = self._batches[self._file_blocks.bounds[file] + number]
        others = self._others[self._other_bounds[file] : self._other_bounds[file + 1]]
        schema, options = self._heads.get(file, partial(self._head, file, others[0]))
        messages = np.array([*_dictionaries(others, batch), batch])
        starts, stops = messages[:, START].tolist(), messages[:, STOP].tolist()
        if self._mapped:
            data = self._maps.get(file, partial(_map, self._files, file))
            parts = [data[start:stop] for start, stop in zip(starts, stops, strict=True)]
        else:
            parts = self._files.read_ranges([file] * len(starts), starts, stops)
        decoded = _library().ipc.open_stream(_Parts([schema, *parts]), options=options)
        table = decoded.read_next_batch()
        # Sending a batch to other workers follows its offsets, and a bad one would crash pyarrow.
        table.validate(full=not self._mapped)
        return table

    def _head(self, file: int, message: Array) -> tuple[bytes, Any]:
        """A file's schema message, and the options that make pyarrow decode only `_columns`."""
        data, schema = _schema(self._files, file, message)
        wanted = set(self._columns)
        fields = [number for number, name in enumerate(schema.names) if name in wanted]
        return data, _library().ipc.IpcReadOptions(use_threads=False, included_fields=fields)


class _Parts(io.RawIOBase):
    """Whole messages as one stream, without copying them."""

    def __init__(self, parts: Sequence[Any]) -> None:
        self._parts = [memoryview(part) for part in reversed(parts)]

    def readable(self) -> bool:
        return True

    def read(self, size: int | None = -1, /) -> Any:
        if not self._parts or not size:
            return b""
        part = self._parts.pop()
        if size < len(part):
            self._parts.append(part[size:])
        return part[:size]


def _library() -> Any:
    return require("pyarrow", "arrow", "sources.Arrow")


def _contents(files: FileSet, file: int) -> tuple[FileFields, Array, Array]:
    """A file's columns, the messages of its record batches, and its other messages."""
    where = files.shown(file)
    with blaming(lambda: f"{where} is truncated, corrupt or not an Arrow IPC file"):
        messages = ipc.find_messages(files, file)
    is_batch = np.isin(messages[:, KIND], (ipc.BATCH, ipc.COMPRESSED_BATCH))
    with blaming(lambda: f"{where} has a schema that pyarrow cannot read"):
        _, schema = _schema(files, file, messages[0])
        return fields_of(schema), messages[is_batch], messages[~is_batch]


def _schema(files: FileSet, file: int, message: Array) -> tuple[bytes, Any]:
    kind, start, stop, _ = message.tolist()
    data = ipc.schema_message(kind, files.read(file, start, stop))
    return data, _library().ipc.open_stream(data).schema


def _dictionaries(others: Array, batch: Array) -> Array:
    """The messages that make up the dictionaries in force at a batch."""
    found: Array = others[1:]
    if not len(found) or others[0, KIND] == ipc.FOOTER:
        return found
    found = found[found[:, START] < batch[START]]
    needed = np.ones(len(found), bool)
    for number in np.unique(found[:, NUMBER]):
        same = found[:, NUMBER] == number
        replaced = np.flatnonzero(same & (found[:, KIND] == ipc.DICTIONARY)).max(initial=0)
        needed[:replaced] &= ~same[:replaced]
    return np.asarray(found[needed])


def _map(files: FileSet, file: int) -> Any:
    """The file's bytes. Unlike one of Python's, pyarrow's map outlives its descriptor."""
    try:
        with _library().memory_map(files.location(file)) as mapped:
            return memoryview(mapped.read_buffer())
    except OSError as error:
        raise local.unreadable(files.shown(file), error) from error


def _data_files(files: FileSet) -> list[int]:
    """The numbers of the files that hold records, in order.

    In a folder that `save_to_disk` wrote, its manifest decides, because `map` and `shuffle` leave
    other Arrow files beside the data.
    """
    paths = [files.shown(file) for file in range(len(files))]
    numbers = {path: file for file, path in enumerate(paths)}
    saved = {}
    for path, file in numbers.items():
        folder, name = posixpath.split(path)
        if name == SPLITS:
            splits = [posixpath.dirname(other) for other in paths if other.endswith(MANIFEST)]
            raise SourceError(
                f"{folder} holds the splits of a data set, which must not be read as one. "
                f"Name one of {splits}."
            )
        listed_names = _listed(files, file) if name == MANIFEST else None
        if listed_names is not None:
            saved[folder] = [f"{folder}/{listed}" for listed in listed_names]
    chosen = []
    for file, path in enumerate(paths):
        folder, name = posixpath.split(path)
        if folder not in saved and not name.endswith(".json"):
            chosen.append(file)
        elif folder in saved and name == MANIFEST:
            if missing := [listed for listed in saved[folder] if listed not in numbers]:
                raise SourceError(
                    f"{missing[0]} is missing, though {path} lists it. Restore the file."
                ) from FileNotFoundError(errno.ENOENT, "no such file")
            chosen += [numbers[listed] for listed in saved[folder]]
    if not chosen:
        raise SourceError(f"There is no Arrow file in {files.root}. Check the path.")
    return chosen


def _listed(files: FileSet, file: int) -> list[str] | None:
    """The names in a manifest, or None if the file is something else of that name."""
    with blaming(lambda: f"{files.shown(file)} is truncated or corrupt"):
        state = json.loads(files.read(file, 0, min(files.size(file), _LARGEST_MANIFEST)))
        if not isinstance(state, dict) or "_data_files" not in state:
            return None
        if state.get("_indices_data_files"):
            raise SourceError(
                f"{files.shown(file)} selects rows by a file of indices, as old versions of "
                "`datasets` did. Load it with `datasets`, and save it again."
            )
        return [entry["filename"] for entry in state["_data_files"]]
