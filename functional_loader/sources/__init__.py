"""Readers for the files that people already have. Each is a `Source`: pass it to `fl.source`.

`paths` is a file, a folder, a glob or a list of them, as paths or URLs. `cache` is a local folder
that keeps up to `cache_limit` bytes of what is read from an object store. `columns` names the
columns of a table to read; by default, all of them.
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from functional_loader.caching.read import Cache
    from functional_loader.sources.adapters.chunked import ChunkedArray
    from functional_loader.sources.array_record import ArrayRecord
    from functional_loader.sources.arrow.ipc import Arrow
    from functional_loader.sources.arrow.rows import ArrowTable
    from functional_loader.sources.clips import Clips
    from functional_loader.sources.csv import Csv
    from functional_loader.sources.documents import Documents
    from functional_loader.sources.files import Files
    from functional_loader.sources.huggingface.dataset import HuggingFace
    from functional_loader.sources.image_folder import ImageFolder
    from functional_loader.sources.json_lines import JsonLines, read_json_lines
    from functional_loader.sources.lerobot.episodes import LeRobot
    from functional_loader.sources.mds import MDS
    from functional_loader.sources.parquet import Parquet
    from functional_loader.sources.patches.source import Patches
    from functional_loader.sources.tar.archives import Tar, read_tar
    from functional_loader.sources.tensorstore.slices import TensorStore
    from functional_loader.sources.text_lines import TextLines, read_text_lines
    from functional_loader.sources.tf_example import parse_example
    from functional_loader.sources.tfrecord import TFRecord, read_tfrecord
    from functional_loader.sources.time_windows import TimeWindows
    from functional_loader.sources.tokens import Tokens
    from functional_loader.sources.zip import Zip
    from functional_loader.storage.doubts import allow
    from functional_loader.storage.manifests import with_manifest

__all__ = [
    "MDS",
    "ArrayRecord",
    "Arrow",
    "ArrowTable",
    "Cache",
    "ChunkedArray",
    "Clips",
    "Csv",
    "Documents",
    "Files",
    "HuggingFace",
    "ImageFolder",
    "JsonLines",
    "LeRobot",
    "Parquet",
    "Patches",
    "TFRecord",
    "Tar",
    "TensorStore",
    "TextLines",
    "TimeWindows",
    "Tokens",
    "Zip",
    "allow",
    "parse_example",
    "read_json_lines",
    "read_tar",
    "read_text_lines",
    "read_tfrecord",
    "with_manifest",
]

_HOMES = {
    "ArrayRecord": "sources.array_record",
    "Arrow": "sources.arrow.ipc",
    "ArrowTable": "sources.arrow.rows",
    "Cache": "caching.read",
    "ChunkedArray": "sources.adapters.chunked",
    "Clips": "sources.clips",
    "Csv": "sources.csv",
    "Documents": "sources.documents",
    "Files": "sources.files",
    "HuggingFace": "sources.huggingface.dataset",
    "ImageFolder": "sources.image_folder",
    "JsonLines": "sources.json_lines",
    "LeRobot": "sources.lerobot.episodes",
    "MDS": "sources.mds",
    "Parquet": "sources.parquet",
    "Patches": "sources.patches.source",
    "TFRecord": "sources.tfrecord",
    "Tar": "sources.tar.archives",
    "TensorStore": "sources.tensorstore.slices",
    "TextLines": "sources.text_lines",
    "TimeWindows": "sources.time_windows",
    "Tokens": "sources.tokens",
    "Zip": "sources.zip",
    "allow": "storage.doubts",
    "parse_example": "sources.tf_example",
    "read_json_lines": "sources.json_lines",
    "read_tar": "sources.tar.archives",
    "read_text_lines": "sources.text_lines",
    "read_tfrecord": "sources.tfrecord",
    "with_manifest": "storage.manifests",
}

if not TYPE_CHECKING:  # A type checker that saw `__getattr__` would accept misspelt names.

    def __getattr__(name):
        """Imports a reader when it is first used, so that a program pays only for its own."""
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        module = importlib.import_module(f"functional_loader.{_HOMES[name]}")
        return getattr(module, name)

    def __dir__():
        return sorted({*globals(), *__all__})
