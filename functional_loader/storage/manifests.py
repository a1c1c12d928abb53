"""A manifest is one file with what one host learnt by opening a source, for the others to read.

It is a zip archive of recorded answers, which docs/stored-files.md specifies. The readers run as
they do without it, so a source has the same order and identity either way.
"""

import datetime
import io
import json
import zipfile
import zlib
from collections.abc import Callable
from typing import TypeVar

from functional_loader.errors import PipelineError, SourceError
from functional_loader.storage.listing import PathLike, location_of, one_file
from functional_loader.storage.locations import shown
from functional_loader.storage.recording import Recording, using
from functional_loader.storage.writing import open_folder

T = TypeVar("T")

_VERSION = 1
_HEADER = "manifest.json"
_WRITE = "Write it on one host with write=True, before the others open it."


def with_manifest(path: PathLike, make: Callable[[], T], *, write: bool = False) -> T:
    """Opens sources with the listings and indexes that one host has stored, in a few requests.

    Args:
        path: The manifest's path or URL.
        make: Opens the sources, as in `lambda: Tar("s3://bucket/train/*.tar")`. What it returns,
            such as a source or a pipeline, is returned.
        write: List and index the data itself, and store the manifest in place of any other.

    Local files, and a bucket's folder of up to 10,000 objects, are listed again, and a change is an
    error on opening for readers with an index. Otherwise a changed file is an error when it is
    read, and added files are left out. A manifest does not cover `TensorStore`, or files whose
    server gives neither an ETag nor a time.
    """
    if not callable(make):
        raise PipelineError(
            f"with_manifest takes a function that opens the source, not a {type(make).__name__}. "
            "Put `lambda:` before it."
        )
    location = location_of(path)
    if not write:
        with using(_read(location)):
            return make()
    parent, _, name = location.rpartition("/")
    folder = open_folder(parent + "/")
    recording = Recording(shown(location), None, {})
    with using(recording):
        made = make()
    folder.write(name, _archive(recording.answers))
    return made


def _archive(answers: dict[str, bytes]) -> bytes:
    now = datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.writestr(_HEADER, json.dumps({"version": _VERSION, "written": now}))
        for name in sorted(answers):
            archive.writestr(name, answers[name])
    return content.getvalue()


def _read(location: str) -> Recording:
    where = shown(location)
    try:
        with zipfile.ZipFile(io.BytesIO(_content(location))) as archive:
            header = json.loads(archive.read(_HEADER))
            if header["version"] != _VERSION:
                raise SourceError(
                    f"{where} is a manifest of version {header['version']}, and this release "
                    f"reads version {_VERSION}. {_WRITE}"
                )
            answers = {name: archive.read(name) for name in archive.namelist()}
            return Recording(where, header["written"], answers)
    except (zipfile.BadZipFile, zlib.error, EOFError, KeyError, RuntimeError, ValueError) as error:
        raise SourceError(f"{where} is corrupt, or is not a manifest. {_WRITE}") from error


def _content(location: str) -> bytes:
    try:
        file = one_file(location)
    except SourceError as error:
        if isinstance(error.__cause__, FileNotFoundError):
            raise SourceError(f"There is no manifest at {shown(location)}. {_WRITE}") from error
        raise
    return file.content(0)
