"""`functional_loader.transformers.Trainer` and TRL's, in one process."""

import sys

import datasets
import pytest
import torch
import transformers
import trl

import functional_loader as fl
from functional_loader.transformers import Trainer
from tests.trainers import with_transformers, with_trl
from tests.trainers.common import (
    BUCKETED,
    GROUPED,
    MIXED,
    PACKED,
    PIPELINES,
    UNEVEN,
    records,
    rows_of,
)
from tests.trainers.pasted import SaveLoader
from tests.trainers.runs import INLINE, arguments, evaluated, gpt2, hugging_face, train

ENDLESS = PIPELINES["endless"][0]


@pytest.mark.parametrize(
    ("pipeline", "settings", "until", "done"),
    [
        (UNEVEN, {}, {"epochs": 3}, range(1, 8)),
        (UNEVEN, {"gradient_accumulation_steps": 2}, {"epochs": 3}, [2, 3, 5, 7]),
        (UNEVEN, {"max_steps": 7}, {"steps": 7}, range(1, 7)),
        (UNEVEN, {"num_train_epochs": 1.5}, {"steps": 4}, [1]),
        (PACKED, {"num_train_epochs": 2}, {"epochs": 2}, [1, 2, 3, 4]),
        (BUCKETED, {"num_train_epochs": 2}, {"epochs": 2}, [1, 2, 3, 4, 5]),
        (GROUPED, {"num_train_epochs": 1}, {"epochs": 1}, [1]),
        (MIXED, {"num_train_epochs": 2}, {"epochs": 2}, [1, 2]),
        (records(0, 6).batch(4), {}, {"epochs": 3}, [1, 2, 3]),
        (ENDLESS, {"max_steps": 3}, {"steps": 3}, [1, 2]),
        (ENDLESS, {"options": {"steps_per_epoch": 2}}, {"steps": 6}, [1, 2, 3]),
    ],
)
def test_it_trains_on_each_batch_once_and_resumes_to_the_same_weights(
    pipeline, settings, until, done, tmp_path
):
    seen, weights = hugging_face(tmp_path, pipeline, model=gpt2(0.1), **settings)
    assert seen == rows_of(pipeline, **until)
    for step, batches in enumerate(done, 1):
        resumed = hugging_face(tmp_path, pipeline, step, gpt2(0.1), **settings)
        assert resumed == (seen[batches:], weights), step


def test_the_schedule_and_the_epochs_end_with_the_data(tmp_path):
    args = arguments(tmp_path, save_strategy="epoch", eval_strategy="epoch")
    evaluations = {"a": UNEVEN, "b": BUCKETED}
    trainer = Trainer(gpt2(), args, None, UNEVEN, evaluations, loader_options={"workers": 1})
    assert train(trainer)[0] == rows_of(UNEVEN, epochs=3)
    assert (trainer.state.max_steps, trainer.lr_scheduler.get_last_lr()[0]) == (8, 0)
    logs = [
        (log["step"], log["epoch"]) for log in trainer.state.log_history if "eval_b_loss" in log
    ]
    assert logs == [(3, 1), (5, 2), (8, 3)]


def test_workers_do_not_import_the_trainers_libraries():
    pipeline = fl.source([0]).map(lambda _: fl.Padded and "torch" in sys.modules)
    with fl.Loader(pipeline, workers=1) as loader:
        assert not loader.step(pipeline.init())[0]


def test_max_steps_spares_the_count(tmp_path):
    read = []
    pipeline = records(0, 60).filter(lambda sample: read.append(1) or True, window=4).batch(2)
    hugging_face(tmp_path, pipeline, max_steps=2)
    assert len(read) <= 12


def test_a_checkpoint_within_an_update_keeps_that_updates_batches(tmp_path):
    class OnSignal(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, args, state, control, **_):
            if state.global_step == 1:
                trainer._save_checkpoint(trainer.model, None)  # As enable_jit_checkpoint does.

    args = arguments(tmp_path, save_strategy="no")
    trainer = Trainer(gpt2(), args, None, UNEVEN, callbacks=[OnSignal], loader_options=INLINE)
    seen, _ = train(trainer)
    assert hugging_face(tmp_path, UNEVEN, 1)[0] == seen[1:]


@pytest.mark.parametrize("callbacks", [[], [SaveLoader]])
def test_it_resumes_a_run_of_the_pasted_trainer(callbacks, tmp_path):
    pipeline = PIPELINES["indexed"][0]
    seen, _ = with_transformers.train(tmp_path, pipeline, {}, callbacks=callbacks, optim="sgd")
    model = transformers.GPT2LMHeadModel.from_pretrained(tmp_path / "checkpoint-4")
    assert hugging_face(tmp_path, pipeline, 4, model)[0] == seen[4:]


def test_other_data_is_noticed_at_a_resume(tmp_path):
    hugging_face(tmp_path, records(0, 8).batch(4), max_steps=1)
    with pytest.raises(fl.StateMismatch):
        hugging_face(tmp_path, records(0, 9).batch(4), 1)


@pytest.mark.parametrize("remainder", ["keep", "pad"])
def test_an_evaluation_is_that_of_the_plain_trainer(remainder, tmp_path):
    samples = [{"input_ids": [n, n + 1, 2 * n], "labels": [n, n + 1, 2 * n]} for n in range(7)]
    args = arguments(tmp_path, per_device_eval_batch_size=3)
    expected = transformers.Trainer(gpt2(), args).evaluate(samples)["eval_loss"]
    rows = fl.source(samples).map(lambda sample: {k: torch.tensor(v) for k, v in sample.items()})
    found = evaluated(tmp_path, rows.batch(3, remainder))
    assert found == (pytest.approx(expected), list(range(7)), 7)


def test_buckets_are_evaluated_without_their_filler(tmp_path):
    _, first, count = evaluated(tmp_path, BUCKETED)
    assert (sorted(first), count) == (list(range(11)), 11)


def test_metrics_by_batch_are_told_of_the_last(tmp_path):
    calls = []

    def metrics(found, compute_result):
        calls.append((len(found.predictions), compute_result))
        return {}

    args = arguments(tmp_path, batch_eval_metrics=True)
    trainer = Trainer(gpt2(), args, compute_metrics=metrics, loader_options=INLINE)
    trainer.evaluate(records(0, 6).batch(4, "pad"))
    assert calls == [(4, False), (2, True)]


def test_a_dataset_may_stand_beside_a_pipeline(tmp_path):
    dataset = datasets.Dataset.from_dict({"input_ids": [[1, 2]] * 3, "labels": [[1, 2]] * 3})
    args = arguments(tmp_path, num_train_epochs=1)
    trainer = Trainer(gpt2(), args, None, dataset, UNEVEN, loader_options=INLINE)
    assert train(trainer)[0] == [[[1, 2]] * 3]
    assert trainer.evaluate()["eval_loss"] != trainer.evaluate(dataset)["eval_loss"]


@pytest.mark.parametrize(
    ("pipeline", "advice"),
    [
        (records(0, 8), r"Add .batch\(size\)"),
        (ENDLESS, "Set max_steps"),
        (records(0, 8).partition(0, 2).batch(2), "Leave out partition"),
        (fl.source(range(8)).batch(2), "needs a dict"),
    ],
)
def test_what_cannot_be_trained_on_is_refused(pipeline, advice, tmp_path):
    with pytest.raises(fl.PipelineError, match=advice):
        hugging_face(tmp_path, pipeline)


@pytest.mark.parametrize("pipeline", [records(0, 7).batch(4, r) for r in ("drop", "wrap")])
def test_an_evaluation_that_would_miscount_is_refused(pipeline, tmp_path):
    with pytest.raises(fl.PipelineError, match='Use remainder="pad"'):
        evaluated(tmp_path, pipeline)


def test_settings_that_would_do_nothing_are_refused(tmp_path):
    with pytest.raises(fl.PipelineError, match="collate=collator"):
        Trainer(gpt2(), arguments(tmp_path), with_trl.COLLATOR, UNEVEN)
    with pytest.raises(fl.PipelineError, match="loss_mask"):
        with_trl.sft(tmp_path, PACKED, assistant_only_loss=True)


@pytest.mark.parametrize(
    "sample", [{"messages": [{"role": "user", "content": "1"}]}, {"input_ids": [1, 2, 3]}]
)
def test_trls_fine_tuning_says_how_to_prepare_batches_without_labels(sample, tmp_path):
    trainer = with_trl.sft(tmp_path, fl.source([sample] * 4).batch(2))
    with pytest.raises(fl.PipelineError, match=r"the batch has \['\w+'\].*fl.causal_lm"):
        trainer.train()


def test_a_version_that_would_pass_over_an_override_is_refused(tmp_path, monkeypatch):
    monkeypatch.delattr(transformers.Trainer, "_run_epoch")
    with pytest.raises(fl.PipelineError, match="has no _run_epoch"):
        Trainer(gpt2(), arguments(tmp_path), train_dataset=UNEVEN)


def test_flash_attention_is_refused_packed_rows_without_their_edges(tmp_path):
    trainer = Trainer(gpt2(), arguments(tmp_path), train_dataset=PACKED, loader_options=INLINE)
    trainer.model.config._attn_implementation_internal = "flash_attention_2"
    with pytest.raises(fl.PipelineError, match="cu_seqlens=True"):
        trainer.train()


def test_trls_fine_tuning_learns_what_the_trainer_does_and_resumes(tmp_path):
    _, expected = hugging_face(tmp_path / "plain", PACKED)
    trainer = with_trl.sft(tmp_path, PACKED)
    seen, weights = train(trainer)
    assert (seen, weights) == (rows_of(PACKED, epochs=3), pytest.approx(expected, abs=1e-5))
    assert trainer.evaluate()["eval_loss"] == trainer.evaluate(PACKED)["eval_loss"]
    assert train(with_trl.sft(tmp_path, PACKED), 4) == (seen[4:], weights)


def test_trls_preference_training_learns_what_it_does_from_a_dataset_and_resumes(tmp_path):
    class Plain(trl.DPOTrainer):
        def _prepare_dataset(self, dataset, *_):
            return dataset

    args = arguments(tmp_path / "plain", trl.DPOConfig)
    dataset = datasets.Dataset.from_list(with_trl.PAIRS[:3])
    plain = Plain(gpt2(), gpt2(), args, None, dataset, processing_class=with_trl.tokenizer())
    pipeline = fl.source(with_trl.PAIRS[:3]).shuffle().batch(8, "pad", with_trl.COLLATOR)
    seen, weights = train(with_trl.dpo(tmp_path, pipeline))
    assert weights == pytest.approx(train(plain)[1], abs=1e-5)
    assert train(with_trl.dpo(tmp_path, pipeline), 1) == (seen[1:], weights)


def test_a_resume_may_exclude_records(tmp_path):
    pipeline = records(0, 12).batch(4, "pad")
    seen, _ = hugging_face(tmp_path, pipeline, num_train_epochs=1)
    fewer = pipeline.exclude([("source", seen[1][2][0])])
    rest, _ = hugging_face(tmp_path, fewer, 1, num_train_epochs=1)
    assert rest == [seen[1][:2] + seen[1][3:], seen[2]]
