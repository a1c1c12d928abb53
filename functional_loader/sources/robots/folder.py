"""The folder of a LeRobot data set, and the files of its metadata."""

import io
import json
from collections.abc import Sequence
from typing import Any

from functional_loader.errors import SourceError
from functional_loader.sources.storage.block_reads import blaming
from functional_loader.sources.storage.dataset_folder import DatasetFolder
from functional_loader.sources.storage.file_set import FileSet


class Folder(DatasetFolder):
    def files(self, names: Sequence[str]) -> FileSet:
        if missing := [name for name in names if name not in self.names]:
            raise SourceError(
                f"{self.shown} has no {missing[0]}. Name the folder of a whole LeRobot data set, "
                "which holds meta/ and data/."
            )
        return super().files(names)

    def parquet(self, name: str) -> Any:
        """A pyarrow `ParquetFile`."""
        import pyarrow.parquet as pq

        with blaming(lambda: f"{name} of {self.shown} is cut off or damaged"):
            return pq.ParquetFile(io.BytesIO(self.files([name]).content(0)), pre_buffer=False)


def json_of(file: FileSet) -> Any:
    with blaming(lambda: f"{file.shown(0)} is damaged"):
        return json.loads(file.content(0))
