"""The saved form of a dataset's DataLoader."""

import io
import json
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp

import functional_loader as fl
from functional_loader.torch import DataLoader
from tests.torch.dropin.material import Bookmarked, Noisy, take


def test_a_stored_state_gives_the_stored_batches():
    stored = json.loads(Path(__file__).with_name("stored_state.json").read_text())
    loader = DataLoader(Noisy(), 4, True)
    loader.load_state_dict(stored["state"])
    assert [take(loader), take(loader)] == stored["epochs"]


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("kind", [Noisy, Bookmarked])
def test_it_survives_torchs_checkpoints(kind, tmp_path):
    loader, first, second = (DataLoader(kind(), 4) for _ in range(3))
    batches, file = iter(loader), io.BytesIO()
    next(batches)
    torch.save(loader.state_dict(), file)
    dcp.save({"loader": loader}, checkpoint_id=tmp_path)
    first.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    dcp.load({"loader": second}, checkpoint_id=tmp_path)
    assert take(first) == take(second) == take(batches)


@pytest.mark.parametrize(
    ("change", "message"),
    [({"loader": "{}"}, "corrupt"), ({"own": []}, "corrupt"), ({"format": 2}, "newer")],
)
def test_a_corrupt_state_is_refused(change, message):
    loader = DataLoader(range(9), 2)
    take(loader, 2)
    with pytest.raises(fl.StateError, match=message):
        loader.load_state_dict({**loader.state_dict(), **change})
    with pytest.raises(fl.StateError, match="torchdata"):
        loader.load_state_dict({"_num_yielded": 2})
