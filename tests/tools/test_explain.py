import numpy as np
import pytest

import functional_loader as fl
from tests.tools.material import LENGTHS, document, numbers


class Named:
    """Record n is a document of the token `first + n`."""

    lengths = LENGTHS

    def __init__(self, first):
        self.first, self.reads = first, 0

    def __len__(self):
        return 200

    def __getitem__(self, index):
        self.reads += 1
        return document(index) + self.first

    def record_name(self, index):
        return f"doc{self.first + index}"


def mixed(a, b, each=lambda part: part):
    return fl.mix({"a": each(fl.source(a).shuffle()), "b": each(fl.source(b))}, {"a": 2, "b": 1})


@pytest.mark.parametrize("split", [False, True])
@pytest.mark.parametrize("lengths", [None, True])
@pytest.mark.parametrize("inside", [False, True])
def test_explain_names_each_segment_through_mixes_and_packing(split, lengths, inside):
    def packed(part):
        return part.pack(16, split=split, lengths=lengths, window=32)

    a, b = Named(0), Named(1000)
    pipeline = (mixed(a, b, packed) if inside else packed(mixed(a, b))).batch(4).shard(1, 2)
    state = pipeline.skip(pipeline.init(1), 40)
    placed = pipeline.explain(state)
    assert (a.reads + b.reads == 0) == bool(lengths)
    batch, _ = pipeline.step(state)
    rows, starts = np.nonzero((batch["positions"] == 0) & (batch["segment_ids"] > 0))
    tokens = batch["tokens"][rows, starts].tolist()
    expected = [
        (r, "ab"[t // 1000], t % 1000, f"doc{t}") for r, t in zip(rows, tokens, strict=True)
    ]
    assert [record[:4] for record in placed] == expected


def test_step_1_250_000_is_explained_with_nothing_loaded():
    a, b = Named(0), Named(1000)
    pipeline = mixed(a, b).map(lambda tokens: tokens[0]).batch(8)
    state = pipeline.skip(pipeline.init(1), 1_250_000)
    names = [record.name for record in pipeline.explain(state)]
    assert a.reads == b.reads == 0
    assert names == [f"doc{token}" for token in pipeline.step(state)[0]]

    ordered = numbers(1001).batch(8, "wrap")
    first = ordered.explain(ordered.skip(ordered.init(), 1_250_000))[0]
    assert first.index == 1_250_000 * 8 % 1001


def test_a_notebook_shows_every_stage_as_text():
    part = numbers().map(abs, name="<script>")
    shown = fl.mix({"<img>": part}, {"<img>": 1}).batch(8)._repr_html_()
    assert "<script" not in shown and "<img" not in shown
    places = [shown.index(text) for text in ("&lt;img", "source", "&lt;script", "mix", "batch")]
    assert places == sorted(places)
