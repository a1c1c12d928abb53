"""Decompressed copies of files, for a reader that needs offsets."""

import os
from collections.abc import Iterator

from functional_loader._util.text import progress_bar
from functional_loader.storage import local
from functional_loader.storage.compression import decompressed
from functional_loader.storage.file_set import FileSet
from functional_loader.storage.indexes import digest_of, one_at_a_time
from functional_loader.storage.locations import unsigned
from functional_loader.storage.writing import open_folder


def decompressed_copies(files: FileSet) -> list[str]:
    """The copies' paths. They keep the files' names, and are made again if any file changes."""
    every = range(len(files))
    key = digest_of([(unsigned(files.location(file)), *files.stat(file)) for file in every])
    path = os.path.join(local.cache_folder("unpacked"), key.hex()[:40])
    folder = open_folder(path)
    with one_at_a_time(path), progress_bar("Decompressing", len(files), "file") as bar:
        for file in every:
            if not folder.exists(files.name(file)):
                with folder.writing(files.name(file)) as copy:
                    copy.writelines(_chunks(files, file))
            bar.update(1)
    return [folder.root + files.name(file) for file in every]


def _chunks(files: FileSet, file: int) -> Iterator[bytes]:
    """A generator, so that `decompressed` cannot take a failure to write for corruption."""
    with decompressed(files, file) as stream:
        while chunk := stream.read(2**20):
            yield chunk
