import gc
from types import SimpleNamespace

import accelerate
import pytest

import functional_loader as fl
from functional_loader.accelerate import prepare_loader
from tests.trainers.common import BUCKETED, SEED, UNEVEN, records, rows_of
from tests.trainers.runs import accelerated, gathered


def test_every_checkpoint_resumes(tmp_path):
    seen = accelerated(tmp_path, UNEVEN, 8)
    assert seen == rows_of(UNEVEN, epochs=3)
    for done in range(1, 8):
        assert accelerated(tmp_path, UNEVEN, 8 - done, done) == seen[done:]


def test_epochs_have_their_own_lengths_and_end_an_accumulation():
    gc.collect()  # An earlier test's traceback may hold an iterator, whose epoch is still active.
    accelerator, epochs = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=2), []
    loader = prepare_loader(accelerator, UNEVEN, seed=SEED, workers=0)
    evaluation = prepare_loader(accelerator, BUCKETED, evaluation=True, workers=0)
    for _ in range(3):
        epochs.append([len(loader)])
        for _ in loader:
            next(iter(evaluation))
            with accelerator.accumulate():
                epochs[-1].append(accelerator.sync_gradients)
    assert epochs == [[3, False, True, True], [2, False, True], [3, False, True, True]]
    assert not accelerator.gradient_state.in_dataloader


def test_a_call_of_skip_first_batches_can_stay():
    accelerator = accelerate.Accelerator(cpu=True)
    loader = prepare_loader(accelerator, UNEVEN, seed=SEED, workers=0)
    loader.load_state_dict(UNEVEN.skip(UNEVEN.init(SEED), 1))
    rest = [batch["input_ids"].tolist() for batch in accelerator.skip_first_batches(loader, 1)]
    assert rest == rows_of(UNEVEN, epochs=1)[1:]


@pytest.mark.parametrize("pipeline", [BUCKETED, records(0, 11).batch(4, "pad")])
def test_gathered_metrics_have_each_record_once(pipeline):
    tensors, objects = gathered(pipeline)
    assert sorted(tensors) == sorted(objects) == list(range(11))


def parallel(monkeypatch, **sizes):
    """The second of four processes, with these sizes of parallel groups."""
    accelerator = accelerate.Accelerator(cpu=True)
    facts = {"parallelism_config": SimpleNamespace(**sizes), "process_index": 1, "num_processes": 4}
    for name, value in facts.items():
        monkeypatch.setattr(accelerate.Accelerator, name, value, raising=False)
    monkeypatch.delitem(vars(accelerator), "parallelism_config", raising=False)
    return accelerator


def test_under_sequence_parallelism_every_rank_gets_rows_of_its_own(monkeypatch):
    accelerator, pipeline = parallel(monkeypatch, sp_size=2), fl.source(range(8)).batch(4)
    assert [rows.tolist() for rows in prepare_loader(accelerator, pipeline)] == [[1], [5]]
    with pytest.raises(fl.PipelineError, match="Leave out shard"):
        prepare_loader(accelerator, pipeline.shard(0, 2))


def test_packed_rows_are_refused_under_context_parallelism(monkeypatch):
    accelerator = parallel(monkeypatch, cp_size=2)
    rows = fl.source([[1, 2]] * 4).pack(4).batch(2, "drop").shard(0, 2).map(fl.causal_lm)
    with pytest.raises(fl.PipelineError, match="check_packing=False"):
        next(iter(prepare_loader(accelerator, rows, workers=0)))
    assert len(list(prepare_loader(accelerator, rows, check_packing=False, workers=0))) == 1


def test_a_version_that_lacks_a_private_hook_is_refused(monkeypatch):
    monkeypatch.delattr(accelerate.state.GradientState, "_add_dataloader")
    with pytest.raises(fl.PipelineError, match=r"accelerate .* has no .*_add_dataloader"):
        prepare_loader(accelerate.Accelerator(cpu=True), UNEVEN, workers=0)
