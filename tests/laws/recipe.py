"""A pipeline written down as calls, so that both the package and the reference can build it."""

from typing import NamedTuple

import functional_loader as fl


class Call(NamedTuple):
    verb: str
    args: tuple
    options: dict


class Recipe:
    """Records any method call. `BEGIN.source(data).shuffle()` stands for the same with `fl`.

    Since `split` gives several pipelines, it takes the number of the one that is wanted: `which=`.
    """

    def __init__(self, calls=()):
        self.calls = tuple(calls)

    def __getattr__(self, verb):
        if verb.startswith("_"):
            raise AttributeError(verb)
        return lambda *args, **options: Recipe([*self.calls, Call(verb, args, options)])

    def __getitem__(self, index):
        return self.subset(index)

    def __repr__(self):
        def shown(value):
            return getattr(value, "__name__", None) or repr(value)

        text = "BEGIN"
        for verb, args, options in self.calls:
            listed = [*map(shown, args), *(f"{k}={shown(v)}" for k, v in options.items())]
            text += f".{verb}({', '.join(listed)})"
        return text


BEGIN = Recipe()


def parts_of(call):
    if call.verb not in ("concat", "zip", "mix"):
        return []
    return list(call.args[0] if call.verb == "concat" else call.args[0].values())


def with_parts(call, change):
    """The call, with `change(part)` in the place of each of its parts."""
    if not parts_of(call):
        return call
    parts, *rest = call.args
    changed = list(map(change, parts_of(call)))
    parts = changed if call.verb == "concat" else dict(zip(parts, changed, strict=True))
    return call._replace(args=(parts, *rest))


def every_call(recipe):
    for call in recipe.calls:
        for part in parts_of(call):
            yield from every_call(part)
        yield call


def build(recipe):
    """A new pipeline, which shares no cache with any other."""
    pipeline = fl
    for call in recipe.calls:
        verb, args, options = with_parts(call, build)
        if verb == "subset":
            pipeline = pipeline[args[0]]
        elif verb == "attach":
            pipeline = pipeline.attach(args[0], build(args[1]), *args[2:])
        elif verb == "split":
            pipeline = pipeline.split(*args, allow_overlap=True)[options["which"]]
        else:
            pipeline = getattr(pipeline, verb)(*args, **options)
    return pipeline


def sharded(recipe, index, count):
    """The recipe with `shard` directly after its last batch."""
    ends = [n for n, call in enumerate(recipe.calls) if call.verb in ("batch", "bucket")]
    at = 1 + max(ends, default=len(recipe.calls) - 1)
    return Recipe([*Recipe(recipe.calls[:at]).shard(index, count).calls, *recipe.calls[at:]])
