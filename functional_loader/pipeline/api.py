"""`Pipeline`, the class that users hold.

Each method either checks its arguments and returns a new pipeline with one more stage, or runs the
stages through a `Program`. What a stage does is in `stages/`.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal, NoReturn, overload

from functional_loader._util.arguments import (
    checked_seed,
    function,
    integer,
    one_of,
    optional_integer,
    refusal,
    switch,
)
from functional_loader.errors import PipelineError, StateMismatch
from functional_loader.pipeline.adopt import adopt
from functional_loader.pipeline.batches.padding import LEAST_AXIS, checked_pad, field_names
from functional_loader.pipeline.choosing import choose
from functional_loader.pipeline.display import as_html, outline
from functional_loader.pipeline.draws import Context
from functional_loader.pipeline.explain import Explanation, explain
from functional_loader.pipeline.find import Findings, find
from functional_loader.pipeline.inline import FETCH_ROOM, Inline, iterate
from functional_loader.pipeline.node import Node
from functional_loader.pipeline.program import Program
from functional_loader.pipeline.progress import Progress, progress
from functional_loader.pipeline.site import checked_shard
from functional_loader.pipeline.stages import filters, maps, ordering
from functional_loader.pipeline.stages.attach import Attach, every_member
from functional_loader.pipeline.stages.base import Stage, Stages, build, info_of
from functional_loader.pipeline.stages.batch import Batch, ShardRows
from functional_loader.pipeline.stages.combine import Combine
from functional_loader.pipeline.stages.exclude import Exclude
from functional_loader.pipeline.stages.filters import MapMany
from functional_loader.pipeline.stages.group import Bucket, GroupBy
from functional_loader.pipeline.stages.grown_split import first_size, with_added
from functional_loader.pipeline.stages.on_error import on_error
from functional_loader.pipeline.stages.pack import Pack
from functional_loader.pipeline.stages.shuffle import Shuffle, warn_of_repeated_decoding
from functional_loader.pipeline.stages.stated import function_or_arrays
from functional_loader.state import Carry, State

if TYPE_CHECKING:
    from numpy.random import Generator


class Pipeline:
    """An immutable description of a stream of batches.

    Begin one with `fl.source`, `fl.stream`, `fl.concat`, `fl.zip` or `fl.mix`. Each method that
    adds a stage returns a new pipeline, and takes a `name` for errors and profiles.

    `pipeline[a:b]`, `pipeline[indices]` and `pipeline[mask]` are fixed subsets, and go before
    `shuffle`. `pipeline[:n]` may also follow a shuffle, a filter or a `batch`, and then gives the
    first `n` items of each epoch. Without `batch`, a step is one sample.

    Examples:
        >>> import functional_loader as fl
        >>> pipeline = fl.source(range(5)).map(lambda n: n * n).batch(3)
        >>> pipeline.step(pipeline.init(seed=0))
        (array([0, 1, 4]), State(seed=0, epoch=0, cursor=3))
    """

    def __init__(self, _stages: Stages, _node: Node | None = None) -> None:
        self._stages, self._node = _stages, _node or build(_stages)
        self._idle: list[Inline] = []

    def _then(self, stage: Stage) -> "Pipeline":
        node = stage.build(self._node, info_of(self._stages, stage, self._node, ""))
        return Pipeline((*self._stages, stage), node)

    # Ordering

    def shuffle(
        self, blocks: int | None = None, lanes: int = 1, *, name: str | None = None
    ) -> "Pipeline":
        """A new permutation in each epoch, which needs no memory.

        On a stream it permutes the parts, and the samples within each window. Downstream of a mix
        or a data-dependent stage, it shuffles the upstream records, unless they are shuffled
        already, and the outputs of each window.

        Args:
            blocks: Permute the storage's blocks, and mix this many at a time. Each compressed
                block is then decoded once an epoch. By default `init` chooses: a full shuffle,
                unless the data is compressed and too large to keep.
            lanes: Divide the records, by whole blocks or files where there are enough, among this
                many lanes, each of which gives an equal share of a batch's rows. A shard then reads
                only its own lanes. With a data-dependent stage, a stream or a mix, the pipeline
                is endless, and hosts' states are joined by `State.merge`.
        """
        blocks = optional_integer("shuffle's blocks", blocks)
        return self._then(Shuffle(blocks, integer("shuffle's lanes", lanes), name=name))

    def __getitem__(self, index: slice | Sequence[int] | Any) -> "Pipeline":
        """A fixed subset, by a slice, a list of indices or a mask.

        After a shuffle or a `batch`, or on samples with no index, only `[:n]` is allowed. It ends
        each epoch after its first `n` samples or batches.
        """
        info = info_of(self._stages, ordering.Slice(range(0)), self._node, "")
        return self._then(ordering.subset(index, self._node, info))

    @overload
    def split(
        self,
        fractions: Mapping[str, float],
        key: int = 0,
        *,
        stratify: Any = None,
        allow_overlap: bool = False,
        grown_from: int | None = None,
        name: str | None = None,
    ) -> dict[str, "Pipeline"]: ...

    @overload
    def split(
        self,
        fractions: Sequence[float],
        key: int = 0,
        *,
        stratify: Any = None,
        allow_overlap: bool = False,
        grown_from: int | None = None,
        name: str | None = None,
    ) -> tuple["Pipeline", ...]: ...

    def split(
        self,
        fractions: Any,
        key: int = 0,
        *,
        stratify: Any = None,
        allow_overlap: bool = False,
        grown_from: int | None = None,
        name: str | None = None,
    ) -> Any:
        """Disjoint random subsets, which depend on `key` and not on the seed or the epoch.

        A list of fractions gives a tuple of pipelines, and a dict gives a dict. `stratify` is a
        label for each record, and gives every subset the same shares of the labels. If a record
        comes more than once upstream, its copies could fall in different subsets. That is an
        error without `allow_overlap`. So is a source whose windows overlap.

        More records would change every subset. For data that has grown, `grown_from` is how many
        records there were at first. Those stay on their sides, and so does each later one. A cache
        that has been appended to needs no such argument.

        The check for repeated records covers up to 2**23 positions, and may not see that two calls
        of `fl.source` hold the same data. Give `grown_from` wherever the data is split, as in a
        script for evaluation. Added records are not stratified, and take 8 bytes each.
        """
        if isinstance(fractions, Mapping):
            shares = list(fractions.values())
            parts = self.split(
                shares,
                key,
                stratify=stratify,
                allow_overlap=allow_overlap,
                grown_from=grown_from,
                name=name,
            )
            return dict(zip(fractions, parts, strict=True))
        key = integer("split's key", key, 0)
        info = info_of(self._stages, ordering.Split(0, 0, name=name), self._node, "")
        records = ordering.unseeded(self._node, info)
        size = first_size(records, grown_from, info)
        edges = ordering.split_edges(fractions, size)
        if not switch("split's allow_overlap", allow_overlap):
            ordering.check_no_copies(records, self._stages, info)
        stages: list[Stage]
        if stratify is None:
            stages = [ordering.Split(a, b, key, name=name) for a, b in itertools.pairwise(edges)]
        else:
            strata = ordering.strata(stratify, edges, key, records.length)
            stages = [ordering.Pick(part, is_split=True, name=name) for part in strata]
        return tuple(map(self._then, with_added(stages, fractions, key, size, records.length)))

    def sample(self, weights: Any, length: int, *, name: str | None = None) -> "Pipeline":
        """`length` draws an epoch, with replacement, by one weight for each record."""
        return self._then(
            ordering.WeightedSample.of(weights, integer("sample's length", length), name)
        )

    def repeat_each(self, n: int, *, name: str | None = None) -> "Pipeline":
        """Each sample `n` times in a row, each time with its own draws.

        The copies draw differently in upstream maps too, unless the samples have no index.
        """
        return self._then(ordering.RepeatEach(integer("repeat_each's count", n), name=name))

    def partition(self, index: int, count: int, *, name: str | None = None) -> "Pipeline":
        """Every `count`-th sample from `index`: a stream, and a state, of this host's own.

        It spares each host the others' data-dependent work, but ties states to `count`.

        The batch size is then each host's own, and each host must save its own state. Hosts' epochs
        may differ in length, so iterate by steps. Every host still reads all of a stream, and
        decodes nearly every compressed block.
        """
        return self._then(ordering.Partition(*checked_shard("partition", index, count), name=name))

    # Each sample

    def map(
        self,
        fn: Callable[[Any], Any],
        *,
        field: Any = None,
        batched: bool = False,
        seed_globals: bool = False,
        name: str | None = None,
    ) -> "Pipeline":
        """Replaces each sample, or downstream of `batch` each batch, by `fn` of it.

        Args:
            fn: May edit its argument in place, since it gets a copy.
            field: Apply `fn` to this key alone.
            batched: `fn` takes a list of samples, and returns as many results. The lists differ
                between hosts and workers, so each result must depend on its own sample alone.
            seed_globals: Seed the global generators for every call, and not only once `fn` has been
                seen to draw. Draws are exact without it.

        After `shard`, `fn` gets this host's rows. Of a `Padded` batch, `field` reaches into the
        data, and without `field` the function gets the `Padded` and must return one.

        A batched `fn` gets up to 256 samples. If a call fails, or `fn` draws random numbers, each
        sample gets a call of its own, so that errors and draws belong to one record.
        """
        if switch("batched", batched) or isinstance(fn, maps.BatchedFunction):
            return self._then(maps.BatchedMap(fn, field, seed_globals, batched=True, name=name))
        return self._then(maps.Map(fn, field, seed_globals, name=name))

    def random_map(
        self,
        fn: Callable[[Any, "Generator"], Any],
        *,
        field: Any = None,
        seed_globals: bool = False,
        name: str | None = None,
    ) -> "Pipeline":
        """As `map`, with `fn(sample, rng)`: each sample has a NumPy generator of its own.

        A draw depends on the seed, the epoch, the sample's position and the number of `random_map`
        stages upstream. So adding a plain map changes no draw. It is faster than drawing from a
        global generator, and also runs on threads.
        """
        return self._then(maps.RandomMap(fn, field, seed_globals, name=name))

    def map_with_context(
        self,
        fn: Callable[[Any, Context], Any],
        *,
        field: Any = None,
        seed_globals: bool = False,
        name: str | None = None,
    ) -> "Pipeline":
        """As `map`, with `fn(sample, context)`. See `Context`."""
        return self._then(maps.MapWithContext(fn, field, seed_globals, name=name))

    def attach(self, name: str, other: "Pipeline", count: int | None = None) -> "Pipeline":
        """Adds a sample of another pipeline to each dict sample, such as noise to speech.

        The draws depend on the sample's position, and within an epoch are spread evenly over
        `other`, whatever its length. They change neither this pipeline's order nor its states.

        Args:
            name: The new field, and what errors, `explain` and `exclude` call `other`'s source.
            other: A pipeline with an index. Its maps draw anew for each use of a record.
            count: Add a list of this many samples instead.

        The records of `other` are read one at a time, at random. If they are compressed in blocks,
        as in Parquet, read a small set into a list first.
        """
        if not isinstance(name, str) or not name:
            raise PipelineError(f"attach's name must be a field's name, not {name!r:.60}.")
        stages = program_of(other, "attach").stages
        return self._then(Attach(name, stages, optional_integer("attach's count", count)))

    def on_error(
        self,
        action: Literal["replace", "skip"],
        *,
        limit: int | None = None,
        errors: type[Exception] | Sequence[type[Exception]] = (),
        name: str | None = None,
    ) -> "Pipeline":
        """Logs and passes over records that fail upstream of this stage.

        Failures that another try might not repeat are raised: `MemoryError`, timeouts, connection
        errors, HTTP's 429 and 5xx, `ImportError`, and an `OSError` with an errno.

        Args:
            action: `"replace"` draws another upstream record, so the epoch keeps its length.
                `"skip"` leaves the record out, as a filter does. Downstream of `group`, a
                substitute has the same key, and a skipped row of a `Padded` is marked invalid.
            limit: Substitutes to try for one sample (16 by default), or failures to skip in one
                window (by default, any number).
            errors: Classes of such failures to pass over all the same, such as
                `FileNotFoundError`. A resume is exact only if the same records fail each time.

        With `"replace"`, each host still loads only its own rows. It must stand upstream of any
        mix, filter or pack, or between `group` and `batch`. `"skip"` may stand anywhere upstream of
        `batch`. A failure in a stream's `read` is always raised, since skipping it would lose the
        rest of the part. Only `read_tar` goes on after a bad sample.
        """
        one_of("on_error's action", action, "replace", "skip")
        kinds: Any = tuple(errors) if isinstance(errors, list | tuple) else (errors,)
        if not all(isinstance(kind, type) and issubclass(kind, Exception) for kind in kinds):
            raise PipelineError(f"on_error's errors must be exception classes, not {errors!r}.")
        limit = optional_integer("on_error's limit", limit, 0 if action == "skip" else 1)
        return self._then(on_error(self._node, action, limit, kinds, name))

    def profile(
        self, label: str | None = None, iters_per_measurement: int = 1, *, name: str | None = None
    ) -> "Pipeline":
        """Times everything upstream of this stage, wherever it runs, for `Loader.stats()`.

        Each measurement is the mean over `iters_per_measurement` items that pass.
        """
        iters = integer("profile's iters_per_measurement", iters_per_measurement)
        return self._then(maps.Profile(label, iters, name=name))

    # Data-dependent

    def filter(
        self, fn: Callable[[Any], Any], *, window: int | None = None, name: str | None = None
    ) -> "Pipeline":
        """Keeps the samples for which `fn` is true.

        `window` is how many samples one task judges, and never changes which are kept. Adjacent
        data-dependent stages share one window, so beside `pack`, `bucket`, `group` or a shuffled
        stream, give it to that stage. A `shuffle` downstream mixes the outputs within it.
        """
        return self._then(filters.Filter(fn, optional_integer("window", window), name=name))

    def map_many(
        self,
        fn: Callable[[list[Any]], Sequence[Any]],
        *,
        field: Any = None,
        window: int | None = None,
        name: str | None = None,
    ) -> "Pipeline":
        """As `map(fn, batched=True)`, but `fn` gets a whole window's samples on every host.

        Samples downstream of it have no index, as after a filter. Prefer the batched map, unless a
        state was saved with this stage, or the results depend on which samples share a call.
        """
        return self._then(MapMany(fn, field, optional_integer("window", window), name=name))

    def flat_map(
        self,
        fn: Callable[[Any], Iterable[Any]],
        *,
        window: int | None = None,
        name: str | None = None,
    ) -> "Pipeline":
        """Replaces each sample by all that `fn` returns or yields for it."""
        return self._then(filters.FlatMap(fn, optional_integer("window", window), name=name))

    def combine(
        self,
        measure: Callable[[Any], Any] | Any,
        budget: float | Mapping[Any, float] | None = None,
        *,
        arrange: Callable[[list[Any], "Generator"], Iterable[Iterable[int]]] | None = None,
        window: int | None = None,
        name: str | None = None,
    ) -> "Pipeline":
        """Gives lists of whole samples, chosen by a budget or by a rule of your own.

        Maps downstream get a list, and run on this host's rows only.

        Args:
            measure: Gives a sample's measure: a number or a dict of numbers, or for `arrange` any
                small value. It may instead be an array with an entry for each record of the
                sources, or a dict of such arrays, and downstream of a mix a dict of those by part.
                A host then reads only the samples in its own rows.
            budget: The most that the measures of a list add up to: a number, or a dict of them.
            arrange: In place of a budget. `arrange(measures, rng)` gets a window's measures, and
                gives lists of indices into them. It may leave samples out, and may not repeat one.
            window: Samples arranged together.

        A sample that is over the budget by itself is an error. `exclude` takes one sample out of
        its list, whereas `on_error("skip")` downstream drops the whole list.

        An array of measures is in the sources' stored order, whatever subset or shuffle follows,
        and is not checked against the data. It allows no stream or `on_error` upstream, and no
        other data-dependent stage on either side.

        Examples:
            >>> import functional_loader as fl
            >>> words = fl.source(["one", "three", "a", "seven"]).combine(len, 8)
            >>> [row for row, _ in words.iterate(words.init(), epochs=1)]
            [['one', 'three'], ['a', 'seven']]
        """
        window = optional_integer("combine's window", window)
        return self._then(Combine.of(measure, budget, arrange, window, name))

    def pack(
        self,
        length: int | Mapping[str, int],
        *,
        fields: Sequence[str] | None = None,
        keep: Sequence[str] | None = None,
        max_segments: int | None = None,
        part_ids: Sequence[str] | None = None,
        split: bool = False,
        too_long: Literal["error", "truncate", "skip"] = "error",
        pad: Any = 0,
        lengths: Any = None,
        spare: int = 0,
        window: int | None = None,
        name: str | None = None,
    ) -> "Pipeline":
        """Packs documents into rows, and adds `segment_ids` (0 is padding) and `positions`.

        Args:
            length: Tokens in a row. A dict gives each field a length of its own, and adds
                `<field>_segment_ids` and `<field>_positions` for each.
            fields: The equally long sequences to pack, by default all. The others are dropped,
                and it is an error to drop labels or a mask that keep tokens out of the loss.
                A bare sequence comes out as `"tokens"`.
            keep: Fields that travel with their document, such as images. A row has a list of
                each, with an entry for each segment, and a batch has a list of those lists.
            max_segments: The most documents in a row.
            part_ids: The names of a mix's parts. It adds `part_ids`: for each token, the place of
                its part in this list, and -1 for padding.
            split: Lay documents end to end and cut them where rows end.
            too_long: What becomes of a document longer than a row, without `split`.
            pad: What fills a row's tail: one value, or one for each field. Labels and masks get
                what `PadToLongest` gives them.
            lengths: Each record's length, `True` for the sources' own `lengths`, or downstream of
                a mix a dict of those by part. A host then reads only the documents in its own rows.
            spare: The most tokens that the maps upstream add to a length in `lengths`. Room that a
                document does not use becomes padding.
            window: Documents packed together. By default `init` chooses, by their lengths.

        Segments count from 1 in each row, and positions restart in each segment. A model must be
        told of them: see `causal_lm`. A wrong entry in `lengths` is an error that names the record,
        and no other data-dependent stage may stand beside a pack that has them.
        """
        one_of("pack's too_long", too_long, "error", "truncate", "skip")
        if isinstance(length, Mapping) and length:
            length = {field: integer(f"The length of {field!r}", n) for field, n in length.items()}
        else:
            length = integer("pack's length", length)
        if part_ids is not None and not (isinstance(part_ids, list | tuple) and part_ids):
            raise refusal("pack's part_ids", part_ids, "a list of the names of a mix's parts")
        stage = Pack(
            length,
            field_names(fields),
            bool(split),
            too_long,
            checked_pad("pack's pad", pad),
            _stated_lengths(lengths),
            optional_integer("pack's window", window),
            field_names(keep) or (),
            optional_integer("pack's max_segments", max_segments),
            tuple(map(str, part_ids)) if part_ids else None,
            integer("pack's spare", spare, 0),
            name=name,
        )
        return self._then(stage)

    def bucket(
        self,
        sizes: Mapping[int, int],
        *,
        field: str | Sequence[str] | None = None,
        axis: int | None = None,
        too_long: Literal["error", "truncate", "skip"] = "error",
        remainder: Literal["pad", "drop", "keep"] = "pad",
        drop_rare: bool = False,
        collate: Callable[[list[Any]], Any] | None = None,
        pad: Any = 0,
        lengths: Any = None,
        window: int | None = None,
        name: str | None = None,
    ) -> "Pipeline":
        """In place of `batch`: batches of like length, padded to a boundary, as `Padded`.

        Args:
            sizes: The global batch size for each boundary. A sample goes to the least that fits.
            field: The field or fields to measure and pad. By default every sequence, and those
                must then be equally long within a sample.
            axis: The axis to measure and pad: 0 for `(T, 80)` features, and -1 for `(80, T)`.
                Arrays of several axes need it.
            too_long: What becomes of a sample that is longer than the last boundary.
            remainder: As in `group`.
            drop_rare: As in `group`.
            collate: Makes the batch, from samples whose `field` is padded already.
            pad: One value, or one for each field. Labels and masks get what `PadToLongest` gives
                them.
            lengths: As in `pack`.
            window: Samples sorted together. By default 32 times the sum of the sizes, or 1,024.
        """
        if not isinstance(sizes, Mapping) or not sizes:
            raise PipelineError(f"bucket needs a dict of batch sizes by boundary, not {sizes!r}.")
        table = {integer("A boundary", b): integer("A batch size", n) for b, n in sizes.items()}
        if collate is not None:
            function("bucket's collate", collate)
        stage = Bucket(
            dict(sorted(table.items())),
            field_names(field),
            checked_pad("bucket's pad", pad),
            _stated_lengths(lengths),
            optional_integer("bucket's window", window),
            optional_integer("bucket's axis", axis, LEAST_AXIS),
            one_of("bucket's too_long", too_long, "error", "truncate", "skip"),
            one_of("bucket's remainder", remainder, "pad", "drop", "keep"),
            collate,
            switch("bucket's drop_rare", drop_rare),
            name=name,
        )
        return self._then(stage)

    def group(
        self,
        key: Callable[[Any], Any] | Any,
        size: int | Mapping[Any, int],
        *,
        remainder: Literal["pad", "drop", "keep"] = "pad",
        drop_rare: bool = False,
        window: int | None = None,
        name: str | None = None,
    ) -> "Pipeline":
        """Sorts samples into batches of one `key(sample)`. End it with `batch()`.

        Maps and `on_error` may stand between the two. They run on this host's rows only, so decode
        there.

        Args:
            key: Gives a number, text, or a tuple of them. It may instead be arrays, as in
                `combine`. A host then reads only its own rows. With no `window` and no mix, the
                whole epoch is sorted, and `steps_per_epoch` is known.
            size: The global batch size, or one for each key.
            remainder: What becomes of the short batch that each key has as a window ends. With
                `"pad"`, every batch is a `Padded`.
            drop_rare: With `"drop"`, accept that a key which fills no batch in a window is never
                given. By default, such a key in a run's first window is an error.
            window: Samples sorted together. By default 32 times the sum of the sizes, or 256
                times the one size, and at least 1,024.

        When the whole epoch is sorted, each key has at most one short batch, and planning holds 8
        bytes for each sample of up to two epochs.
        """
        key = function_or_arrays("group's key", key)
        one_of("group's remainder", remainder, "pad", "drop", "keep")
        if isinstance(size, Mapping) and size:
            size = {each: integer("A batch size", n) for each, n in size.items()}
        else:
            size = integer("group's size, unless a dict,", size)
        window = optional_integer("group's window", window)
        drop_rare = switch("group's drop_rare", drop_rare)
        return self._then(GroupBy(key, size, remainder, window, drop_rare, name=name))

    # Batches

    def batch(
        self,
        size: int | None = None,
        remainder: Literal["keep", "drop", "wrap", "pad"] = "keep",
        collate: Callable[[list[Any]], Any] | None = None,
        *,
        microbatches: int | None = None,
        balance: Callable[[Any], Any] | None = None,
        seed_globals: bool = False,
        name: str | None = None,
    ) -> "Pipeline":
        """Collates `size` samples, counted over all hosts. After a `batch`, it stacks batches.

        Args:
            size: Rows in the global batch. It may change at a resume. After `group`, none.
            remainder: What becomes of an epoch's last, short batch. `"wrap"` fills it from the
                next epoch. `"pad"` fills it with rows marked invalid, and makes every batch a
                `Padded`.
            collate: Makes a batch of a list of samples, in place of the default stacking.
            microbatches: Make each field `microbatches` x `size / microbatches` x ..., for gradient
                accumulation. Shards divide the second axis. `collate` gets all the rows at once.
            balance: Gives a row's cost, from an array of its documents' lengths or its samples'
                measures (a list, unless they are numbers). Rows are then ordered so that every
                count of shards that is a power of two gets nearly equal costs. It runs in every
                host's planner, and must depend on its argument alone.
            seed_globals: As for `map`, for the calls of `collate`.

        By default, dicts, tuples, named tuples and dataclasses keep their structure. Arrays,
        tensors and NumPy scalars are stacked into a NumPy array of the same dtype. Python numbers
        and lists of them become int64, or float64 if any is a float. Anything else becomes a list.
        Shapes or dtypes that differ, or a number beside `None`, are an error.

        `microbatches` is refused after `group`, with `causal_lm(cu_seqlens=True)`, and where a
        trainer would have to drop filler rows. `balance` needs rows from `pack` or `combine`, or
        the records of sources that have `lengths`.
        """
        one_of("batch's remainder", remainder, "keep", "drop", "wrap", "pad")
        if collate is not None:
            function("batch's collate", collate)
        size = optional_integer("batch's size", size)
        microbatches = optional_integer("batch's microbatches", microbatches)
        if balance is not None:
            function("batch's balance", balance)
        stage = Batch(size, remainder, collate, seed_globals, microbatches, balance, name=name)
        return self._then(stage)

    def shard(self, index: int, count: int, *, name: str | None = None) -> "Pipeline":
        """This host's share of each batch's rows. All hosts keep the same state."""
        index, count = checked_shard("shard", index, count)
        return self._then(ShardRows((index,), count, name=name))

    def exclude(self, records: Any, *, skip: bool = False, name: str | None = None) -> "Pipeline":
        """Never gives these records. Every state goes on, with any list of them.

        Args:
            records: What `explain` lists, or `(source, record)` pairs. A record of a stream of
                several parts needs its part's name as a third item. For many records, give an
                array of their numbers or a mask or, with several sources, a dict of those by name.
            skip: Pass over the records, so that the others close up in the same order. Otherwise
                nothing else moves: they become padding in a packed row, and leave a combined one.
                Elsewhere another record takes the row, which a `Padded` batch marks invalid.

        - The list is part of the pipeline and not of the state. All sources of one name lose the
          record, and a source with no name that stands in two parts must be listed for each.
        - A substitute is seen once more in that epoch. All copies under `repeat_each` get the same
          one. Downstream of a data-dependent stage it comes from the record's own window or group,
          and the step raises if that holds nothing else.
        - Windows are computed as before, so a record that fails upstream of a data-dependent stage
          still needs `on_error`.
        - With `skip`, `steps_per_epoch` is None. In a mix's part it leaves the weights as they are,
          and downstream of the mix it thins out that part. It is refused for attached records, and
          for those that go through `pack`, `combine`, `bucket` or `group`.
        """
        members = every_member(self._stages, self._node)
        return self._then(Exclude.of(records, switch("exclude's skip", skip), members, name))

    # Running

    @cached_property
    def _program(self) -> Program:
        return Program(self._stages, node=self._node)

    @contextmanager
    def _inline(self) -> Iterator[Inline]:
        """An inline executor, with its cached tasks, that no other thread is using."""
        inline = self._borrow()
        try:
            yield inline
        finally:
            self._idle[:] = [inline]

    def _borrow(self) -> Inline:
        try:
            return self._idle.pop()
        except IndexError:
            return Inline(self._program, FETCH_ROOM)

    def init(self, seed: int = 0) -> State:
        """The state before the first batch.

        It holds the settings that the pipeline leaves open, such as the size of a window. To choose
        them, the first call may run the pipeline's functions on a few records.
        """
        seed = checked_seed(seed)
        self._program.batches.check_not_empty()
        warn_of_repeated_decoding(self._program.with_choices(self._choices).node)
        return self._program.first_state(seed, self._choices)

    @cached_property
    def _choices(self) -> Carry:
        return choose(self._program)

    def step(self, state: State) -> tuple[Any, State]:
        """The batch that `state` stands for, and the state after it.

        Raises:
            StateError: The state is corrupt or belongs to another pipeline.
            SampleError: A record failed. The state can be used again.
        """
        inline = self._borrow()
        batch, step = inline.step(state)
        self._idle[:] = [inline]
        return batch, step.after

    def iterate(
        self, state: State, epochs: int | None = None, steps: int | None = None
    ) -> Iterator[tuple[Any, State]]:
        """Yields each batch with the state after it.

        It ends after `steps` steps or where epoch `state.epoch + epochs` begins, whichever comes
        first. With neither, it never ends.
        """
        inline = Inline(self._program, FETCH_ROOM)
        return iterate(self._program, inline.step, state, epochs, steps)

    def skip(self, state: State, steps: int) -> State:
        """The state `steps` steps later. Only data-dependent stages make it load anything."""
        steps = integer("skip's steps", steps, 0)
        with self._inline() as inline:
            return inline.drive(self._program.skip(state, steps, inline.cache))

    def count_steps(self, state: State) -> int:
        """The steps left in the state's epoch. Where only the data can tell, it computes them."""
        with self._inline() as inline:
            return inline.drive(self._program.count_steps(state, inline.cache))

    def explain(self, state: State) -> Explanation:
        """The records in the batch that `state` gives, as a tuple that prints as a table.

        Each has `row`, `source`, `index`, `name` and `valid`. A record that `on_error` would
        replace is listed as planned.
        """
        with self._inline() as inline:
            return explain(self._program, inline, state)

    def find(self, records: Iterable[Any], state: State, steps: int) -> Findings:
        """The reverse of `explain`: where these records come in the next `steps` steps.

        Each result has `step`, `row`, `source`, `index` and `name`, and `skip(state, step)` leads
        to its batch. With data-dependent stages it computes every window on the way. Without them
        it is arithmetic, and reads nothing.

        Args:
            records: As for `exclude`, or their numbers if there is only one source.
            state: Gives step 0.
            steps: How many steps to search.

        Rows are this host's, so leave out `shard` to search them all. Filler rows and substitutes
        are not listed.
        """
        steps = integer("find's steps", steps, 0)
        with self._inline() as inline:
            return find(self._program, inline, records, state, steps)

    def adopt(self, state: State, *, inexact: bool = False) -> State:
        """`state`, made to fit this pipeline although its data or ordering differ.

        Where records or files were added at the end, the rest of the epoch has the old records that
        have not come yet, and the new ones among them. With another length in `pack`, every token
        still comes exactly once. After most other changes the epoch and the cursor stand for other
        records, so the rest of that epoch may repeat or miss some.

        Args:
            state: From another pipeline.
            inexact: Accept that records may be repeated or lost.

        Raises:
            StateMismatch: Records may be repeated or lost, and `inexact` is false. The message
                says how many.

        For data that has grown:

        - New files must be listed after the old ones, or be a new last part of a `concat`. The
          first records of an array or a list are taken to be the old ones.
        - All hosts must see the same files and adopt at the same step. With lanes, adopt the merged
          state. If a lane or an open window has reached the next epoch already, the new records
          join that one.
        - In mid-epoch it raises for a `sample`, a `concat` of shuffled parts, a slice or a
          `partition` of a shuffle, a `group` by an array, a file that has grown, and an open window
          in which a part of a mix with `length="once"` ran out.
        - A state that release 0.2 or earlier saved must first pass through the old pipeline's
          `adopt`, which notes the data's sizes.
        - Lightning and the Hugging Face Trainer restore states themselves, and cannot adopt one.

        Another row length cannot be exact if a data-dependent stage is downstream of the pack, or
        if the pack has a length for each field.
        """
        with self._inline() as inline:
            adopted, costs = adopt(self._program, inline, state)
        if costs and not switch("adopt's inexact", inexact):
            more = f" There are {len(costs) - 3} more such changes." if len(costs) > 3 else ""
            raise StateMismatch(
                f"adopt cannot be exact. {' '.join(costs[:3])}{more} Undo the change, or "
                "accept this with pipeline.adopt(state, inexact=True)."
            )
        return adopted

    def reweigh(self, state: State, weights: Mapping[str, float] | None) -> State:
        """`state`, with these weights for the pipeline's mix from now on, in place of its own.

        The same loader goes on, and a checkpoint remembers them. They act within a few steps,
        unless a stage that rearranges a whole window, such as a `pack` without `split`, is
        downstream of the mix: that finishes its window. `None` goes back to the mix's own weights.

        Call it on every host with the same weights at the same step. If a pack with `split` is
        downstream of the mix, its rows are padded where the weights change.
        """
        return self._program.reweigh(state, weights)

    def progress(self, state: State) -> Progress:
        """For each part by name, its `samples`, `epochs` and packed `tokens` since `init`.

        The whole pipeline has the name `""`. The result prints as a table.

        It loads nothing. The tokens are exactly those in the batches so far, and samples that were
        dropped or passed over count as seen.
        """
        return progress(self._program, state)

    @property
    def steps_per_epoch(self) -> int | None:
        """Steps in an epoch that begins at cursor 0, or `None` where only the data can tell."""
        return self._program.batches.steps_per_epoch

    def __iter__(self) -> NoReturn:
        raise TypeError(
            "A pipeline has no place of its own: use pipeline.iterate(pipeline.init())."
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return Pipeline, (self._stages,)

    def __repr__(self) -> str:
        return "\n".join(outline(self._stages))

    def _repr_html_(self) -> str:
        return as_html(self._stages)


def program_of(pipeline: Any, user: str) -> Program:
    """The pipeline's program, for the runtime, adapters and tools. `user` names the caller."""
    if not isinstance(pipeline, Pipeline):
        raise PipelineError(
            f"{user} takes a pipeline, not a {type(pipeline).__name__}. "
            "Begin one with fl.source(data)."
        )
    return pipeline._program


def pipeline_of(program: Program) -> Pipeline:
    """A pipeline that runs as `program` does, with its observer."""
    pipeline = Pipeline(program.stages, program.node)
    pipeline._program = program
    return pipeline


def _stated_lengths(lengths: Any) -> Any:
    """A `lengths=` argument, where False means none."""
    return None if lengths is False else lengths
