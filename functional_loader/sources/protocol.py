"""What a pipeline asks of the data that it reads."""

from typing import Any, Protocol, runtime_checkable


@runtime_checkable
class Source(Protocol):
    """Records by index. The same index must give the same record every time.

    `__len__` and `__getitem__` are all that a source needs. A pipeline also uses these where it
    finds them:

    | member | meaning |
    |---|---|
    | `__getitems__(indices)` | The records at a list of indices, in one read: a list, or an array whose rows they are. |
    | `blocks` | How storage groups the records: the size of each block in order, or one integer when all but the last are equal. `shuffle(blocks=)` needs it. |
    | `read_block(start, stop)` | For compressed storage: records `start` to `stop`, decoded together, as anything picklable with `__len__` and `__getitem__`. A host calls it once per block and shares the result among its workers, so it must stay as it is. If it raises, that is logged and the records are read one by one. |
    | `read_columns(indices)` | The records at an array of indices, as one record whose every field holds the values of all: a new array with a row for each, or a list. `None` asks for a read by rows. It is used if no stage acts on single samples, and a block may offer it too. |
    | `lengths` | The length of each record, for `pack(lengths=)` and `bucket(lengths=)`. |
    | `identity` | A string that changes when the records or their order do, and not when the data moves. It enters the fingerprint. |
    | `record_name(index)` | What errors and `explain` call a record, such as its file's name. |
    | `overlaps` | True when neighbouring records share data, as windows of a series do. `split` then refuses to part them. |
    | `remote` | True when reads wait on a network, so that `workers="auto"` starts more workers than there are cores. |
    """  # noqa: E501

    def __len__(self) -> int:
        """The number of records."""

    def __getitem__(self, index: int, /) -> Any:
        """The record at `index`, from 0 to `len(self) - 1`."""
