"""Sends open HDF5 and netCDF objects to another process, as a path and a name.

h5py and netCDF4 refuse to pickle them. The other process opens the file again, for reading.
"""

import os
import sys
from typing import Any

from functional_loader.errors import SourceError


def reduce_hdf5(value: Any) -> Any:
    """How to pickle a file, group or array of h5py or netCDF4. None for any other value."""
    h5py, netcdf = sys.modules.get("h5py"), sys.modules.get("netCDF4")
    if h5py and type(value) in (h5py.File, h5py.Group, h5py.Dataset):
        return _reduce_h5py(value, is_file=type(value) is h5py.File)
    if netcdf and type(value) in (netcdf.Dataset, netcdf.Group, netcdf.Variable):
        return _reduce_netcdf(value, is_variable=type(value) is netcdf.Variable)
    return None


class Portable:
    """Pickles as the object that it holds, even under a pickler that does not know h5py."""

    def __init__(self, value: Any) -> None:
        self._value = value

    def __reduce__(self) -> Any:
        return reduce_hdf5(self._value)


def _reduce_h5py(value: Any, is_file: bool) -> Any:
    if not value:
        raise TypeError("it holds an HDF5 file that has been closed")
    file = value.file
    if file.driver in ("core", "fileobj") or not os.path.isfile(file.filename) or not value.name:
        raise TypeError(f"its HDF5 data in {file.filename} has no path that a worker could open")
    if file.mode != "r":
        file.flush()
    return _reopen_h5py, (os.path.abspath(file.filename), None if is_file else value.name)


def _reopen_h5py(path: str, name: str | None) -> Any:
    import h5py

    try:
        try:
            file = h5py.File(path, "r")
        except OSError:  # The trainer has it open for writing, which locks it. It was flushed.
            file = h5py.File(path, "r", locking=False)
        return file if name is None else file[name]
    except (OSError, KeyError) as error:
        raise _cannot_open(path, name, error) from None


def _reduce_netcdf(value: Any, is_variable: bool) -> Any:
    group = value.group() if is_variable else value
    if not group.isopen():
        raise TypeError("it holds a netCDF file that has been closed")
    path = group.filepath()
    if not os.path.isfile(path):
        raise TypeError(f"its netCDF data in {path} has no path that a worker could open")
    name = f"{group.path}/{value.name}" if is_variable else group.path
    variables = [value] if is_variable else group.variables.values()
    # Without these, a worker would mask or scale what the trainer's process does not.
    modes = {each.name: (each.mask, each.scale, each.always_mask) for each in variables}
    return _reopen_netcdf, (os.path.abspath(path), name.strip("/"), modes)


def _reopen_netcdf(path: str, name: str, modes: dict[str, tuple[bool, bool, bool]]) -> Any:
    import netCDF4

    try:
        file = netCDF4.Dataset(path)
        found = file[name] if name else file
    except (OSError, LookupError) as error:
        raise _cannot_open(path, name, error) from None
    group = found.group() if isinstance(found, netCDF4.Variable) else found
    for variable, (mask, scale, always_mask) in modes.items():
        group[variable].set_auto_mask(mask)
        group[variable].set_auto_scale(scale)
        group[variable].set_always_mask(always_mask)
    return found


def _cannot_open(path: str, name: str | None, error: Exception) -> SourceError:
    return SourceError(
        f"A worker cannot open {name or '/'} in {path}: {error}. "
        "Every worker must see the file at that path, and no process may be writing it."
    )
