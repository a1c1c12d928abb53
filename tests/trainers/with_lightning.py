import lightning as L
import torch

import functional_loader as fl
from functional_loader.torch import DataLoader
from tests.trainers.common import SEED
from tests.trainers.pasted import Data


class Model(L.LightningModule):
    """Notes its batches and, given a folder, saves wherever `ModelCheckpoint` could."""

    def __init__(self, folder=None):
        super().__init__()
        self.table = torch.nn.Embedding(64, 1)
        self.folder, self.seen, self.validated, self.saved = folder, [], [], {}

    def training_step(self, batch):
        self.seen.append(batch["input_ids"].tolist())
        return self.table(batch["input_ids"]).mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)

    def save(self, when):
        if self.folder and not self.trainer.sanity_checking:
            path = self.folder / f"{when}-{len(self.seen)}.ckpt"
            self.trainer.save_checkpoint(path)
            self.saved[path] = len(self.seen)

    def on_train_batch_end(self, *args):
        self.save("batch")

    def on_validation_end(self):
        self.save("validation")

    def on_train_epoch_end(self):
        self.save("epoch")


class ValidatedModel(Model):
    def validation_step(self, batch):
        self.validated.append(batch.tolist())


class ValidatedData(Data):
    def val_dataloader(self):
        return DataLoader(fl.source(range(7)).batch(2), workers=0)


def fit(model, data, checkpoint=None, **settings):
    quiet = dict.fromkeys(
        ["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False
    )
    settings.setdefault("accelerator", "cpu")
    L.Trainer(**quiet, **settings).fit(model, data, ckpt_path=checkpoint)
    return model


def data(pipeline, validates=False, seed=SEED, workers=0, **options):
    return (ValidatedData if validates else Data)(pipeline, seed=seed, workers=workers, **options)
