"""`combine`: each output is a list of whole samples, chosen by their measures.

The lists come from a budget, by `order/packing.py`, or from the user's own rule. Either sees only
the measures. Failures, copies and exclusions are handled here, so no rule can lose a record by
mistake.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import chain
from numbers import Real
from typing import Any

from functional_loader._util import trees
from functional_loader._util.arguments import amount, function, is_integer
from functional_loader._util.hashing import entropy
from functional_loader.errors import PipelineError
from functional_loader.order.packing import Arrangement, Piece, budgeted_rows, in_units
from functional_loader.pipeline.draws import generator
from functional_loader.pipeline.failures import Unfit, final
from functional_loader.pipeline.load import LoadContext
from functional_loader.pipeline.node import Node
from functional_loader.pipeline.plan import Group
from functional_loader.pipeline.sample import Sample, addresses, kept
from functional_loader.pipeline.site import StageInfo
from functional_loader.pipeline.stages.base import Stage
from functional_loader.pipeline.stages.compose import through
from functional_loader.pipeline.stages.stated import function_or_arrays
from functional_loader.pipeline.windows.grouping import Grouping


class Combine(Stage):
    """The arguments of `Pipeline.combine`."""

    measure: Any
    budget: Any = None
    arrange: Callable[..., Any] | None = None
    window: int | None = None
    verb = "combine"

    @staticmethod
    def of(
        measure: Any, budget: Any, arrange: Any, window: int | None, name: str | None
    ) -> "Combine":
        """The stage for these arguments, once they are checked."""
        if (budget is None) == (arrange is None):
            raise PipelineError("combine needs either a budget or arrange=, and not both.")
        if arrange is not None:
            function("combine's arrange", arrange)
        elif isinstance(budget, Mapping) and budget:
            budget = {key: amount(f"The budget for {key!r}", n) for key, n in budget.items()}
        else:
            budget = amount("combine's budget, unless a dict,", budget)
        measure = function_or_arrays("combine's measure", measure)
        return Combine(measure, budget, arrange, window, name=name)

    def build(self, upstream: Node, info: StageInfo) -> Node:
        return through(upstream, (_ByRule if self.arrange else _ByBudget)(self, info))

    def ordering(self) -> Any:
        if isinstance(self.budget, dict):
            return ["combine", sorted([str(key), float(n)] for key, n in self.budget.items())]
        return ["combine", None if self.budget is None else float(self.budget)]

    @property
    def runs_user_code(self) -> bool:
        return callable(self.measure) or self.arrange is not None


class _Combining(Grouping):
    """What both ways of choosing the lists share."""

    joins = leaves_out_excluded = True

    def __init__(self, stage: Combine, info: StageInfo) -> None:
        self._stage, self.info, self.window = stage, info, stage.window
        self.stated = None if callable(stage.measure) else stage.measure
        # A single host holds a window for every lane, so those are smaller.
        self.default_window = 1024 if info.lane else 4096

    def measure(self, document: Sample) -> Any:
        value = kept(document).value
        if self.stated is not None:
            return None
        return trees.fresh(self._stage.measure(trees.fresh(value)))

    def assemble(
        self, documents: list[Sample], pieces: list[Piece], offset: int, load: LoadContext
    ) -> Sample:
        first = documents[0]
        if load.excluded:
            documents = [d for d in documents if not load.excludes(d.records)]
        values = [document.value for document in documents]
        return Sample(values, addresses(documents), first.epoch, first.position, (offset,))


class _ByBudget(_Combining):
    """`usable` gives a sample's measure as one number for each entry of the budget."""

    def __init__(self, stage: Combine, info: StageInfo) -> None:
        super().__init__(stage, info)
        self._is_named = isinstance(stage.budget, dict)
        self._limits: dict[Any, float] = stage.budget if self._is_named else {None: stage.budget}

    def usable(self, measure: Any) -> list[float]:
        if not self._is_named:
            return [self._checked(measure, None)]
        if not isinstance(measure, Mapping) or not self._limits.keys() <= measure.keys():
            why = f"its measure must be a dict with {list(self._limits)}, not {measure!r:.60}."
            raise final(Unfit(why))
        return [self._checked(measure[key], key) for key in self._limits]

    def _checked(self, value: Any, key: Any) -> float:
        what = f"its measure {key!r}" if self._is_named else "its measure"
        number = value.item() if getattr(value, "shape", None) == () else value
        if not isinstance(number, Real):
            raise final(Unfit(f"{what} must be a number, as the budget is, not {value!r:.60}."))
        if not float(number) >= 0:
            raise Unfit(f"{what} is {number}, and must be 0 or more.")
        if float(number) > self._limits[key]:
            way = "a filter" if self.stated is None else "a subset, as in pipeline[mask],"
            raise Unfit(
                f"{what}, {number}, is over the budget of {self._limits[key]:g}. Raise the "
                f"budget, or leave such samples out with {way} upstream."
            )
        return float(number)

    def arrange(
        self, measures: Sequence[Any], first: Sample, load: LoadContext
    ) -> tuple[Arrangement, list[Group]]:
        rows = budgeted_rows(*in_units(measures, list(self._limits.values())))
        return Arrangement.of_whole(rows), []


class _ByRule(_Combining):
    """The user's `arrange` chooses the lists."""

    def usable(self, measure: Any) -> Any:
        return measure

    def arrange(
        self, measures: Sequence[Any], first: Sample, load: LoadContext
    ) -> tuple[Arrangement, list[Group]]:
        place = first.epoch, first.position, *first.draw_path
        rng = generator(entropy(load.seed, self.info.salt, *place))
        rows = load.call_user(self.info, (*place, 1), self._rows, trees.fresh(measures), rng)
        return Arrangement.of_whole(rows), []

    def _rows(self, measures: list[Any], rng: Any) -> list[list[int]]:
        """Calls the rule, and checks what it gives. Empty lists are left out."""
        assert self._stage.arrange
        count = len(measures)  # Before the call, which may edit the list.
        rows = [list(_iterable(row)) for row in _iterable(self._stage.arrange(measures, rng))]
        seen = set()
        for index in chain.from_iterable(rows):
            if not is_integer(index, 0, count):
                raise Unfit(f"arrange must give indices from 0 to {count - 1}, not {index!r:.60}.")
            if int(index) in seen:
                raise Unfit(
                    f"arrange gave the index {index} twice. To give a sample more than once, use "
                    "repeat_each upstream."
                )
            seen.add(int(index))
        return [list(map(int, row)) for row in rows if row]


def _iterable(made: Any) -> Iterable[Any]:
    # Iterating a dict of lists would give its keys, which may well look like indices.
    if not isinstance(made, Iterable) or isinstance(made, str | Mapping):
        raise Unfit(f"arrange must give lists of indices, such as [[0, 2], [1]], not {made!r:.60}.")
    return made
