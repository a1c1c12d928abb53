"""A dataset's DataLoader under Lightning, which builds it anew and saves its state."""

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils import data

from functional_loader.torch import DataLoader
from tests.torch.dropin.material import Bookmarked, Noisy, plain, seed
from tests.torch.launch import on_ranks


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight, self.seen = torch.nn.Parameter(torch.ones(())), []

    def training_step(self, batch):
        self.seen.append([self.current_epoch, *plain(batch)])
        return torch.rand(()) * self.weight

    def predict_step(self, batch):
        return batch

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def trainer(**options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    return lightning.Trainer(accelerator="cpu", max_epochs=3, **quiet, **options)


def runs(make, folder, steps, saving, **options):
    """What a whole run trains on, and what runs do that resume after each of these steps."""
    seed(0)
    model = Model()
    saver = ModelCheckpoint(folder, "{step}", save_top_k=-1, **saving)
    trainer(callbacks=[saver], **options).fit(model, make())
    rests = []
    for step in steps:
        seed(0)
        resumed, path = Model(), folder / f"step={step}.ckpt"
        trainer(enable_checkpointing=False, **options).fit(resumed, make(), ckpt_path=path)
        rests.append(resumed.seen)
    return model.seen, rests


EACH_STEP = {"every_n_train_steps": 1}


def shuffled():
    return DataLoader(Noisy(), 6, True)


def distributed():
    return DataLoader(Noisy(), 3, sampler=data.DistributedSampler(Noisy(), 2, 0), num_workers=1)


CASES = {
    "in mid-epoch": (shuffled, [2, 4, 7], EACH_STEP, {}),
    "between epochs": (shuffled, [4, 8], {}, {}),
    "with set_epoch": (distributed, [6, 8], EACH_STEP, {}),
    "with set_epoch, between epochs": (distributed, [8], {}, {}),
    "with limited epochs": (shuffled, [3], {}, {"limit_train_batches": 3}),
    "without len": (lambda: DataLoader(Bookmarked(), 4), [1, 3, 4, 6], EACH_STEP, {}),
    "without len, between epochs": (lambda: DataLoader(Bookmarked(), 4), [4], {}, {}),
}


@pytest.mark.parametrize(("make", "steps", "saving", "options"), CASES.values(), ids=CASES)
def test_a_checkpoint_resumes_exactly(make, steps, saving, options, tmp_path):
    whole, rests = runs(make, tmp_path, steps, saving, **options)
    assert rests == [whole[step:] for step in steps]


def test_predicting_rebuilds_a_loader_from_a_hook():
    class Predicting(Model):
        def predict_dataloader(self):
            return DataLoader(range(5), batch_size=2, num_workers=1)

    assert plain(trainer(enable_checkpointing=False).predict(Predicting())) == [[0, 1], [2, 3], [4]]


def two_ranks(rank, count, folder):
    options = {"strategy": "ddp", "devices": count}
    return runs(lambda: DataLoader(Noisy(), 3, True), folder, [6], EACH_STEP, **options)


def test_two_ranks_get_a_distributed_sampler_and_resume(tmp_path):
    ranks = on_ranks("tests.dropin.test_lightning", "two_ranks", tmp_path)
    indices = [i for whole, _ in ranks for epoch, batch, _ in whole if epoch == 1 for i in batch]
    assert sorted(indices) == list(range(22))
    for whole, rests in ranks:
        assert rests == [whole[6:]]
