"""What users mean by the compositions that have no index, apart from their exact order."""

import warnings
from collections import Counter

import numpy as np
import pytest

import functional_loader as fl
from tests.laws.material import Log, Stored
from tests.laws.test_counting import RECORDS, Chunks
from tests.pipeline.running import epoch, failing_on, first, flat, numbers, take

S, R = numbers(2000), fl.stream([0, 1000], lambda start: range(start, start + 1000))


def odd(number):
    return number % 2


def mix(*parts, **options):
    named = dict(zip("ab", parts, strict=True))
    return fl.mix(named, dict.fromkeys(named, 1), **options)


@pytest.mark.parametrize(
    "above",
    [
        S.filter(odd),
        S.map(failing_on(*range(0, 2000, 2))).on_error("skip"),
        S.flat_map(lambda n: [n] * odd(n)),
        mix(S[1:1000:2], S[1001::2], length=1000),
        fl.concat([S[:1000].shuffle(), S[1000:].shuffle()]).filter(odd),
        R.filter(odd, window=2000),
    ],
)
def test_a_shuffle_below_anything_reaches_across_the_whole_epoch(above):
    one, other = (epoch(above.shuffle(), seed) for seed in range(2))
    assert one != other
    assert len(set(one) & set(range(1, 2000, 2))) > 990
    assert {number // 200 for number in one[:100]} == set(range(10))


@pytest.mark.parametrize("lengths", [None, [400] * 64])
def test_a_batch_of_rows_from_long_books_holds_many_books(lengths):
    books = numbers(64).map(lambda n: np.full(400, n + 1)).shuffle()
    rows = books.pack(8, split=True, lengths=lengths)
    assert len(np.unique(first(rows.batch(32))["tokens"])) == 1
    assert len(np.unique(first(rows.shuffle().batch(32))["tokens"])) > 20


@pytest.mark.parametrize("options", [{"workers": 0}, {"workers": 3, "executor": "thread"}])
@pytest.mark.parametrize(
    "subset",
    [
        lambda p: p.split([0.2, 0.8])[0],
        lambda p: p[np.arange(RECORDS) % 25 == 0],
        lambda p: p[[239, 3, 3, 100, 4, 101, 55]],
        lambda p: p.sample(np.arange(RECORDS) % 3, 50),
        lambda p: p[::-3].split([0.5, 0.5])[1],
    ],
)
def test_a_subset_is_shuffled_by_blocks_and_each_is_decoded_once(subset, options, tmp_path):
    expected = sorted(epoch(subset(numbers(RECORDS))))
    pipeline = subset(fl.source(Chunks(log := Log(tmp_path / "log")))).shuffle(blocks=2).batch(4)
    with fl.Loader(pipeline, **options) as loader:
        found = flat(batch for batch, _ in loader.iterate(pipeline.init(), epochs=1))
    assert sorted(found) == expected != found
    assert log.numbers() == sorted({number // 10 for number in expected})


def test_scattered_reads_of_blocks_warn_and_ascending_ones_need_not(tmp_path):
    source = fl.source(Chunks(log := Log(tmp_path / "log")))
    for scattered in (source.split([0.5, 0.5])[0], source.sample([1] * RECORDS, 99).filter(odd)):
        with pytest.warns(UserWarning, match=r"block of about 10.*shuffle\(blocks=32\) below it"):
            scattered.init()
        scattered.shuffle(blocks=32).init()
    with pytest.warns(UserWarning, match="in its place"):
        source.filter(odd).shuffle()
    assert flat(take(source[np.arange(RECORDS) % 40 < 9].batch(6), 9)[0])[-1] == 208
    assert log.numbers() == list(range(0, 24, 4))


@pytest.mark.parametrize("options", [{"workers": 0}, {"workers": 2}])
def test_a_pack_below_a_mix_of_streams_loses_no_token_and_opens_each_part_once(options, tmp_path):
    def read(part):
        log.add(part)
        return range(part, part + 100)

    log = Log(tmp_path / "log")
    parts = (fl.stream(range(at, at + 3000, 100), read, window=16) for at in (0, 3000))
    rows = mix(*parts).map(lambda n: [n + 1] * 3).pack(6, split=True, window=100).batch(10)
    with fl.Loader(rows, **options) as loader:
        batches = [batch["tokens"] for batch, _ in loader.iterate(rows.init(), steps=100)]
    counts = Counter(np.concatenate(batches).ravel().tolist())
    assert (len(counts), set(counts.values())) == (2000, {3})
    assert max(Counter(log.lines()).values()) == 1


def test_windows_below_a_mix_of_streams_are_computed_ahead():
    seen = set()
    pipeline = mix(R, R).map_with_context(lambda n, c: seen.add(c.position // 2000) or n)
    pipeline = pipeline.filter(odd, window=2000).batch(1)
    with fl.Loader(pipeline, 2, "thread", prefetch=1) as loader:
        for _ in loader.iterate(pipeline.init(), steps=900):
            pass
    assert seen > {0}


def test_a_skip_below_a_mix_takes_the_failures_of_its_parts():
    parts = R.map(failing_on(3)).filter(odd), S.map(failing_on(4))
    assert {1, 5} <= set(take(mix(*parts).on_error("skip"), 20)[0]) - {3, 4}
    with pytest.raises(fl.SampleError, match="no use for 3"):
        take(mix(parts[0], S).filter(odd), 20)


def test_repeats_below_a_mix_stand_in_adjacent_rows_and_draw_apart():
    groups = mix(S.filter(odd), S).repeat_each(8).random_map(lambda n, rng: (n, rng.random()))
    for prompts, draws in take(groups.batch(16).shard(1, 2), 70)[0]:
        assert (len(set(prompts)), len(set(draws))) == (1, 8)


def test_the_first_samples_are_the_same_in_each_epoch():
    assert epoch(R[:1500]) == epoch(R[:1500], number=1) == list(range(1500))
    assert sorted(epoch(S.filter(odd)[:300].shuffle())) == list(range(1, 600, 2))
    assert epoch(R[:9].filter(odd)[:3].flat_map(lambda n: [n, n])) == [1, 1, 3, 3, 5, 5]
    assert epoch(fl.concat([R[:3], S.filter(odd)[:2], numbers(1)])) == [0, 1, 2, 1, 3, 0]


def test_each_step_of_a_mix_of_batches_is_one_parts_batch():
    pipeline = mix(numbers(8).batch(4), S[1000:].filter(odd).batch(2, "drop")).map(list)
    batches = take(pipeline, 200)[0]
    assert [b for b in batches if len(b) == 4][:3] == [[0, 1, 2, 3], [4, 5, 6, 7], [0, 1, 2, 3]]
    assert [b for b in batches if len(b) == 2][:2] == [[1001, 1003], [1005, 1007]]
    assert 90 < sum(len(batch) == 4 for batch in batches) < 110


@pytest.mark.parametrize("kind", ["mapped", "streamed", "stated"])
def test_weights_by_tokens_are_the_shares_of_tokens_in_packed_rows(kind):
    class Documents:
        def __init__(self, token, mean):
            self.token, self.lengths = token, np.random.default_rng(token).poisson(mean, 3000)

        def __len__(self):
            return 3000

        def __getitem__(self, index):
            return np.full(self.lengths[index], self.token)

    make = {
        "stated": fl.source,
        "mapped": lambda data: numbers(3000).map(data.__getitem__),
        "streamed": lambda data: fl.stream([data], iter),
    }[kind]
    parts = {
        name: make(Documents(*own))
        for name, own in {"a": (1, 5), "b": (2, 45), "c": (3, 25)}.items()
    }
    rows = fl.mix(parts, {"a": 60, "b": 30, "c": 10}, by="tokens").pack(256, split=True)
    counts = np.bincount(first(rows.batch(200))["tokens"].ravel())[1:]
    assert counts / counts.sum() == pytest.approx([0.6, 0.3, 0.1], abs=0.02)


@pytest.mark.parametrize(("remainder", "count"), [("pad", 100), ("drop", 96)])
def test_groups_hold_one_key_and_a_host_decodes_only_its_rows(remainder, count):
    decoded, seen, sizes = [], [], {0: 16, 1: 4, 2: 8}
    groups = numbers(100).shuffle().group(lambda n: np.int64(n % 3), sizes, remainder=remainder)
    pipeline = groups.map(lambda n: decoded.append(n) or n).batch()
    for host in range(2):
        decoded.clear()
        batches = epoch(pipeline.shard(host, 2))
        for batch in batches:
            rows, valid = batch if remainder == "pad" else (batch, slice(None))
            assert {sizes[n % 3] for n in rows} == {2 * len(rows)}
            seen += rows[valid].tolist()
        assert set(decoded) == set(flat(b.data if remainder == "pad" else b for b in batches))
    assert len(seen) == len(set(seen)) == count


def test_a_key_that_has_no_size_is_named():
    with pytest.raises(fl.SampleError, match=r"record 1: its key, 1, has no size.*\[0\]"):
        first(numbers(2).group(odd, {0: 1}).batch())


def test_the_batch_below_a_group_prints_as_it_is_written():
    assert repr(numbers(2).group(odd, 2).batch()).endswith(".group(odd, 2)\n  .batch()")


class Scalar:
    """Like a tensor of no dimensions, it is equal to nothing but itself in a dict."""

    shape = ()

    def __init__(self, number):
        self.item = lambda: number


def test_the_items_of_a_key_that_is_a_tuple_count_by_their_values():
    groups = numbers(4).group(lambda n: ("side", Scalar(n % 2)), 2, remainder="keep")
    assert [batch.tolist() for batch in epoch(groups.batch())] == [[0, 2], [1, 3]]


@pytest.mark.parametrize("item", [[3, 4], np.arange(2), float("nan")])
def test_a_key_with_an_unfit_item_names_its_record(item):
    with pytest.raises(fl.SampleError, match="record 0: its key must be a number, text or"):
        first(numbers(2).group(lambda _: ("side", item), 2).batch())


SPEECH = [{"sound": np.ones((80, n)), "text": [7] * (n // 20)} for n in (60, 70, 130)]


def test_bucket_pads_the_axis_and_the_fields_that_it_is_told_to():
    options = {"field": "sound", "axis": -1, "collate": fl.PadToLongest()}
    source = fl.source(SPEECH)
    (batch,) = epoch(source.bucket({100: 3}, too_long="truncate", remainder="drop", **options))
    assert (batch["sound"].shape, batch["text"].shape) == ((3, 80, 100), (3, 6))
    assert batch["sound"][:, 0].sum(axis=1).tolist() == [60, 70, 100]
    assert first(source.bucket({100: 3}, too_long="skip", **options)).valid.tolist() == [1, 1, 0]


@pytest.mark.parametrize(
    ("samples", "why", "keeping"),
    [
        ([np.ones((80, 60)), np.ones((80, 70))], "axis=-1", {"axis": 0}),
        ([np.ones((1, 60))] * 2, "axis=-1", {"axis": 0}),
        (
            [{"sound": np.ones(90), "text": [1, 2]}] * 2,
            "field='sound'",
            {"field": ["sound", "text"]},
        ),
    ],
)
def test_bucket_warns_where_its_defaults_are_a_trap(samples, why, keeping):
    with pytest.warns(UserWarning, match=why):
        batch = first(fl.source(samples).bucket({100: 2}))
    np.testing.assert_equal(first(fl.source(samples).bucket({100: 2}, **keeping)), batch)


@pytest.mark.parametrize("lengths", [None, True])
def test_documents_that_are_too_long_are_counted(lengths):
    documents = fl.source(Stored(100, 0, 10))
    for pipeline in (
        documents.pack(6, fields=["tokens"], too_long="skip", lengths=lengths),
        documents.bucket({6: 4}, too_long="skip", lengths=lengths),
    ):
        with fl.Loader(pipeline, 0) as loader:
            list(loader.iterate(pipeline.init(), epochs=1))
            assert loader.stats()["skipped"] == 30


def test_a_large_default_window_warns_with_a_size_that_does_not():
    page = b"." * 2**22
    with pytest.warns(UserWarning, match=r"256 samples takes about 1,074 MB.*window=16 to filter"):
        first(numbers(256).map(lambda _: page).filter(len))
    first(numbers(256).map(lambda _: page).filter(len, window=16))
    parts = {str(n): numbers(32).map(lambda _: page).filter(len) for n in range(9)}
    with warnings.catch_warnings(record=True, action="always") as caught:
        first(fl.mix(parts, dict.fromkeys(parts, 1)))
    assert "9 parts or lanes hold one each" in str(caught[0].message)


def hundreds(*starts):
    return fl.stream(starts, lambda at: range(at, at + 100))


@pytest.mark.parametrize(
    "below",
    [
        lambda p: p.filter(bool, window=4).shuffle(),
        lambda p: p.shuffle().shuffle(),
        lambda p: p.filter(bool).shuffle()[:40].filter(bool).shuffle().shuffle(),
        lambda p: fl.mix({"a": p, "b": hundreds(500)[:30]}, {"a": 1, "b": 1}).shuffle(),
    ],
)
def test_a_shuffle_reaches_a_slice_through_other_stages(below):
    own = [n for n in take(below(hundreds(100)[:20]), 60)[0] if n < 500][:20]
    assert own != sorted(own) == list(range(100, 120))
