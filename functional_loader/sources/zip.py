"""Each member of a zip archive is a record."""

from collections import defaultdict
from collections.abc import Iterable

from functional_loader.errors import PipelineError, SourceError
from functional_loader.sources.files import WholeFiles
from functional_loader.sources.formats.zip_members import ZipMembers
from functional_loader.sources.storage.cache import DEFAULT_LIMIT
from functional_loader.sources.storage.listing import PathLike, Paths, list_files


class Zip(WholeFiles):
    """The files in zip archives. A record is `{"path": the member's name, "data": its bytes}`.

    Each archive's members come in code-point order of their names, without the hidden ones.

    Args:
        paths: A file, a folder, a glob or a list of them; paths or URLs.
        members: The names of those to read, in this order, as from a table's column. A name may
            leave out leading folders, if only one member ends that way.
        cache: A local folder that keeps what is read from an object store.
        cache_limit: The most bytes that `cache` holds.
    """

    _files: ZipMembers

    def __init__(
        self,
        paths: Paths,
        members: Iterable[str] | None = None,
        *,
        cache: PathLike | None = None,
        cache_limit: int = DEFAULT_LIMIT,
    ) -> None:
        if isinstance(members, str | set | frozenset):
            raise PipelineError(f"members must be a list of names, not {members!r:.80}.")
        every = ZipMembers.of(list_files(paths, [".zip"], cache=cache, cache_limit=cache_limit))
        super().__init__(every if members is None else every.only(_find(every, members)))

    def record_name(self, index: int) -> str:
        """The member's name, and its archive's."""
        return f"{super().record_name(index)} in {self._files.archive(index)}"


def _find(members: ZipMembers, names: Iterable[str]) -> list[int]:
    whole, endings = defaultdict(list), defaultdict(list)
    for member in range(len(members)):
        whole[ending := members.name(member)].append(member)
        while ending := ending.partition("/")[2]:
            endings[ending].append(member)
    chosen = []
    for name in names:
        path = str(name).replace("\\", "/").removeprefix("./")
        found = whole.get(path) or endings.get(path)
        if not found:
            like = f" Its names are like {members.name(0)!r}." if len(members) else ""
            raise SourceError(f"{members.root} has no member {name!r}.{like}")
        if len(found) > 1:
            raise SourceError(
                f"{name!r} could be {members.shown(found[0])} or {members.shown(found[1])}. "
                "Give the name with its folders, or read one archive."
            )
        chosen.append(found[0])
    return chosen
