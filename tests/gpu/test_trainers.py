import pytest
import torch

from tests.trainers import with_accelerate, with_lightning, with_transformers
from tests.trainers.common import PIPELINES, stream

PIPELINE = PIPELINES["indexed"][0]
TRANSFERS = [{}, {"pin_memory": True}, {"device": "cuda", "workers": 1}]


@pytest.mark.parametrize("options", TRANSFERS, ids=str)
@pytest.mark.filterwarnings("ignore:::lightning")
def test_lightning_resumes(options, tmp_path):
    def fit(folder=None, checkpoint=None):
        model, data = with_lightning.Model(folder), with_lightning.data(PIPELINE, **options)
        return with_lightning.fit(model, data, checkpoint, accelerator="cuda", max_epochs=3).seen

    assert fit(tmp_path) == stream(PIPELINE, 9)
    assert fit(checkpoint=tmp_path / "batch-4.ckpt") == stream(PIPELINE, 9)[4:]


@pytest.mark.parametrize(
    ("train", "settings", "options"),
    [(with_transformers.train, {"use_cpu": False}, options) for options in TRANSFERS]
    + [(with_accelerate.train, {"cpu": False}, {"workers": count}) for count in (0, 1)],
)
def test_a_resume_leads_to_the_same_weights(train, settings, options, tmp_path):
    seen, weights = train(tmp_path, PIPELINE, options, **settings)
    rest, resumed = train(tmp_path, PIPELINE, options, 4, **settings)
    assert (seen, rest) == (stream(PIPELINE, 9), stream(PIPELINE, 9)[4:])
    assert all(tensor.is_cuda for tensor in weights.values())
    torch.testing.assert_close(resumed, weights)
