"""The base class of stages, and the building of nodes from them.

A stage is a frozen description of one call in a pipeline, and a pipeline is a tuple of stages.
`build` turns that tuple into nodes, and gives each stage the salt from which its draws follow.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, ClassVar, TypeAlias, dataclass_transform

from functional_loader._util.display import as_call
from functional_loader._util.hashing import digest
from functional_loader.errors import PipelineError
from functional_loader.pipeline.indexed import IndexedNode
from functional_loader.pipeline.node import Node, fingerprint
from functional_loader.pipeline.site import NO_CHOICES, WHOLE, Choices, Lane, StageInfo

Stages: TypeAlias = tuple["Stage", ...]


@dataclass_transform(frozen_default=True, eq_default=False, field_specifiers=(field,))
class _Frozen:
    """Makes each subclass a frozen dataclass that compares by identity."""

    def __init_subclass__(cls) -> None:
        dataclass(frozen=True, eq=False, repr=False)(cls)


class Stage(_Frozen):
    """Each subclass is a frozen dataclass, whose fields are the arguments of its method."""

    name: str | None = field(default=None, kw_only=True)

    verb: ClassVar[str]
    """The method or function that makes this stage."""
    traceable: ClassVar[bool] = False
    """Whether it is arithmetic on positions alone, which `jax.traceable` can run on a device."""

    def build(self, upstream: Node, info: StageInfo) -> Node:
        """The node that this stage makes of the one upstream. A first stage gets None."""
        raise NotImplementedError

    @property
    def kind(self) -> str:
        """Its salt counts the stages of this kind upstream, so other kinds never change it."""
        return self.verb

    @property
    def label(self) -> str:
        """What messages call it, unless it has a `name`."""
        return self.verb

    def identity(self) -> Any:
        """What this stage adds to the data's half of the fingerprint, as JSON data."""

    def ordering(self) -> Any:
        """What it adds to the ordering's half."""

    def parts(self, branch: str) -> dict[str, Stages]:
        """The pipelines that feed it, by their branches."""
        return {}

    def with_parts(self, change: Callable[[Stages], Stages]) -> "Stage":
        """This stage with `change` applied to each of its parts."""
        return self

    @property
    def runs_user_code(self) -> bool:
        """Whether it may be slow enough to need workers, and may draw random numbers."""
        return False

    @property
    def uses_globals(self) -> bool:
        """Whether the user has asked for the global generators to be seeded for every call."""
        return bool(getattr(self, "seed_globals", False))

    def __repr__(self) -> str:
        return as_call(self.verb, self)


def info_of(
    upstream: Stages,
    stage: Stage,
    node: Node | None,
    branch: str,
    lane: Lane | None = None,
    choices: Choices = NO_CHOICES,
) -> StageInfo:
    """Where `stage` stands after the stages `upstream`, which have built `node`."""
    if stage.name is not None and not isinstance(stage.name, str):
        raise PipelineError(f"A stage's name must be a string, not {stage.name!r}.")
    ordinal = sum(other.kind == stage.kind for other in upstream)
    partition = node.partition if node else WHOLE
    apart: tuple[int, ...] = partition if partition.count > 1 else ()
    # Each lane gets its own salt, with two exceptions: all lanes must agree on a shuffle, and an
    # indexed sample's position differs between lanes already.
    if lane and stage.kind != "shuffle" and (stage.kind == "mix" or node):
        apart += () if isinstance(node, IndexedNode) else (lane.own.index,)
    salt = digest(branch, stage.kind, ordinal, *apart)
    label = stage.name or stage.label
    return StageInfo(branch, len(upstream), label, salt, partition, lane, upstream, choices)


def build(
    stages: Stages, branch: str = "", lane: Lane | None = None, choices: Choices = NO_CHOICES
) -> Node:
    """The last stage's node. Indexed nodes are equal in all lanes, and are built only once."""
    node: Any = None
    shared = lane.shared if lane else {}
    for number, stage in enumerate(stages):
        info = info_of(stages[:number], stage, node, branch, lane, choices)
        node = shared.get(info.id) or stage.build(node, info)
        if isinstance(node, IndexedNode):
            shared[info.id] = node
    return node  # type: ignore[no-any-return]


def every_stage(stages: Stages, branch: str = "") -> Iterator[tuple[str, Stage]]:
    """Each stage with its `StageInfo.id`, parts before the stage that they feed."""
    for number, stage in enumerate(stages):
        for part_branch, part in stage.parts(branch).items():
            yield from every_stage(part, part_branch)
        yield f"{branch}:{number}", stage


def without(stages: Stages, *kinds: type[Stage]) -> Stages:
    """The stages without those of these kinds, in the parts too."""
    left = (stage for stage in stages if not isinstance(stage, kinds))
    return tuple(stage.with_parts(lambda part: without(part, *kinds)) for stage in left)


def identities(stages: Stages) -> list[Any]:
    return [found for stage in stages if (found := stage.identity()) is not None]


def orderings(stages: Stages) -> list[Any]:
    return [found for stage in stages if (found := stage.ordering()) is not None]


def fingerprint_of(stages: Stages, node: Node) -> int:
    return fingerprint(identities(stages), orderings(stages), node)
