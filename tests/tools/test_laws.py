import itertools
import os
import random
import threading
import time
from decimal import Decimal

import numpy as np
import pytest
from PIL import Image

import functional_loader as fl
from functional_loader.images import RandomResizedCrop
from functional_loader.sources import ImageFolder
from functional_loader.tools import check_pipeline
from tests.tools.material import Compressed, documents, kinds, numbers, photos, same


@pytest.mark.parametrize("kind", kinds())
def test_sound_pipelines_pass(kind):
    workers = int(kind in ("mix", "stream", "columns", "planned pack"))
    assert check_pipeline(kinds()[kind], workers=workers) is None


class Thing:
    def __init__(self, value):
        self.value, self.me = value, self


def test_sound_images_seeded_globals_nans_and_objects_pass(tmp_path):
    def extras(sample):
        return {
            **sample,
            "noise": random.random() + np.random.rand(),
            "nan": np.array([np.nan, 1], np.float32),
            "words": {"a", "b", "c"},
            "objects": [Thing(float("nan")), Decimal(1), object(), Image.new("L", (2, 2))],
            "loaded at": time.perf_counter(),
        }

    def reseeding(sample):
        np.random.seed(sample["label"])
        return {**sample, "loaded at": np.random.rand()}

    pipeline = fl.source(ImageFolder(photos(tmp_path, 6))).shuffle()
    pipeline = pipeline.random_map(RandomResizedCrop(8), field="image")
    pipeline = pipeline.map(extras, seed_globals=True).map(reseeding).batch(4, "pad")
    before = random.getstate(), np.random.get_state()[1].tolist()
    check_pipeline(pipeline)
    assert (random.getstate(), np.random.get_state()[1].tolist()) == before


class Source:
    def __init__(self, answer):
        self.answer = answer

    def __len__(self):
        return 99

    def __getitem__(self, index):
        return self.answer(index)


def places(fn):
    """Pipelines in which the stage "bad" calls `fn`."""
    part = numbers().map(fn, name="bad")
    return {
        "source": fl.source(Source(fn), name="bad").map(same).batch(4),
        "stream": fl.stream([9], lambda n: map(fn, range(n)), name="bad").map(same).batch(4),
        "map": numbers().map(same).map(fn, name="bad").map(same).batch(4),
        "above a window": part.filter(lambda n: True).batch(4),
        "filter": numbers().filter(lambda n: fn(0) < 0.5, name="bad").map(same).batch(4),
        "flat_map": numbers().flat_map(lambda n: [fn(n)], name="bad").batch(4),
        "below pack": documents().pack(16).map(fn, field="tokens", name="bad").batch(4),
        "part": fl.mix({"a": numbers(), "b": part}, {"a": 1, "b": 1}).map(same).batch(8),
        "collate": numbers().batch(4, collate=lambda ns: fn(sum(ns)), name="bad").map(same),
        "below batch": numbers().batch(4).map(fn, name="bad"),
    }


@pytest.mark.parametrize("place", places(same))
def test_an_unseeded_generator_is_found_in_any_stage(place):
    with pytest.raises(fl.PipelineError, match=r"stage 'bad'.* unseeded generator"):
        check_pipeline(places(lambda n: n + np.random.default_rng().random())[place], steps=8)


@pytest.mark.parametrize("place", places(same))
def test_global_and_held_generators_pass_in_any_stage(place):
    rng = np.random.default_rng(0)
    pipeline = places(lambda n: n + np.random.rand() * rng.random())[place]
    assert check_pipeline(pipeline, workers=0) is None


def test_a_source_that_answers_differently_twice():
    calls = itertools.count()
    source = Source(lambda index: next(calls) if index == 5 else index)
    with pytest.raises(fl.PipelineError, match="'source' answers differently for record 5 the sec"):
        check_pipeline(fl.source(source).map(same).batch(4))


def test_a_stream_that_can_be_read_once():
    with pytest.raises(fl.PipelineError, match=r"'stream' answers differently for .* second time"):
        check_pipeline(fl.stream([(n for n in range(99))], same).batch(4))


def test_a_source_that_ignores_its_index():
    values = itertools.cycle(range(16))
    with pytest.raises(fl.PipelineError, match=r"'source' .* after a resume"):
        check_pipeline(fl.source(Source(lambda _: next(values))).map(same).batch(4))


def test_a_bulk_read_that_differs_from_single_ones():
    class Sorting(Source):
        def __getitems__(self, indices):
            return sorted(indices)

    with pytest.raises(fl.PipelineError, match=r"'source' .* one by one"):
        check_pipeline(fl.source(Sorting(same)).shuffle().map(same).batch(4))


def test_blocks_that_are_decoded_differently_twice():
    class Drifting(Compressed):
        def read_block(self, start, stop):
            return [n + self.decoded for n in super().read_block(start, stop)]

    with pytest.raises(fl.PipelineError, match="'source' answers differently"):
        check_pipeline(fl.source({"a": Drifting(), "b": np.arange(400)}).map(same).batch(4))


def test_a_harmless_difference_above_is_not_blamed():
    stamped = numbers().map(lambda n: (n, time.perf_counter())).map(lambda pair: pair[0])
    with pytest.raises(fl.PipelineError, match="stage 'bad'"):
        check_pipeline(stamped.map(lambda _: time.perf_counter(), name="bad").batch(4))


@pytest.mark.parametrize("place", ["source", "above a window", "below batch"])
def test_what_shows_only_on_workers(place):
    pipeline = places(lambda n: n + os.getpid())[place]
    check_pipeline(pipeline, workers=0)
    with pytest.raises(fl.PipelineError, match=r"stage 'bad' .* in a worker process"):
        check_pipeline(pipeline, workers=1)


def test_what_fails_only_on_workers():
    here = os.getpid()
    pipeline = numbers().map(lambda n: n / (os.getpid() == here), name="bad").batch(4)
    with pytest.raises(fl.PipelineError, match=r"(?s)^stage 'bad' .* worker.*ZeroDivisionError"):
        check_pipeline(pipeline, workers=1)


def test_what_cannot_reach_the_workers():
    lock = threading.Lock()
    with pytest.raises(fl.PipelineError, match="stage 'bad' cannot be sent"):
        check_pipeline(numbers().map(lambda n: lock.locked(), name="bad"))


def test_a_bad_record_is_raised_as_it_is():
    with pytest.raises(fl.SampleError, match="record 0: ZeroDivisionError"):
        check_pipeline(numbers().map(lambda n: 1 / n).batch(4))


def test_a_batched_map_whose_results_depend_on_their_company_is_found():
    pipeline = numbers(8).map(lambda some: [len(some)] * len(some), batched=True).batch(4)
    with pytest.raises(fl.LoaderError, match="read one by one"):
        check_pipeline(pipeline, workers=0)
