"""Resumes from every checkpoint that a run can make, and compares with `pipeline.iterate`."""

import pytest

import functional_loader as fl
from functional_loader.lightning import DataModule
from functional_loader.torch import DataLoader
from tests.trainers.common import PIPELINES, SEED, UNEVEN, records, rows_of, stream
from tests.trainers.with_lightning import Model, ValidatedModel, data, fit

# Lightning's advice on its own settings, and its use of torch's internals.
pytestmark = [pytest.mark.filterwarnings("ignore:::lightning")]

each_pipeline = pytest.mark.parametrize(("pipeline", "options"), PIPELINES.values(), ids=PIPELINES)
INDEXED = PIPELINES["indexed"][0]


@each_pipeline
@pytest.mark.parametrize("settings", [{"max_epochs": 3}, {"max_steps": 9}], ids=str)
@pytest.mark.parametrize("validates", [False, True])
def test_the_data_module_resumes_from_anywhere(pipeline, options, settings, validates, tmp_path):
    model = ValidatedModel if validates else Model
    expected = stream(pipeline, 9)
    first = fit(model(tmp_path), data(pipeline, validates, **options), **settings)
    assert first.seen == expected
    assert len(first.saved) == (15 if validates else 12)
    for path, done in first.saved.items():
        if done < 9:
            resumed = fit(model(), data(pipeline, validates, 99, **options), path, **settings)
            assert resumed.seen == expected[done:], path.name


@each_pipeline
@pytest.mark.parametrize(
    ("settings", "kinds"), [({"max_epochs": 3}, ("batch", "epoch")), ({"max_steps": 9}, "batch")]
)
def test_a_bare_loader_resumes(pipeline, options, settings, kinds, tmp_path):
    def loader():
        return DataLoader(pipeline, seed=SEED, workers=0, **options)

    first = fit(Model(tmp_path), loader(), **settings)
    for path, done in first.saved.items():
        if done < 9 and path.name.startswith(kinds):
            resumed = fit(Model(), loader(), path, **settings)
            assert first.seen[:done] + resumed.seen == stream(pipeline, 9), path.name


def test_a_second_resume_with_workers_and_validation_in_mid_epoch(tmp_path):
    def run(checkpoint):
        model, settings = ValidatedModel(tmp_path), {"max_epochs": 3, "val_check_interval": 2}
        return fit(model, data(INDEXED, True, workers=1), checkpoint, **settings).seen

    expected = stream(INDEXED, 9)
    assert run(None) == expected
    assert run(tmp_path / "validation-2.ckpt") == expected[2:]
    assert run(tmp_path / "batch-2.ckpt") == expected[4:]  # Two steps into the second run.


def test_validation_is_whole_after_the_sanity_check():
    model = fit(ValidatedModel(), data(INDEXED, True), max_epochs=2)
    whole = [[0, 1], [2, 3], [4, 5], [6]]
    assert model.validated == whole[:2] + whole + whole


@pytest.mark.parametrize("settings", [{"max_epochs": 3}, {"max_steps": 6}], ids=str)
def test_a_limit_on_batches_still_gives_each_epoch_its_own_order(settings, tmp_path):
    settings = {**settings, "limit_train_batches": 2}
    first = fit(Model(tmp_path), data(INDEXED), **settings)
    assert first.seen == [batch for n, batch in enumerate(stream(INDEXED, 9)) if n % 3 < 2]
    for path, done in first.saved.items():
        if done < 6:
            assert fit(Model(), data(INDEXED), path, **settings).seen == first.seen[done:], (
                path.name
            )


@pytest.mark.filterwarnings("ignore:You passed in a `val_dataloader`")
@pytest.mark.parametrize("model", [Model, ValidatedModel])
@pytest.mark.parametrize(
    ("pipeline", "settings", "until"),
    [
        (UNEVEN, {"max_epochs": 3}, {"epochs": 3}),
        (UNEVEN, {"max_steps": 7}, {"steps": 7}),
        (PIPELINES["endless"][0], {"max_steps": 4}, {"steps": 4}),
    ],
)
def test_a_loader_without_len_resumes_from_anywhere(model, pipeline, settings, until, tmp_path):
    def run(folder, checkpoint=None):
        trained = model(folder)
        trained.val_dataloader = lambda: DataLoader(fl.source(range(2)).batch(2), workers=0)
        loader = DataLoader(pipeline, seed=SEED, workers=0)
        return fit(trained, loader, checkpoint, **settings)

    first, expected = run(tmp_path), rows_of(pipeline, **until)
    assert first.seen == expected
    refused = []
    for path, done in first.saved.items():
        if done < len(expected):
            try:
                seen = run(None, path).seen
            except fl.PipelineError as error:
                refused.append((path.name, str(error)))
                data = DataModule(pipeline, fl.source(range(2)).batch(2), seed=SEED, workers=0)
                seen = fit(model(), data, path, **settings).seen
            assert seen == expected[done:], path.name
    assert all(name.startswith("epoch") and "DataModule" in why for name, why in refused)


def test_a_loader_whose_len_varies_is_refused_at_the_start():
    pipeline = records(0, 11).batch(4, "wrap")
    with pytest.raises(fl.PipelineError, match="steps_per_epoch="):
        fit(Model(), DataLoader(pipeline, seed=SEED, workers=0), max_epochs=4)
    loader = DataLoader(pipeline, seed=SEED, workers=0, steps_per_epoch=3)
    assert fit(Model(), loader, max_epochs=4).seen == stream(pipeline, 12)
