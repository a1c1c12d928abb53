"""Each integration on two gloo ranks, beside the same run in this process alone."""

import pytest
import transformers

import functional_loader as fl
from tests.torch.launch import on_ranks
from tests.trainers import runs, with_trl
from tests.trainers.common import BUCKETED, MIXED, PACKED, UNEVEN, records, rows_of, with_lanes

pytestmark = [pytest.mark.filterwarnings("ignore:::lightning")]

EXCLUDED = records(0, 8).batch(4, "pad").exclude([("source", n) for n in (0, 2, 3)])
CLASSES = records(0, 7).map(lambda row: {**row, "labels": row["labels"][1] % 2}).batch(4)


def classify(folder, checkpoint=None):
    model = runs.gpt2(kind=transformers.GPT2ForSequenceClassification)
    model.accepts_loss_kwargs = False  # Its loss is a mean over its own rows.
    return runs.hugging_face(folder, CLASSES, checkpoint, model)[1]


def prefer(folder, count, checkpoint=None):
    trainer = with_trl.dpo(folder, with_trl.pairs(count))
    weights, found = runs.train(trainer, checkpoint)[1], trainer.evaluate()
    return [*weights, found["eval_loss"], found["eval_rewards/margins"]]


# Their short batches leave the second rank with fewer rows, or with none.
WEIGHTS = {
    "filter": lambda folder, at=None: runs.hugging_face(folder, UNEVEN, at)[1],
    "accumulated buckets": lambda folder, at=None: runs.hugging_face(
        folder, BUCKETED, at, gradient_accumulation_steps=2
    )[1],
    "mixed batches": lambda folder, at=None: runs.hugging_face(folder, MIXED, at)[1],
    "excluded": lambda folder, at=None: runs.hugging_face(folder, EXCLUDED, at)[1],
    "classes": classify,
    "sft": lambda folder, at=None: runs.train(with_trl.sft(folder, PACKED), at)[1],
    "dpo, fewer": lambda folder, at=None: prefer(folder, 7, at),
    "dpo, none": lambda folder, at=None: prefer(folder, 5, at),
}
EVALUATED = {
    "buckets": BUCKETED,
    "filter": UNEVEN,
    "excluded": EXCLUDED,
    "one row": records(0, 1).batch(4),
}
DROPPING = records(0, 20).filter(lambda sample: sample["input_ids"][1] % 3).batch(4, "drop")


def batches(trainer, name, folder, checkpoint=None, count=1):
    """Of six steps in all."""
    pipeline, folder = PIPELINES[name](), folder / f"{trainer}-{name}"
    if trainer == "accelerate":
        return runs.accelerated(folder, pipeline, 6 - (checkpoint or 0), checkpoint)
    if trainer == "lightning":
        return runs.lightning(folder, pipeline, checkpoint, count, max_steps=6)
    return runs.hugging_face(folder, pipeline, checkpoint, max_steps=6)[0]


PIPELINES = {"filter": lambda: DROPPING, "lanes": with_lanes}
TRAINERS = ["transformers", "accelerate", "lightning"]


def two_ranks(rank, count, folder):
    found = {name: run(folder / name) for name, run in WEIGHTS.items()}
    for name, pipeline in EVALUATED.items():
        found[f"evaluated {name}"] = runs.evaluated(folder, pipeline)
        found[f"gathered {name}"] = runs.gathered(pipeline)
    for trainer in TRAINERS:
        for name in PIPELINES:
            both = [batches(trainer, name, folder, at, count) for at in (None, 4)]
            found[f"{trainer} {name}"] = both
    for size in (5, 7):
        found[f"validated {size}"] = runs.validated(fl.source(range(size)).batch(4), count)
    with pytest.raises(fl.PipelineError, match="leaves some of the 2 ranks without a batch"):
        runs.validated(fl.source(range(2)).batch(4), count)
    return found


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("ranks")


@pytest.fixture(scope="module")
def ranks(folder):
    return on_ranks("tests.trainers.test_several_ranks", "two_ranks", folder)


@pytest.mark.parametrize("name", WEIGHTS)
def test_two_ranks_learn_what_one_process_does_and_it_can_take_over(name, ranks, folder, tmp_path):
    expected = pytest.approx(WEIGHTS[name](tmp_path), abs=2e-5)
    assert ranks[0][name] == ranks[1][name] == expected
    assert WEIGHTS[name](folder / name, 4) == expected


@pytest.mark.parametrize("name", PIPELINES)
@pytest.mark.parametrize("trainer", TRAINERS)
def test_two_ranks_share_each_batch_and_resume_as_two_or_as_one(trainer, name, ranks, folder):
    expected = rows_of(PIPELINES[name](), steps=6)
    for rank, rows in zip(ranks, [slice(2), slice(2, 4)], strict=True):
        own = [batch[rows] for batch in expected]
        assert rank[f"{trainer} {name}"] == [own, own[4:]]
    assert batches(trainer, name, folder, 4) == expected[4:]


@pytest.mark.parametrize("name", EVALUATED)
def test_two_ranks_evaluate_what_one_process_does(name, ranks, tmp_path):
    loss, first, count = runs.evaluated(tmp_path, EVALUATED[name])
    for rank in ranks:
        assert rank[f"evaluated {name}"] == [pytest.approx(loss), first, count]
        assert rank[f"gathered {name}"] == list(runs.gathered(EVALUATED[name]))


@pytest.mark.parametrize("size", [5, 7])
def test_lightning_validates_each_record_once(size, ranks):
    (first, total), (second, _) = (rank[f"validated {size}"] for rank in ranks)
    assert (sorted(first + second), total) == (list(range(size)), sum(range(size)))
