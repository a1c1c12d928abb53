"""Sends h5py's objects, which refuse to be pickled, to another process as a path and a name."""

import os
import sys
from typing import Any

from functional_loader.errors import SourceError


def reduce_hdf5(value: Any) -> Any:
    """What a pickler's `reducer_override` gives for an h5py file, group or data set, else None."""
    h5py = sys.modules.get("h5py")
    if h5py is None or type(value) not in (h5py.File, h5py.Group, h5py.Dataset):
        return None
    if not value:
        raise TypeError("it holds an HDF5 file that has been closed")
    file = value.file
    if file.driver in ("core", "fileobj") or not os.path.isfile(file.filename) or not value.name:
        raise TypeError(f"its HDF5 data in {file.filename} has no path that a worker could open")
    if file.mode != "r":
        file.flush()
    name = None if type(value) is h5py.File else value.name
    return _reopen, (os.path.abspath(file.filename), name)


def _reopen(path: str, name: str | None) -> Any:
    import h5py

    try:
        try:
            file = h5py.File(path, "r")
        except OSError:  # The trainer has it open, and locked, for writing. It has flushed it.
            file = h5py.File(path, "r", locking=False)
        return file if name is None else file[name]
    except (OSError, KeyError) as error:
        raise SourceError(
            f"A worker cannot open {name or '/'} in {path}: {error}. "
            "Every worker must see the file at that path."
        ) from None


class Portable:
    """Pickles as the object that it holds, even if that is h5py's."""

    def __init__(self, value: Any) -> None:
        self._value = value

    def __reduce__(self) -> Any:
        return reduce_hdf5(self._value)
