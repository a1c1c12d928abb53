"""Chooses how compressed data is read at random, so that each block is decoded once an epoch.

Data that is small enough is decoded whole and kept, which changes no order. Otherwise a bare
`shuffle()` mixes as many blocks as a fixed budget holds, and so does a `split` that nothing
reorders. The decoded size is estimated from one block of each source. A block that a subset leaves
out of a shuffle is neither measured nor kept, since the user may have left it out for crashing.
"""

import pickle
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np

from functional_loader._util.generators import global_generators, seeded
from functional_loader.errors import LoaderError, SampleError
from functional_loader.pipeline.failures import FAILURES, verdict
from functional_loader.pipeline.indexed import IndexedNode
from functional_loader.pipeline.node import every_node
from functional_loader.pipeline.program import Program
from functional_loader.pipeline.readers import SourceReader, blocks_of
from functional_loader.pipeline.sample import bytes_in
from functional_loader.pipeline.site import Choices, branch_of_stage
from functional_loader.pipeline.stages.base import build
from functional_loader.pipeline.stages.grown_split import GrownSplit
from functional_loader.pipeline.stages.ordering import Pick, Slice, Split, WeightedSample
from functional_loader.pipeline.stages.shuffle import BlockQuestion
from functional_loader.sources.adapters.description import Description

_BUDGET = 2**27
"""Decoded bytes that are kept, or mixed at a time. As many again are prefetched."""
_FEWEST_BLOCKS, _LARGE_BUDGET = 8, 2**30
"""Fewer blocks than this mix so badly that they may take the larger budget."""
_USUAL_BLOCKS, _MOST_BLOCKS, _ROWS_PER_BLOCK = 32, 256, 8
"""A batch is gathered block by block, which gets slow when each gives only a few rows."""
_MOST_MEASURED = 4
"""Sources of one concat or zip whose blocks are decoded to estimate the size of all."""
_MOST_LOCATED = 64
"""Records of a subset that are located, to find blocks that it uses."""


class _Questions(Choices):
    """No choices. It notes each stage's question about blocks, by the name of the choice."""

    def __init__(self) -> None:
        super().__init__()
        self.asked: dict[str, BlockQuestion] = {}

    def get(self, name: str, subject: Any = None) -> None:
        if isinstance(subject, BlockQuestion):
            self.asked[name] = subject


def choose_blocks(program: Program) -> dict[str, int]:
    """The choices `keep`, `blocks` and `split`. All the parts of a mix share the budget."""
    scattered = list(_scattered(program))
    chosen: dict[str, int] = {}
    for records, questions in scattered:
        lanes = max((question.lanes for question in questions.values()), default=1)
        readers = _readers(records, lanes)
        subset = _shuffled_subset(program, questions)
        bytes_each = _bytes_per_record(program, _records_to_measure(readers, subset))
        if bytes_each is None:
            continue
        size = bytes_each * sum(reader.size for reader in readers)
        is_small = lanes == 1 and size * len(scattered) <= _BUDGET
        if is_small and (subset is None or _uses_every_block(subset)):
            chosen |= {Choices.name(reader.info.branch, "keep"): 1 for reader in readers}
            continue
        stored = records.leaves
        blocks = sum(leaf.reader.blocks.count for leaf in stored if leaf.reader.blocks)
        one_of_each = size / max(blocks, 1) * lanes * len(scattered)
        chosen |= dict.fromkeys(
            questions, _blocks_to_mix(one_of_each, _most_blocks(program, lanes))
        )
    return chosen


def single_blocks(program: Program) -> dict[str, int]:
    """The choices that read one block at a time, which is the least that gives a few records."""
    return {name: 1 for _, questions in _scattered(program) for name in questions}


def stops_choosing(program: Program, error: BaseException) -> bool:
    """Whether `error` is an outage that no `on_error` names, so that a step would raise it too."""
    return verdict(error).outage and not program.can_skip(error)


def _shuffled_subset(program: Program, questions: dict[str, BlockQuestion]) -> IndexedNode | None:
    """The records upstream of the shuffle, if the user picked them, and alike for all hosts."""
    has_picks = any(not pick.is_split for pick in program.stages_of(Pick).values())
    shuffled = [q.records for name, q in questions.items() if name.endswith("blocks")]
    if not shuffled or not (has_picks or program.stages_of(Slice)):
        return None
    records = shuffled[0]
    is_fixed = not records.order.seeded and records.partition.count == 1
    return records if is_fixed and 0 < records.length < records.firsts[-1] else None


def _uses_every_block(subset: IndexedNode) -> bool:
    """It lists the subset's records, so it is for small data only."""
    records = np.sort(subset.locate(0, 0, np.arange(subset.length)))
    by_leaf = np.split(records, np.searchsorted(records, subset.firsts[1:-1]))
    for leaf, first, own in zip(subset.leaves, subset.firsts, by_leaf, strict=False):
        blocks = leaf.reader.blocks
        if blocks and leaf.reader.has_block_tasks:
            used = np.unique(blocks.containing(own - first))
            if len(used) < blocks.count:
                return False
    return True


def _most_blocks(program: Program, lanes: int) -> int:
    """How many blocks a lane may mix before gathering a batch from them gets slow."""
    in_a_batch = min(max(program.batches.size // _ROWS_PER_BLOCK, _USUAL_BLOCKS), _MOST_BLOCKS)
    return max(in_a_batch // lanes, 1)


def _blocks_to_mix(bytes_each: float, most: int) -> int:
    fewest = min(_FEWEST_BLOCKS, _LARGE_BUDGET / bytes_each)
    # A power of two, so that a small change in a library's layout seldom changes the choice.
    fitting = 2 ** (int(max(_BUDGET / bytes_each, fewest, 1)).bit_length() - 1)
    return min(fitting, most)


def _scattered(program: Program) -> Iterator[tuple[IndexedNode, dict[str, BlockQuestion]]]:
    """Each indexed node that would decode a block for each record, and the choices that mend it."""
    if not any(_readers_among(program.members.values(), lanes=2)):
        return
    questions = _Questions()
    build(program.stages, program.branch, choices=questions)
    nodes = (node for node in every_node(program.node) if isinstance(node, IndexedNode))
    for branch, node in {node.info.branch: node for node in nodes}.items():  # One of its lanes.
        branches = {branch} | {r.info.branch for r in _readers_among(node.members(), lanes=2)}
        own = {n: q for n, q in questions.asked.items() if q.records.info.branch in branches}
        shuffles = {name: q for name, q in own.items() if name.endswith("blocks")}
        lanes = max((question.lanes for question in shuffles.values()), default=1)
        if (node.order.scatters or lanes > 1) and _readers(node, lanes):
            if node.order.seeded:
                yield node, shuffles
            else:
                yield node, {n: q for n, q in own.items() if n == _last_split(program, branch)}


def _last_split(program: Program, branch: str) -> str | None:
    """The name of the choice for the branch's last split, unless a stage picks by its positions."""
    stages = [s for at, s in program.stages_by_id.items() if branch_of_stage(at) == branch]
    picking = Pick | Slice | Split | GrownSplit | WeightedSample
    picks = [stage for stage in stages if isinstance(stage, picking)]
    are_splits = [getattr(stage, "is_split", False) for stage in picks]
    if not are_splits or not are_splits[-1]:
        return None
    return Choices.name(branch, "split" + "+" * (sum(are_splits) - 1))


def _readers(records: IndexedNode, lanes: int) -> list[SourceReader]:
    return list(_readers_among(records.members(), lanes))


def _readers_among(members: Any, lanes: int) -> Iterator[SourceReader]:
    """The readers that are much faster by blocks."""
    for member in members:
        if isinstance(member, SourceReader) and _by_blocks(member, lanes):
            yield member


def _by_blocks(reader: SourceReader, lanes: int) -> list[Description]:
    """Its leaves that decode blocks of several records.

    Lanes read whole blocks of files that might be at a URL, so they do that on a disk too.
    """
    leaves = reader.offers.leaves
    found = [leaf for leaf in leaves if leaf.is_compressed or (lanes > 1 and leaf.fetches_blocks)]
    pairs = zip(found, map(blocks_of, found), strict=True)
    return [leaf for leaf, blocks in pairs if blocks and 1 < blocks.count <= reader.size / 2]


def _records_to_measure(
    readers: list[SourceReader], subset: IndexedNode | None
) -> list[tuple[SourceReader, list[int]]]:
    """Some of the readers, each with up to three records whose blocks the pipeline reads."""
    if subset is None:
        found = [(r, [r.size * quarter // 4 for quarter in (2, 1, 3)]) for r in readers]
    else:
        positions = np.arange(0, subset.length, -(-subset.length // _MOST_LOCATED))
        indices = defaultdict(list)
        for record in subset.locate(0, 0, positions).tolist():
            for reader_id, index in subset.addresses(record):
                indices[reader_id].append(index)
        used = [(reader, indices[reader.id]) for reader in readers if reader.id in indices]
        found = [(reader, own[:: -(-len(own) // 3)]) for reader, own in used]
    return found[:: max(-(-len(found) // _MOST_MEASURED), 1)]


def _bytes_per_record(
    program: Program, measured: list[tuple[SourceReader, list[int]]]
) -> float | None:
    """The mean decoded size of the readers' records, or None if no block can be decoded."""
    sizes, records = 0.0, 0
    for reader, indices in measured:
        leaves = _by_blocks(reader, lanes=2)
        found = [_bytes_of_leaf(program, reader, leaf, indices) for leaf in leaves]
        if None not in found:
            sizes += sum(filter(None, found)) * reader.size
            records += reader.size
    return max(sizes / records, 1.0) if records else None


def _bytes_of_leaf(
    program: Program, reader: SourceReader, leaf: Description, indices: list[int]
) -> float | None:
    """The bytes for each record in the first of these records' blocks that can be decoded."""
    blocks = blocks_of(leaf)
    assert blocks is not None
    for index in indices:
        ((start, stop),) = blocks.covering(index, index + 1)
        try:
            with seeded(global_generators(), bytes(32)):  # The caller's numbers must not change.
                return _bytes_in_block(leaf, start, stop) / (stop - start)
        except FAILURES as error:
            if not stops_choosing(program, error):
                continue
            if isinstance(error, LoaderError):
                raise
            raise SampleError(
                f"stage {reader.info.label!r} failed on the block of {stop - start} records that "
                f"begins with record {start}: {error!r}"
            ) from error
    return None


def _bytes_in_block(leaf: Description, start: int, stop: int) -> float:
    if not leaf.is_compressed:  # On a disk it has no `read_block`.
        some = range(start, stop, -(-(stop - start) // 16))
        return sum(map(bytes_in, leaf.read(some))) * (stop - start) / len(some)
    assert leaf.read_block is not None
    # This is the form in which workers share a block. Records may overlap, so theirs is no guide.
    buffers: list[pickle.PickleBuffer] = []
    data = pickle.dumps(leaf.read_block(start, stop), 5, buffer_callback=buffers.append)
    return len(data) + sum(buffer.raw().nbytes for buffer in buffers)
