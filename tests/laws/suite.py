"""The seven laws as property tests, for any way of running a pipeline.

In a test module, `TestRay = laws(examples=5, executor="ray", workers=2)` tries them all on Ray.
"""

import contextlib
import itertools
import json
import tempfile
from collections import Counter
from functools import partial
from pathlib import Path
from random import Random

import pytest

import functional_loader as fl
from functional_loader.state import choices_in
from tests.laws.compare import arrays, exact, expected_rows, rows, stored, through_json
from tests.laws.generator import STEPS, Case, accepted, generate
from tests.laws.material import FLAKY, Log, note_visit, time_out_once
from tests.laws.recipe import Recipe, build, every_call, sharded, with_parts
from tests.laws.streams import Barren

STOPS = range(1, STEPS)


def running(recipe, **options):
    """A loader with these options or, without any, the pipeline itself."""
    pipeline = build(recipe)
    return fl.Loader(pipeline, **options) if options else contextlib.nullcontext(pipeline)


def shard_counts(recipe):
    return [count for count in (2, 3, 4, 6, 12) if accepted(sharded, recipe, 0, count)]


def below_sources(recipe, add):
    first, *rest = recipe.calls
    start = Recipe([with_parts(first, lambda part: below_sources(part, add))])
    return Recipe([*(add(start) if first.verb in ("source", "stream") else start).calls, *rest])


def watched(recipe, log, numbers):
    """The recipe with a map below each source and stream that logs every visit."""
    return below_sources(
        recipe, lambda r: r.map_with_context(partial(note_visit, log, next(numbers)))
    )


def check_purity(case, run):
    first, steps = case.expected()
    states = [first, *(step.after for step in steps)]
    with run(case.recipe) as loader:
        for number in Random(0).choices(range(STEPS), k=STEPS):
            batch, after = loader.step(fl.State.from_dict(states[number]))
            assert rows(batch) == expected_rows(steps[number])
            assert after.to_dict() == states[number + 1]
            for array in arrays(batch):
                array[...] = 0


def check_execution(case, run):
    pipeline = build(case.recipe)
    state = case.first(pipeline)
    expected = [(exact(b), after) for b, after in pipeline.iterate(state, steps=STEPS)]
    with run(case.recipe) as loader:
        found = [(exact(b), after) for b, after in loader.iterate(state, steps=STEPS)]
    assert found == expected


def check_resume(case, run):
    pipeline = build(case.recipe)
    state = case.first(pipeline)
    unbroken = [(rows(batch), after) for batch, after in pipeline.iterate(state, steps=STEPS)]
    sizes = {tuple((name, len(entry)) for name, entry in after.carry) for _, after in unbroken}
    assert sizes == {tuple((name, len(entry)) for name, entry in state.carry)}
    for start, stop in itertools.pairwise([0, *sorted(Random(case.seed).sample(STOPS, 2))]):
        state = build(case.recipe).skip(state, stop - start)
        assert state == unbroken[stop - 1][1]
        with run(case.recipe) as loader:
            resumed = loader.iterate(through_json(state), steps=STEPS - stop)
            assert [(rows(batch), after) for batch, after in resumed] == unbroken[stop:]


def check_hosts(case, run, most=12):
    first, steps = case.expected()
    for count in [count for count in shard_counts(case.recipe) if count <= most]:
        hosts = []
        for index in range(count):
            with run(sharded(case.recipe, index, count)) as loader:
                taken = loader.iterate(fl.State.from_dict(first), steps=STEPS)
                hosts.append([(rows(batch), after) for batch, after in taken])
        for step, found in zip(steps, zip(*hosts, strict=True), strict=True):
            assert [row for own, _ in found for row in own] == expected_rows(step)
            states = [after for _, after in found]
            assert fl.State.merge(states).to_dict() == step.after
            assert len(set(states)) == 1 or "@0" in step.after["carry"]
            assert len({len(own) for own, _ in found}) == 1


def check_choices(case, run):
    pipeline = build(case.recipe)
    choices = choices_in(pipeline.init(case.seed).carry)
    for count in shard_counts(case.recipe)[:1]:
        assert choices_in(build(sharded(case.recipe, 1, count)).init(0).carry) == choices
    with contextlib.suppress(Barren):  # Other windows give a filter other draws.
        check_format(Case(case.recipe, case.seed, choices), run)


def check_once(case, run):
    with tempfile.TemporaryDirectory() as folder:
        try:  # The added maps renumber the later ones' draws, so a filter may now keep nothing.
            trial = watched(case.recipe, Log(Path(folder) / "trial"), itertools.count())
            Case(trial, case.seed, case.choices).expected(STEPS + 1)
        except Barren:
            return
        log = Log(Path(folder) / "visits")
        recipe = watched(case.recipe, log, itertools.count())
        if counts := shard_counts(recipe):
            recipe = Random(case.seed).choice([recipe, sharded(recipe, 1, counts[-1])])
        with run(recipe) as loader:
            for _ in loader.iterate(case.first(build(recipe)), steps=STEPS):
                pass
        visits = Counter(log.lines())
    # Each try of "replace" visits a record at the failed one's position, and may repeat it.
    if not any(call.args == ("replace",) for call in every_call(recipe)):
        assert [visit for visit, times in visits.items() if times > 1] == []


def check_passing_failures(case, run):
    # The reference gets a map in the same places, since a map's draws count the maps before it.
    with_maps = below_sources(case.recipe, lambda r: r.map(lambda sample: sample))
    first, steps = type(case)(with_maps, case.seed).expected()
    with tempfile.TemporaryDirectory() as folder:
        recipe = below_sources(case.recipe, lambda r: r.map(partial(time_out_once, Path(folder))))
        state = fl.State.from_dict(first)
        with run(recipe) as loader:
            for step in steps:
                for _ in range(FLAKY + 1):
                    try:
                        batch, after = loader.step(state)
                        break
                    except fl.SampleError as error:
                        assert "TimeoutError" in str(error)
                assert (rows(batch), after.to_dict()) == (expected_rows(step), step.after)
                state = after


def check_ownership(case, run):
    first, steps = case.expected()
    with run(case.recipe) as loader:
        taken = loader.iterate(fl.State.from_dict(first), steps=STEPS)
        batches, slices = {}, []
        for number, (batch, _) in enumerate(taken):
            if number % 2:
                batches[number] = batch
            else:
                slices += [(array[-1:], array[-1:].tolist()) for array in arrays(batch)]
    assert all(rows(batch) == expected_rows(steps[number]) for number, batch in batches.items())
    assert all(view.tolist() == values for view, values in slices)


def check_format(case, run):
    first, steps = case.expected()
    pipeline = build(case.recipe)
    state = case.first(pipeline)
    assert json.loads(json.dumps(stored(state))) == first
    replaced = any(call.args == ("replace",) for call in every_call(case.recipe))
    with run(case.recipe) as loader:
        for step in steps:
            listed = [(placed.row, placed.index) for placed in pipeline.explain(state)]
            records = [(row, n) for row, item in enumerate(step.items) for n in item.records]
            assert replaced or listed == records
            batch, state = loader.step(state)
            assert rows(batch) == expected_rows(step)
            assert stored(state) == step.after


def laws(examples, **options):
    """A test class. `options` go to `fl.Loader`; without any, the pipeline steps itself."""
    run = partial(running, **options)
    numbers = itertools.count()

    def for_any_pipeline(check):
        dice = Random(f"{next(numbers)} {sorted(options.items())}")
        seeds = [dice.getrandbits(32) for _ in range(examples)]

        def test(self):
            for seed in seeds:
                case = generate(seed, threads=options.get("executor") == "thread")
                print(f"generate({seed}): {case}")  # Shown if it fails.
                check(case, run)

        return test

    @pytest.mark.filterwarnings("ignore:.* decompresses")
    class Laws:
        test_a_step_depends_on_its_state_alone = for_any_pipeline(check_purity)
        test_execution_changes_no_byte = for_any_pipeline(check_execution)
        test_a_resume_is_exact_and_flat = for_any_pipeline(check_resume)
        test_shards_join_to_the_whole_batch = for_any_pipeline(
            partial(check_hosts, most=3 if options else 12)
        )
        test_each_visit_is_loaded_once = for_any_pipeline(check_once)
        test_a_retry_after_a_passing_failure_changes_nothing = for_any_pipeline(
            check_passing_failures
        )
        test_a_kept_batch_never_changes = for_any_pipeline(check_ownership)
        test_what_init_chooses_is_equal_on_all_hosts_and_documented = for_any_pipeline(
            check_choices
        )
        test_the_order_is_the_documented_one = for_any_pipeline(check_format)

    return Laws
