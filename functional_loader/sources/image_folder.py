"""Images in one folder per class. Their order and labels are the same on every machine."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

import numpy as np

from functional_loader.errors import PipelineError, SourceError
from functional_loader.sources.files import WholeFiles
from functional_loader.sources.storage.cache import DEFAULT_LIMIT, RangeCache
from functional_loader.sources.storage.choosing import choose, warn
from functional_loader.sources.storage.file_set import FileSet
from functional_loader.sources.storage.listing import PathLike, find_below, location_of
from functional_loader.sources.storage.locations import shown

# Part of the order's format: another extension would change which files are records.
_EXTENSIONS = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".avif", ".gif", ".bmp"),
    *(".tif", ".tiff", ".ppm", ".pgm", ".pbm", ".pnm", ".jp2"),
)
_OTHER_IMAGES = (".heic", ".heif", ".jxl", ".j2k", ".tga", ".exr", ".dng", ".cr2", ".nef", ".dcm")


class ImageFolder(WholeFiles):
    """Images under `root/<class>/`. A record is `{"image": encoded bytes, "label": int}`.

    Files are chosen by extension, in any letter case and at any depth, and come in code-point
    order of their relative paths. Links are followed. Hidden entries and `__MACOSX` are ignored.

    Args:
        root: The folder, as a path or a URL.
        classes: The class names in label order. Pass the training set's `classes` to a validation
            set, so that their labels agree even if it lacks a class. By default, the sorted names
            of the folders that hold images.
        cache: A local folder that keeps what is read from an object store.
        cache_limit: The most bytes that `cache` holds.
    """

    def __init__(
        self,
        root: PathLike,
        classes: Iterable[str] | None = None,
        *,
        cache: PathLike | None = None,
        cache_limit: int = DEFAULT_LIMIT,
    ) -> None:
        kept = RangeCache.optional(cache, cache_limit)
        found = find_below(location_of(root))
        where = shown(found.root)
        names = [path[len(found.root) :] for path in found.locations]
        images = [found.root + name for name in _images(names, where)]
        if not images:
            raise SourceError(
                f"{where} holds no images. Expected files such as <class>/a.jpg, "
                f"with one of the extensions {' '.join(_EXTENSIONS)}."
            )
        folders = [_class_folder(path[len(found.root) :], where) for path in images]
        self._classes = tuple(sorted(set(folders))) if classes is None else _checked(classes)
        labels = {name: label for label, name in enumerate(self._classes)}
        if unknown := sorted(set(folders) - set(labels)):
            raise SourceError(
                f"{where} has {len(unknown)} class folder(s) that `classes` lacks, such as "
                f"{unknown[0]!r}. Add them to `classes`, or move them away."
            )
        self._labels = np.array([labels[folder] for folder in folders], np.int32)
        # A local folder is not asked for sizes: a million more calls would slow the start.
        stats = [found.stats[path] for path in images] if found.stats else None
        super().__init__(FileSet(where, images, stats, kept))

    @property
    def classes(self) -> list[str]:
        """The class names: label `i` is `classes[i]`."""
        return list(self._classes)

    def _record(self, file: int, data: bytes) -> dict[str, Any]:
        return {"image": data, "label": int(self._labels[file])}


def _images(names: list[str], where: str) -> list[str]:
    others = [name for name in names if name.lower().endswith(_OTHER_IMAGES)]
    warn(where, others, "passed over for its extension. Convert it, or use sources.Files.")
    images = [name for name in names if name.lower().endswith(_EXTENSIONS)]
    return choose(images, where, suffixes=(), is_glob=False)


def _class_folder(name: str, root: str) -> str:
    folder, slash, _ = name.partition("/")
    if not slash:
        raise SourceError(
            f"{root}{name} is in no class folder. Move it to {root}<class>/, "
            "or use sources.Files for images without labels."
        )
    return folder


def _checked(classes: Iterable[str]) -> tuple[str, ...]:
    ordered = isinstance(classes, Iterable) and not isinstance(classes, str | set | frozenset)
    names = tuple(classes) if ordered else ()
    if not names or not all(isinstance(name, str) for name in names):
        raise PipelineError(f"classes must be a list of folder names, not {classes!r:.80}.")
    name, count = Counter(names).most_common(1)[0]
    if count > 1:
        raise PipelineError(f"classes holds {name!r} {count} times. Give each name once.")
    return tuple(map(str, names))
