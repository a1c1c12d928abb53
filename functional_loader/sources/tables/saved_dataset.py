"""Chooses the Arrow files of a folder that Hugging Face's `save_to_disk` wrote.

Its manifest decides, because `map` and `shuffle` leave files of the same kind beside the data.
"""

import errno
import json
import posixpath

from functional_loader.errors import SourceError
from functional_loader.sources.storage.block_reads import blaming
from functional_loader.sources.storage.file_set import FileSet

MANIFEST, SPLITS = "state.json", "dataset_dict.json"
_LARGEST_MANIFEST = 2**26


def data_files(files: FileSet) -> list[int]:
    """The numbers of the files that hold records, in order."""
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
        if name == MANIFEST and (names := _listed(files, file)) is not None:
            saved[folder] = [f"{folder}/{name}" for name in names]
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
    with blaming(lambda: f"{files.shown(file)} is cut off or damaged"):
        state = json.loads(files.read(file, 0, min(files.size(file), _LARGEST_MANIFEST)))
        if not isinstance(state, dict) or "_data_files" not in state:
            return None
        if state.get("_indices_data_files"):
            raise SourceError(
                f"{files.shown(file)} selects rows by a file of indices, as old versions of "
                "`datasets` did. Load it with `datasets`, and save it again."
            )
        return [entry["filename"] for entry in state["_data_files"]]
