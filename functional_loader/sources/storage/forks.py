"""Refuses, in a forked child, the libraries whose threads stayed behind in the parent."""

import errno
import os

from functional_loader.errors import SourceError
from functional_loader.sources.storage.locations import shown

_first_user: dict[str, int] = {}


def refuse_if_forked(library: str, location: str) -> None:
    """Call before each use of `library`, which in such a child would hang or abort."""
    if _first_user.setdefault(library, os.getpid()) != os.getpid():
        raise SourceError(
            f"Cannot read {shown(location)} in a forked process: its parent has used {library}, "
            'which does not survive a fork. Start the process with "spawn" (for torch\'s '
            'DataLoader, pass multiprocessing_context="spawn"), or read it with fl.Loader.'
        ) from OSError(errno.EDEADLK, "the process was forked")
