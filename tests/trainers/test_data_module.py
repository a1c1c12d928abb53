"""Resumes from every checkpoint that a run can make, and compares with `pipeline.iterate`."""

import types

import lightning as L
import pytest

import functional_loader as fl
from functional_loader.lightning import DataModule
from tests.trainers.common import BUCKETED, PIPELINES, SEED, UNEVEN, records, rows_of
from tests.trainers.runs import Model, ValidatedModel, validated
from tests.trainers.with_lightning import fit

pytestmark = [pytest.mark.filterwarnings("ignore:::lightning")]

INDEXED, ENDLESS = PIPELINES["indexed"][0], PIPELINES["endless"][0]
NUMBERS = fl.source(range(7)).batch(4)
ONE_STEP = records(0, 3).filter(bool).batch(4)


class Estimating(Model):
    def configure_optimizers(self):
        self.estimate = self.trainer.estimated_stepping_batches  # It makes the loader early.
        return super().configure_optimizers()


@pytest.mark.parametrize(
    ("kind", "pipeline", "settings", "until"),
    [
        (Model, UNEVEN, {"max_epochs": 3}, {"epochs": 3}),
        (ValidatedModel, UNEVEN, {"max_epochs": 3}, {"epochs": 3}),
        (Estimating, UNEVEN, {"max_epochs": 3}, {"epochs": 3}),
        (Model, UNEVEN, {"max_steps": 7}, {"steps": 7}),
        (ValidatedModel, UNEVEN, {"max_steps": 7}, {"steps": 7}),
        (ValidatedModel, UNEVEN, {"max_steps": 7, "val_check_interval": 2}, {"steps": 7}),
        (Estimating, UNEVEN, {"max_steps": 7, "max_epochs": 9}, {"steps": 7}),
        (Model, ONE_STEP, {"max_steps": 4}, {"steps": 4}),
        (Model, BUCKETED, {"max_epochs": 2}, {"epochs": 2}),
        (ValidatedModel, INDEXED, {"max_epochs": 2}, {"epochs": 2}),
        (ValidatedModel, INDEXED, {"max_steps": 7}, {"steps": 7}),
        (Estimating, INDEXED, {"max_steps": 7, "max_epochs": 9}, {"steps": 7}),
        (ValidatedModel, ENDLESS, {"max_steps": 5, "val_check_interval": 2}, {"steps": 5}),
        (Model, ENDLESS, {"max_epochs": 2, "limit_train_batches": 2}, {"steps": 4}),
    ],
)
def test_it_trains_on_each_batch_once_and_resumes_from_anywhere(
    kind, pipeline, settings, until, tmp_path
):
    def data(seed):
        return DataModule(
            pipeline, NUMBERS if kind is ValidatedModel else None, seed=seed, workers=0
        )

    expected = rows_of(pipeline, **until)
    first = fit(kind(tmp_path), data(SEED), **settings)
    assert first.seen == expected
    assert len(first.saved) > len(expected)
    for path, done in first.saved.items():
        if done < len(expected):
            assert fit(kind(), data(99), path, **settings).seen == expected[done:], path.name


@pytest.mark.parametrize("kind", [Model, ValidatedModel, Estimating])
@pytest.mark.parametrize(
    ("pipeline", "settings"),
    [(UNEVEN, {"max_epochs": 3}), (UNEVEN, {"max_steps": 8}), (INDEXED, {"max_steps": 8})],
)
def test_a_run_that_is_stopped_after_every_step_loses_nothing(kind, pipeline, settings, tmp_path):
    class Stopping(kind):
        def on_train_batch_end(self, *args):
            self.trainer.should_stop = self.global_step < 7  # As max_time does.

    seen, checkpoint, settings = [], None, {"max_epochs": 9, **settings}
    for run in range(7):
        val = NUMBERS if kind is ValidatedModel else None
        data = DataModule(pipeline, val, seed=SEED, workers=0)
        model = fit(Stopping(tmp_path / str(run)), data, checkpoint, **settings)
        seen, checkpoint = seen + model.seen, [*model.saved][-1]
    assert seen == rows_of(pipeline, steps=8)


def test_a_second_fit_goes_on_and_a_new_trainer_begins_again():
    model, data = Model(), DataModule(UNEVEN, seed=SEED, workers=0)
    trainer = L.Trainer(max_epochs=1, logger=False, enable_checkpointing=False)
    trainer.fit(model, data)
    trainer.fit_loop.max_epochs = 3
    trainer.fit(model, data)
    assert model.seen == fit(Model(), data, max_epochs=3).seen == rows_of(UNEVEN, epochs=3)


def test_a_schedule_gets_a_number_of_steps_after_a_filter():
    assert fit(Estimating(), DataModule(UNEVEN, seed=SEED, workers=0), max_epochs=1).estimate == 3


def test_each_validation_has_each_record_once():
    data = DataModule(UNEVEN, NUMBERS.map(abs), workers=0, steps_per_epoch=1)
    model = fit(ValidatedModel(), data, max_epochs=2, num_sanity_val_steps=1)
    assert model.validated == [*range(4), *range(7), *range(7)]
    assert validated(fl.source(range(9)).filter(lambda n: n % 2).batch(3)) == ([1, 3, 5, 7], 16)


@pytest.mark.parametrize("pipeline", [INDEXED, ENDLESS])
def test_an_evaluation_that_would_miscount_is_refused(pipeline):
    with pytest.raises(fl.PipelineError, match="an evaluation"):
        DataModule(test=[NUMBERS, pipeline])


def test_deepspeed_finds_the_batch_size_in_every_stage():
    sizes = []

    class Asking(ValidatedModel):
        def setup(self, stage):
            strategy = types.SimpleNamespace(lightning_module=self)
            sizes.append(L.pytorch.strategies.DeepSpeedStrategy._auto_select_batch_size(strategy))

    fit(Asking(), DataModule(INDEXED, NUMBERS, workers=0), max_steps=1)
    for train in (INDEXED.shard(0, 2), None):
        L.Trainer(logger=False).validate(Asking(), DataModule(train, NUMBERS, workers=0))
    assert sizes == [4, 2, 1]


def test_a_version_that_lacks_a_private_part_is_refused(monkeypatch):
    loop = L.pytorch.loops.training_epoch_loop._TrainingEpochLoop
    monkeypatch.delattr(loop, "restarted_on_train_batch_end")
    with pytest.raises(fl.PipelineError, match=r"lightning .* has no .*restarted_on_train_batch"):
        fit(Model(), DataModule(INDEXED, workers=0), max_steps=1)
