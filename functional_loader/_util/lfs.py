"""Recognises a Git LFS pointer: the few lines of text that a clone has in place of a large file."""

import re

LARGEST_POINTER = 1023  # In bytes, by the specification.
ADVICE = (
    "is a Git LFS pointer, and not the file that it stands for. Run `git lfs install` and "
    "`git lfs pull` in its repository, or download the file itself."
)
_POINTER = re.compile(rb"version https://git-lfs\.github\.com/spec/v1\r?\n(ext-|oid sha256:)")


def is_pointer(data: bytes) -> bool:
    """Whether these bytes, from the start of a file, are a pointer."""
    return len(data) <= LARGEST_POINTER and _POINTER.match(data) is not None
