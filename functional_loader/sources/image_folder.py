"""Images in one folder per class. Their order and labels are the same on every machine."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from functional_loader.errors import PipelineError, SourceError
from functional_loader.sources.files import WholeFiles
from functional_loader.sources.zip import ZipMembers, zipped_folder
from functional_loader.storage.file_set import FileSet
from functional_loader.storage.listing import PathLike, find_below, list_files, location_of
from functional_loader.storage.locations import shown
from functional_loader.storage.range_cache import DEFAULT_LIMIT, RangeCache
from functional_loader.storage.selection import choose, warn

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
        root: The folder, as a path or a URL. It may be a zip archive, or lie in one: `a.zip/train`.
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
        location = location_of(root)
        if zipped := zipped_folder(location):
            files = _in_archive(*zipped, cache, cache_limit)
        else:
            files = _in_folder(location, cache, cache_limit)
        where = shown(location).rstrip("/") + "/"
        if not len(files):
            raise SourceError(
                f"{where} holds no images. Expected files such as <class>/a.jpg, "
                f"with one of the extensions {' '.join(_EXTENSIONS)}."
            )
        folders = [_class_folder(files.name(file), where) for file in range(len(files))]
        if zipped and classes is None and len(set(folders)) == 1:
            raise SourceError(
                f"All the images in {where} are in the folder {folders[0]!r}. If that holds the "
                f"classes, pass '{where}{folders[0]}'. If it is a class, pass `classes`."
            )
        self._classes = tuple(sorted(set(folders))) if classes is None else _checked(classes)
        labels = {name: label for label, name in enumerate(self._classes)}
        if unknown := sorted(set(folders) - set(labels)):
            raise SourceError(
                f"{where} has {len(unknown)} class folder(s) that `classes` lacks, such as "
                f"{unknown[0]!r}. Add them to `classes`, or move them away."
            )
        self._labels = np.array([labels[folder] for folder in folders], np.int32)
        super().__init__(files)

    @property
    def classes(self) -> list[str]:
        """The class names: label `i` is `classes[i]`."""
        return list(self._classes)

    @property
    def labels(self) -> NDArray[np.int64]:
        """Each record's label, with no file read: for class weights, or a stratified `split`."""
        return self._labels.astype(np.int64)

    def _record(self, file: int, data: bytes) -> dict[str, Any]:
        return {"image": data, "label": int(self._labels[file])}


def _images(names: list[str], where: str) -> list[str]:
    others = [name for name in names if name.lower().endswith(_OTHER_IMAGES)]
    warn(where, others, "passed over for its extension. Convert it, or use sources.Files.")
    images = [name for name in names if name.lower().endswith(_EXTENSIONS)]
    return choose(images, where, suffixes=(), is_glob=False)


def _in_folder(root: str, cache: PathLike | None, cache_limit: int) -> FileSet:
    kept, found = RangeCache.optional(cache, cache_limit), find_below(root)
    names = [path[len(found.root) :] for path in found.locations]
    images = [found.root + name for name in _images(names, shown(found.root))]
    # A local folder is not asked for sizes: a million more calls would slow the start.
    stats = [found.stats[path] for path in images] if found.stats else None
    return FileSet(shown(found.root), images, stats, kept)


def _in_archive(archive: str, folder: str, cache: PathLike | None, cache_limit: int) -> FileSet:
    members = ZipMembers.of(list_files(archive, cache=cache, cache_limit=cache_limit))
    below = (member for member in range(len(members)) if members.name(member).startswith(folder))
    named = {members.name(member).removeprefix(folder): member for member in below}
    images = _images(list(named), f"{members.root}/{folder}")
    return members.only([named[name] for name in images], folder)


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
