import pytest
import torch

import functional_loader as fl
from tests.trainers.common import PIPELINES, odd_draw, records, stream
from tests.trainers.pasted import SaveLoader
from tests.trainers.with_transformers import train


@pytest.mark.parametrize(("pipeline", "options"), PIPELINES.values(), ids=PIPELINES)
@pytest.mark.parametrize("callbacks", [[], [SaveLoader]], ids=["skipping", "saving"])
@pytest.mark.parametrize(("accumulate", "done"), [(1, range(1, 9)), (2, [2, 3, 5, 6, 8])])
def test_every_checkpoint_leads_to_the_same_weights(
    pipeline, options, callbacks, accumulate, done, tmp_path
):
    settings = {"callbacks": callbacks, "gradient_accumulation_steps": accumulate}
    seen, weights = train(tmp_path, pipeline, options, **settings)
    assert seen == stream(pipeline, 9)
    for step, batches in enumerate(done, 1):
        rest, resumed = train(tmp_path, pipeline, options, step, **settings)
        assert rest == seen[batches:], step
        torch.testing.assert_close(resumed, weights, rtol=0, atol=0)


def test_an_endless_pipeline_resumes_under_max_steps_with_workers(tmp_path):
    pipeline = PIPELINES["endless"][0]
    train(tmp_path, pipeline, {}, max_steps=7)
    rest, _ = train(tmp_path, pipeline, {"workers": 1}, 4, max_steps=7)
    assert rest == stream(pipeline, 7)[4:]


def test_skipped_batches_are_not_read(tmp_path):
    read = []
    pipeline = records(0, 12).map(lambda sample: read.append(1) or sample).batch(4)
    train(tmp_path, pipeline, {})
    read.clear()
    train(tmp_path, pipeline, {}, 5)
    assert len(read) == 4 * 4


def test_the_callback_spares_the_windows_before_the_checkpoint(tmp_path):
    read = []
    pipeline = records(0, 60).filter(lambda s: read.append(1) or odd_draw(s), window=4).batch(2)
    options = {"steps_per_epoch": 3}
    train(tmp_path, pipeline, options, callbacks=[SaveLoader])
    whole = len(read)
    read.clear()
    train(tmp_path, pipeline, options, 8, [SaveLoader])
    assert 0 < len(read) <= whole / 2


def test_the_callback_notices_other_data(tmp_path):
    train(tmp_path, records(0, 12).batch(4), {}, callbacks=[SaveLoader])
    with pytest.raises(fl.StateMismatch):
        train(tmp_path, records(0, 13).batch(4, "drop"), {}, 2, [SaveLoader])


def test_skipping_is_refused_where_epochs_have_no_fixed_length(tmp_path):
    pipeline = PIPELINES["filtered"][0]
    train(tmp_path, pipeline, {}, max_steps=6)
    with pytest.raises(fl.PipelineError, match="steps_per_epoch="):
        train(tmp_path, pipeline, {}, 5, max_steps=6)
