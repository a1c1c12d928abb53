"""The laws say little unless the generator reaches every stage, and the hard combinations."""

import inspect

import pytest

import functional_loader as fl
from tests.laws.generator import Dice, accepted, propose
from tests.laws.recipe import parts_of

NOT_STAGES = {"init", "step", "iterate", "skip", "explain", "adopt", "shard", "count_steps"}
NOT_STAGES |= {"exclude", "reweigh", "progress", "find"}  # See test_steering.py.
OPTIONS = "blocks", "lanes", "lengths", "split", "arrange", "keep", "max_segments", "spare"


def words(call):
    settings = [value for value in call.args if isinstance(value, str)]
    settings += [name for name in OPTIONS if call.options.get(name)]
    if call.verb in ("combine", "group") and not callable(call.args[0]):
        settings.append("array")
    if call.verb == "pack" and isinstance(call.args[0], dict):
        settings.append("apart")
    settings += [name for name in ("microbatches", "balance") if call.options.get(name)]
    return {call.verb, *(f"{call.verb} {setting}" for setting in settings)}


def paths(recipe):
    """For each source, the words of each stage that its samples pass."""
    own = list(map(words, recipe.calls))
    above = [path for part in parts_of(recipe.calls[0]) for path in paths(part)]
    return [path + own for path in above or [[]]]


def passes(path, wanted):
    stages = iter(path)
    return all(any(word in stage for stage in stages) for word in wanted)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.* decompresses")
def test_the_generator_reaches_every_stage_and_the_hard_combinations():
    methods = {name for name, _ in inspect.getmembers(fl.Pipeline, inspect.isfunction)}
    verbs = {name for name in methods - NOT_STAGES if not name.startswith("_")}
    wanted = [[verb] for verb in (*verbs, "source", "stream", "concat", "zip", "mix", "subset")]
    wanted += [[f"batch {remainder}"] for remainder in ("keep", "drop", "wrap", "pad")]
    wanted += [
        ["filter", "pack", "mix"],
        ["mix", "filter"],
        ["mix", "pack"],
        ["mix", "mix"],
        ["stream", "mix", "pack"],
        ["filter", "mix", "repeat_each"],
        ["batch", "mix"],
        ["batch", "batch"],
        ["batch wrap", "subset"],
        ["batch", "subset", "mix"],
        ["shuffle", "subset"],
        ["shuffle lanes", "pack"],
        ["stream", "mix", "shuffle lanes"],
        ["mix", "shuffle"],
        ["pack lengths", "shuffle"],
        ["filter", "shuffle"],
        ["split", "shuffle blocks"],
        ["stream", "subset", "filter"],
        ["stream", "concat"],
        ["mix", "bucket"],
        ["mix", "partition"],
        ["stream", "shuffle"],
        ["stream", "partition"],
        ["stream", "pack", "mix"],
        ["pack", "pack"],
        ["pack split", "filter"],
        ["pack lengths"],
        ["bucket lengths"],
        ["pack keep"],
        ["pack max_segments"],
        ["pack spare"],
        ["pack apart", "shuffle lanes"],
        ["combine arrange", "shuffle lanes"],
        ["combine array", "shuffle lanes"],
        ["stream", "combine"],
        ["mix", "combine array"],
        ["combine", "filter"],
        ["shuffle", "group array"],
        ["mix", "group array"],
        ["partition", "pack"],
        ["concat", "shuffle blocks"],
        ["shuffle lanes", "batch pad"],
        ["shuffle lanes", "batch wrap"],
        ["on_error replace"],
        ["attach", "on_error replace"],
        ["pack", "attach"],
        ["shuffle lanes", "batch microbatches"],
        ["pack", "batch balance"],
        ["shuffle lanes", "batch balance"],
        ["on_error skip", "mix"],
    ]
    proposals = filter(None, (accepted(propose, Dice(number)) for number in range(2000)))
    for recipe, _ in proposals:
        wanted = [want for want in wanted if not any(passes(path, want) for path in paths(recipe))]
        if not wanted:
            break
    assert wanted == []
