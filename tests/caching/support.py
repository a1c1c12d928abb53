import json
import re
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

import functional_loader as fl
from functional_loader.sources import read_json_lines


def samples(pipeline):
    return [sample for sample, _ in pipeline.iterate(pipeline.init(), epochs=1)]


def typed(value):
    """A form that compares equal only where types, dtypes, shapes, order and bits are the same."""
    if isinstance(value, dict):
        return type(value), [(typed(key), typed(item)) for key, item in value.items()]
    if isinstance(value, list | tuple):
        return type(value), list(map(typed, value))
    if isinstance(value, np.ndarray | np.generic):
        return type(value), value.dtype, value.shape, value.tobytes()
    return type(value), repr(value)


def inline(pipeline, path, version="1", **options):
    return fl.cache(pipeline, path, version=version, workers=0, **options)


def accepted(pipeline, path, why, **options):
    """Follows the advice of the error that says `why` the cache may be stale."""
    with pytest.raises(fl.PipelineError, match=f"may be stale: .*{why}") as caught:
        inline(pipeline, path, **options)
    return inline(
        pipeline, path, allow_change=re.search(r'allow_change="(\w+)"', str(caught.value))[1]
    )


def contents(path):
    """Every file of a cache by name, but for the one that differs between machines."""
    files = [
        file for file in Path(path).rglob("*") if file.is_file() and file.name != "origin.json"
    ]
    return {file.relative_to(path).as_posix(): file.read_bytes() for file in files}


def write_texts(folder, counts):
    """JSON Lines files with these numbers of lines, numbered throughout."""
    folder.mkdir()
    numbers = iter(range(sum(counts)))
    for file, count in enumerate(counts):
        lines = [{"n": (n := next(numbers)), "text": "word " * (n % 9 + 1)} for _ in range(count)]
        (folder / f"{file}.jsonl").write_text("".join(f"{json.dumps(line)}\n" for line in lines))
    return folder


def tokenize(line):
    return {"n": line["n"], "tokens": np.frombuffer(line["text"].encode(), np.uint8)}


def texts(folder, function=tokenize):
    return fl.stream(folder, read_json_lines).filter(lambda line: line["n"] % 5).map(function)


def logging_calls(log):
    """`tokenize`, which also notes each call, in whichever process it runs."""

    def noting(line):
        with open(log, "a") as file:
            file.write(f"{line['n']}\n")
        return tokenize(line)

    return noting


def calls(log):
    counted = Counter(map(int, log.read_text().split()))
    log.write_text("")
    return counted
