import accelerate
import pytest

from functional_loader.accelerate import prepare_loader
from tests.trainers.common import BUCKETED, SEED, UNEVEN, records, rows_of
from tests.trainers.runs import accelerated, gathered


def test_every_checkpoint_resumes(tmp_path):
    seen = accelerated(tmp_path, UNEVEN, 8)
    assert seen == rows_of(UNEVEN, epochs=3)
    for done in range(1, 8):
        assert accelerated(tmp_path, UNEVEN, 8 - done, done) == seen[done:]


def test_epochs_have_their_own_lengths_and_end_an_accumulation():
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
