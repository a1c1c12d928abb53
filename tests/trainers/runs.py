"""Short runs through each integration, in one process or as one of several ranks."""

import accelerate
import lightning as L
import torch
import transformers
from lightning.pytorch.strategies import DDPStrategy

from functional_loader.accelerate import prepare_loader
from functional_loader.lightning import DataModule
from functional_loader.transformers import Trainer
from tests.trainers import with_lightning
from tests.trainers.common import SEED, real_rows

INLINE = {"workers": 0}


def gpt2(dropout=0.0, kind=transformers.GPT2LMHeadModel):
    transformers.set_seed(0)
    sizes = {"vocab_size": 64, "n_positions": 16, "n_embd": 8, "n_layer": 1, "n_head": 1}
    drops = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], dropout)
    tokens = {"bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 63}
    return kind(transformers.GPT2Config(**sizes, **drops, **tokens))


def arguments(folder, kind=transformers.TrainingArguments, **settings):
    quiet = {"report_to": [], "disable_tqdm": True, "use_cpu": True, "bf16": False}
    usual = {"optim": "sgd", "learning_rate": 0.5, "num_train_epochs": 3, "save_steps": 1}
    return kind(str(folder), seed=SEED, **quiet, **{**usual, **settings})


def train(trainer, checkpoint=None):
    """The batches that the model trained on, and its weights."""
    seen = []

    def note(model, _, kwargs):
        if model.training:
            seen.append(kwargs["input_ids"].tolist())

    trainer.model.register_forward_pre_hook(note, with_kwargs=True)
    if checkpoint:
        trainer.args.save_strategy = "no"
    trainer.train(checkpoint and f"{trainer.args.output_dir}/checkpoint-{checkpoint}")
    return seen, torch.cat([weight.flatten() for weight in trainer.model.parameters()]).tolist()


def hugging_face(folder, pipeline, checkpoint=None, model=None, options=None, **settings):
    args, options = arguments(folder, **settings), {**INLINE, **(options or {})}
    trainer = Trainer(model or gpt2(), args, train_dataset=pipeline, loader_options=options)
    return train(trainer, checkpoint)


def evaluated(folder, pipeline):
    """The Trainer's loss, the first token of each row that its metrics saw, and their number."""
    args = arguments(folder, include_for_metrics=["inputs"])

    def metrics(found):
        assert len(found.predictions) == len(found.label_ids) == len(found.inputs)
        return {"first": found.inputs[:, 0].tolist()}

    trainer = Trainer(gpt2(), args, compute_metrics=metrics, loader_options=INLINE)
    found = trainer.predict(pipeline)
    return found.metrics["test_loss"], found.metrics["test_first"], len(found.predictions)


class Model(with_lightning.Model):
    def training_step(self, batch):
        self.seen.append(real_rows(batch).tolist())
        return self.table.weight.mean()


class ValidatedModel(Model):
    def validation_step(self, batch):
        self.validated += batch.tolist()
        self.log("sum", batch.float().sum(), batch_size=len(batch), reduce_fx="sum", sync_dist=True)


def ranks(count):
    return {"devices": count, "strategy": DDPStrategy()} if count > 1 else {}


def lightning(folder, pipeline, checkpoint=None, count=1, **settings):
    model, data = Model(None if checkpoint else folder), DataModule(pipeline, seed=SEED, **INLINE)
    path = checkpoint and folder / f"batch-{checkpoint}.ckpt"
    return with_lightning.fit(model, data, path, **ranks(count), **settings).seen


def validated(pipeline, count=1):
    model = ValidatedModel()
    trainer = L.Trainer(accelerator="cpu", logger=False, enable_progress_bar=False, **ranks(count))
    (found,) = trainer.validate(model, DataModule(val=pipeline, **INLINE), verbose=False)
    return model.validated, found["sum"]


def accelerated(folder, pipeline, steps, checkpoint=None):
    """Only the first process saves, as many scripts have it."""
    accelerator, seen = accelerate.Accelerator(cpu=True), []
    with prepare_loader(accelerator, pipeline, seed=SEED, **INLINE) as loader:
        if checkpoint:
            accelerator.load_state(f"{folder}/{checkpoint}")
        while len(seen) < steps:
            for batch in loader:
                seen.append(batch["input_ids"].tolist())
                if not checkpoint and accelerator.is_main_process:
                    accelerator.save_state(f"{folder}/{len(seen)}")
                if len(seen) == steps:
                    break
    accelerator.wait_for_everyone()
    return seen


def gathered(pipeline):
    """The first token of each row, as `gather_for_metrics` gives it in a tensor and as objects."""
    accelerator, tensors, objects = accelerate.Accelerator(cpu=True), [], []
    for batch in prepare_loader(accelerator, pipeline, evaluation=True, **INLINE):
        first = (batch.data if isinstance(batch, tuple) else batch)["input_ids"][:, 0]
        tensors += accelerator.gather_for_metrics({"first": first})["first"].tolist()
        objects += accelerator.gather_for_metrics(first.tolist())
    return tensors, objects
