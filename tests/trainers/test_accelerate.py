import accelerate
import pytest
import torch

from functional_loader.torch import DataLoader
from tests.trainers.common import PIPELINES, SEED, stream
from tests.trainers.with_accelerate import train

each_pipeline = pytest.mark.parametrize(("pipeline", "options"), PIPELINES.values(), ids=PIPELINES)


@each_pipeline
@pytest.mark.parametrize("also_skips", [False, True])
def test_every_checkpoint_leads_to_the_same_weights(pipeline, options, also_skips, tmp_path):
    seen, weights = train(tmp_path, pipeline, options)
    assert seen == stream(pipeline, 9)
    for done in range(1, 9):
        rest, resumed = train(tmp_path, pipeline, options, done, done % 3 if also_skips else 0)
        assert rest == seen[done:], done
        torch.testing.assert_close(resumed, weights, rtol=0, atol=0)


@each_pipeline
@pytest.mark.parametrize("count", [0, 1, 2])
def test_skip_first_batches_needs_no_saved_state(pipeline, options, count):
    loader = DataLoader(pipeline, seed=SEED, workers=0, **options)
    loader.set_epoch(1)
    rest = accelerate.skip_first_batches(loader, count)
    assert len(rest) == 3 - count
    found = [batch["input_ids"].tolist() for batch in [*rest, *loader]]
    assert found == stream(pipeline, 9)[3 + count :]
