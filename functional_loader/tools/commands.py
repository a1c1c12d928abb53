"""The command line's verbs. Each gives its answer for people and for programs."""

from argparse import Namespace
from time import perf_counter
from typing import Any, NamedTuple

from functional_loader._util.text import counted, progress_bar
from functional_loader.caching import build
from functional_loader.caching.read import Cache
from functional_loader.errors import printable
from functional_loader.pipeline import Pipeline, program_of
from functional_loader.state import State
from functional_loader.tools import checking, profiling
from functional_loader.tools.previews import preview as previewing
from functional_loader.tools.targets import Mistake, find_pipeline, read_state


class Answer(NamedTuple):
    text: str
    data: dict[str, Any]
    status: int = 0


def profile(arguments: Namespace) -> Answer:
    pipeline, state = _start(arguments)
    found = profiling.profile(pipeline, arguments.steps, step_time=arguments.step_time, state=state)
    return Answer(str(found), found.to_dict())


def preview(arguments: Namespace) -> Answer:
    pipeline, state = _start(arguments)
    path = previewing.preview(pipeline, arguments.path, state=state)
    return Answer(f"Wrote {printable(str(path))}", {"path": str(path), "state": state.to_dict()})


def explain(arguments: Namespace) -> Answer:
    pipeline, state = _start(arguments)
    records = pipeline.explain(state)
    data = {"state": state.to_dict(), "records": [record._asdict() for record in records]}
    return Answer(f"{state}\n{records}", data)


def find(arguments: Namespace) -> Answer:
    pipeline, state = _start(arguments)
    found = pipeline.find(arguments.records, state, arguments.steps)
    # Steps count as --step does, so that one can be passed to explain or preview.
    found = type(found)(each._replace(step=each.step + arguments.step) for each in found)
    text = str(found) if found else f"None of them comes in {counted(arguments.steps, 'step')}."
    return Answer(text, {"records": [record._asdict() for record in found]})


def check(arguments: Namespace) -> Answer:
    pipeline = find_pipeline(arguments.pipeline, for_workers=arguments.workers != 0)
    workers: Any = "auto" if arguments.workers is None else arguments.workers
    found = checking.check(pipeline, arguments.seed or 0, workers, arguments.timeout)
    lines, bad = [], []
    for records, stage, error in found.faults:
        named = ", ".join(map(str, records)) or "a batch"
        where = f"{named}: stage {stage!r}" if stage else named
        lines.append(printable(f"{where}: {error}"))
        bad.append({"records": [r._asdict() for r in records], "stage": stage, "error": error})
    batches = sum(not fault.records for fault in found.faults)
    summary = f"Loaded {counted(found.records, 'record')}: {len(bad) - batches or 'none'} bad"
    lines.append(summary + (f", and {batches:,} of the batches failed." if batches else "."))
    if found.stopped:
        lines.append(f"The rest could not be loaded: {first_line(found.stopped)}")
    data = {"records": found.records, "bad": bad, "stopped": found.stopped}
    return Answer("\n".join(lines), data, int(bool(bad or found.stopped)))


def cache(arguments: Namespace) -> Answer:
    names = "version", "allow_change", "append", "workers", "executor"
    given = {name: vars(arguments)[name] for name in names}
    options = {name: value for name, value in given.items() if value is not None}
    if bool(options) if arguments.path is None else "version" not in options:
        raise Mistake("Give a path and --version, or no options if the pipeline calls fl.cache.")
    pipeline = find_pipeline(
        arguments.pipeline, for_workers=bool(options) and given["workers"] != 0
    )
    if options:
        pipeline = build.cache(pipeline, arguments.path, **options)
    sources = program_of(pipeline, "cache").sources
    found = {source._files.root: len(source) for source in sources if isinstance(source, Cache)}
    if not found:
        raise Mistake(f"{arguments.pipeline} calls no fl.cache. Give a path and --version.")
    lines = [printable(f"{path} holds {counted(n, 'sample')}.") for path, n in found.items()]
    return Answer("\n".join(lines), {"samples": found})


def first_line(message: str) -> str:
    """An error's message without the traceback that follows it."""
    head, _, rest = message.strip().partition("\n\n")
    if head.endswith(":") and rest:  # A traceback's last line says what happened.
        head += " " + rest.splitlines()[-1]
    return printable(" ".join(line.strip() for line in head.splitlines()))


def _start(arguments: Namespace) -> tuple[Pipeline, State]:
    """The pipeline, and the state that `--state`, `--seed` and `--step` choose."""
    saved = None if arguments.state is None else read_state(arguments.state)
    pipeline = find_pipeline(arguments.pipeline)
    state = pipeline.init(arguments.seed or 0) if saved is None else saved
    left, stride = arguments.step, 1
    with progress_bar("Skipping", left, "step") as bar:
        while left:
            started, stride = perf_counter(), min(stride, left)
            state, left = pipeline.skip(state, stride), left - stride
            bar.update(stride)
            stride *= 2 if perf_counter() - started < 0.2 else 1
    return pipeline, state
