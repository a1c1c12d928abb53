"""Each trainer on two gloo ranks, resumed on two and in this process alone."""

import pytest
from lightning.pytorch.strategies import DDPStrategy

from tests.torch.launch import on_ranks
from tests.trainers import with_accelerate, with_lightning, with_transformers
from tests.trainers.common import PIPELINES, stream
from tests.trainers.pasted import SaveLoader

pytestmark = [pytest.mark.filterwarnings("ignore:::lightning")]

NAMES = ["indexed", "filtered"]


def lightning(folder, name, checkpoint, count=1):
    pipeline, options = PIPELINES[name]
    model = with_lightning.Model(None if checkpoint else folder)
    path = checkpoint and folder / f"batch-{checkpoint}.ckpt"
    ranks = {"devices": count, "strategy": DDPStrategy()} if count > 1 else {}
    data = with_lightning.data(pipeline, **options)
    return with_lightning.fit(model, data, path, max_epochs=3, **ranks).seen


def transformers(folder, name, checkpoint, count=1):
    callbacks = [SaveLoader] if name == "filtered" else []
    return with_transformers.train(folder, *PIPELINES[name], checkpoint, callbacks)[0]


def accelerate(folder, name, checkpoint, count=1):
    return with_accelerate.train(folder, *PIPELINES[name], checkpoint)[0]


TRAINERS = {run.__name__: run for run in (transformers, accelerate, lightning)}


def two_ranks(rank, count, folder):
    return {
        f"{trainer}-{name}": [run(folder / f"{trainer}-{name}", name, c, count) for c in (None, 4)]
        for trainer, run in TRAINERS.items()
        for name in NAMES
    }


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("ranks")


@pytest.fixture(scope="module")
def ranks(folder):
    return on_ranks("tests.trainers.test_two_ranks", "two_ranks", folder)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("trainer", TRAINERS)
def test_two_ranks_share_each_batch_and_resume_as_two_or_as_one(trainer, name, ranks, folder):
    expected, key = stream(PIPELINES[name][0], 9), f"{trainer}-{name}"
    for rank, rows in zip(ranks, [slice(2), slice(2, 4)], strict=True):
        own = [batch[rows] for batch in expected]
        assert rank[key] == [own, own[4:]]
    assert TRAINERS[trainer](folder / key, name, 4) == expected[4:]
