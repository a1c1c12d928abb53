"""Images in one folder for each class. Their order and labels are the same on every machine.

A folder is refused if it joins splits, if it holds images that would be left out, or if its labels
would differ from those of the training folder beside it.
"""

import os
import posixpath
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from functional_loader.errors import PipelineError, SourceError
from functional_loader.sources.changes import ChangeCheck
from functional_loader.sources.files import WholeFiles
from functional_loader.sources.zip import ZipMembers, zipped_folder
from functional_loader.storage import checksums, local, recording, selection
from functional_loader.storage.doubts import Doubt, example, refuse
from functional_loader.storage.file_set import FileSet
from functional_loader.storage.listing import (
    PathLike,
    find_below,
    folder_if_present,
    list_files,
    location_of,
)
from functional_loader.storage.locations import is_hidden, is_http, is_url, shown
from functional_loader.storage.range_cache import DEFAULT_LIMIT, RangeCache

# Part of the order's format: another extension would change which files are records.
_EXTENSIONS = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".avif", ".gif", ".bmp"),
    *(".tif", ".tiff", ".ppm", ".pgm", ".pbm", ".pnm", ".jp2"),
)
_OTHER_IMAGES = (
    *(".heic", ".heif", ".hif", ".jxl", ".j2k", ".jpf", ".jpx", ".tga", ".exr", ".hdr", ".dcm"),
    *(".dng", ".cr2", ".cr3", ".nef", ".arw", ".orf", ".raf", ".rw2", ".psd", ".svg", ".pcx"),
    *(".dib", ".mpo", ".apng", ".qoi", ".jpg.gz", ".png.gz", ".nii", ".nii.gz"),
)
_HELD_OUT_WORD = re.compile(
    r"(?<![a-z])(test(ing)?|val(id|idation)?|dev|eval(uation)?)(?![a-z])", re.I
)


class ImageFolder(WholeFiles):
    """Images under `root/<class>/`. A record is `{"image": encoded bytes, "label": int}`.

    Files are chosen by extension, in any letter case and at any depth, and come in code-point
    order of their relative paths. Links are followed. Hidden entries and `__MACOSX` are ignored.

    Args:
        root: The folder, as a path or a URL. It may be a zip archive, or lie in one: `a.zip/train`.
        classes: The class names in label order. Pass the training set's `classes` to a validation
            set, so that their labels agree even if it lacks a class. By default, the sorted names
            of the folders that hold images, which is an error if a `train` folder beside this one
            has other labels.
        cache: A local folder that keeps what is read from an object store.
        cache_limit: The most bytes that `cache` holds.

    The extensions are jpg, jpeg, jpe, jfif, png, webp, avif, gif, bmp, tif, tiff, ppm, pgm, pbm,
    pnm and jp2. An image directly under `root` is an error. Read images without labels with
    `Files`.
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
        zipped = zipped_folder(location)
        if zipped:
            files = _in_archive(*zipped, root, cache, cache_limit)
        else:
            files = _in_folder(location, root, cache, cache_limit)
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
        if classes is None:
            _check_against_training(location, self._classes)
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

    def _checksums(self) -> list[checksums.Checksum]:
        return [checksums.with_values(found, self._labels) for found in super()._checksums()]

    def _earlier_checksum(self, files: int, records: int) -> checksums.Checksum:
        of_files = super()._earlier_checksum(files, records)
        return checksums.with_values(of_files, self._labels[:records])

    def _record(self, file: int, data: bytes) -> dict[str, Any]:
        return {"image": data, "label": int(self._labels[file])}


class _LocalImages(FileSet):
    """Local files that must not change after this moment."""

    def __init__(self, root: str, locations: Sequence[str]) -> None:
        self._changes = ChangeCheck()
        super().__init__(root, locations, None, None)
        self._changes.wait_for_tick()

    def read_whole(self, files: Sequence[int]) -> list[bytes]:
        if not self._changes.applies():
            return super().read_whole(files)
        contents = [self._read_unchanged(self.location(file)) for file in files]
        for file, data in zip(files, contents, strict=True):
            self._refuse_lfs_pointer(file, data)
        return contents

    def _read_unchanged(self, path: str) -> bytes:
        try:
            with open(path, "rb", buffering=0) as file:
                data = file.readall()
                found = os.fstat(file.fileno())
            self._changes.check_file(path, found, "it was edited or replaced")
        except OSError as error:
            raise local.unreadable(path, error) from error
        return data


def _is_image(name: str) -> bool:
    return name.lower().endswith(_EXTENSIONS)


def _images(names: list[str], where: str, root: PathLike) -> list[str]:
    """The names that are records. `root` is what the user gave, which may allow some doubts."""
    images = selection.choose(list(filter(_is_image, names)))
    doubts = list(selection.joined_splits(images, where, "Name one split's folder."))
    others = [name for name in names if name.lower().endswith(_OTHER_IMAGES)]
    # A camera's raw file beside its JPEG, or an original beside its conversion, is no loss.
    stems = {posixpath.splitext(name)[0] for name in images} if others else set()
    left_out = [name for name in others if posixpath.splitext(name)[0] not in stems]
    if left_out:
        message = (
            f"{where} holds {example(left_out)}, which would be left out for its extension. "
            "Convert it to JPEG or PNG, or read the folder with sources.Files."
        )
        doubts.append(Doubt("extensions", message))
    refuse(doubts, root)
    return images


def _in_folder(location: str, root: PathLike, cache: PathLike | None, cache_limit: int) -> FileSet:
    range_cache = RangeCache.optional(cache, cache_limit)
    found = find_below(location)
    names = [path[len(found.root) :] for path in found.locations]
    images = [found.root + name for name in _images(names, shown(found.root), root)]
    if not is_url(location):
        return _LocalImages(found.root, images)
    return FileSet(shown(found.root), images, [found.stats[path] for path in images], range_cache)


def _in_archive(
    archive: str, folder: str, root: PathLike, cache: PathLike | None, cache_limit: int
) -> FileSet:
    members = ZipMembers.of(list_files(archive, cache=cache, cache_limit=cache_limit), root)
    numbers = _members_within(members, folder)
    images = _images(list(numbers), f"{members.root}/{folder}", root)
    return members.only([numbers[name] for name in images], folder)


def _members_within(members: ZipMembers, folder: str) -> dict[str, int]:
    """The number of each member in a folder, by its path within that."""
    named = ((members.name(member), member) for member in range(len(members)))
    return {name.removeprefix(folder): member for name, member in named if name.startswith(folder)}


def _check_against_training(location: str, own: Sequence[str]) -> None:
    """Refuses a held-out folder that gives a class another label than its training folder does."""
    if is_http(location) or recording.being_read():  # The manifest's writer has checked.
        return
    for training in _training_folders(location):
        with recording.using(None):
            theirs = _classes_in(training)
        labels = {name: label for label, name in enumerate(theirs)}
        for label, name in enumerate(own):
            if labels.get(name, label) == label:
                continue
            advice = f"Pass classes=sources.ImageFolder({shown(training)!r}).classes."
            if not set(own) <= set(theirs):
                advice = "Pass one list of all their classes to both, as classes=."
            listed = list(own) if len(own) <= 20 else "its sorted folder names"
            raise SourceError(
                f"The class {name!r} would have the label {label} in {shown(location)}, but has "
                f"{labels[name]} in {shown(training)}, since their class folders differ. {advice} "
                f"To number this folder's classes on their own, pass classes={listed}."
            )


def _training_folders(location: str) -> Iterator[str]:
    """Where the training images would be: `data/train2017` for `data/val2017`.

    The split may be named in the last two parts of the path, as in `val/images`.
    """
    parent, *last = location.rstrip("/").rsplit("/", 2)
    if parent.endswith(":/"):  # Keep the bucket's name.
        parent = f"{parent}/{last.pop(0)}"
    words = [word[0] for word in _HELD_OUT_WORD.finditer("/".join(last))]
    if not words or parent.endswith(":"):
        return
    spell = str.upper if words[-1].isupper() else str.title if words[-1].istitle() else str.lower
    for training in dict.fromkeys([spell("train"), spell("training"), "train"]):
        renamed = [_HELD_OUT_WORD.sub(training, part) for part in last]
        # Either both parts name the split, as in `seg_test/seg_test`, or only the last one does.
        for parts in dict.fromkeys([tuple(renamed), (*last[:-1], renamed[-1])]):
            if list(parts) != last:
                yield "/".join([parent, *parts])


def _classes_in(location: str) -> list[str]:
    """The default classes of another folder. There are none if it does not exist."""
    if zipped := zipped_folder(location):
        members = ZipMembers.of(list_files(zipped[0]), location)
        names = list(_members_within(members, zipped[1]))
    elif is_url(location):
        files = folder_if_present(location)
        names = list(map(files.name, range(len(files)))) if files else []
    else:
        names = list(_first_image_of_each_folder(location))
    images = selection.choose(list(filter(_is_image, names)))
    return sorted({name.partition("/")[0] for name in images if "/" in name})


def _first_image_of_each_folder(location: str) -> Iterator[str]:
    if not os.path.isdir(location) or not os.access(location, os.R_OK):
        return
    for folder in os.listdir(location):
        path = f"{location}/{folder}"
        if not is_hidden(folder) and os.path.isdir(path):
            image = next(filter(_is_image, local.walk(path, lambda _: True)), None)
            if image:
                yield f"{folder}/{image}"


def _class_folder(name: str, root: str) -> str:
    folder, slash, _ = name.partition("/")
    if not slash:
        raise SourceError(
            f"{root}{name} is in no class folder. Move it to {root}<class>/, "
            "or use sources.Files for images without labels."
        )
    return folder


def _checked(classes: Iterable[str]) -> tuple[str, ...]:
    """The user's `classes`, which must be distinct names in a fixed order."""
    ordered = isinstance(classes, Iterable) and not isinstance(classes, str | set | frozenset)
    names = tuple(classes) if ordered else ()
    if not names or not all(isinstance(name, str) for name in names):
        raise PipelineError(f"classes must be a list of folder names, not {classes!r:.80}.")
    name, count = Counter(names).most_common(1)[0]
    if count > 1:
        raise PipelineError(f"classes holds {name!r} {count} times. Give each name once.")
    return tuple(map(str, names))
