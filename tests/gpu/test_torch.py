import os
import signal
import time

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pack_sequence

import functional_loader as fl
from functional_loader.torch import DataLoader, should_stop
from tests.gpu.common import LARGE, ORDER, ROWS, expected_rows
from tests.torch.launch import on_ranks
from tests.torch.test_example import (  # noqa: F401
    test_the_example_learns_and_a_stopped_run_ends_with_the_same_weights,
)


def keep_the_gpu_busy():
    torch.cuda._sleep(40_000_000)  # Clock cycles: about 20 ms.


def rows_of(extremes):
    assert all(torch.equal(least, most) for least, most in extremes)
    return [least.tolist() for least, _ in extremes]


@pytest.mark.parametrize("own_stream", [False, True])
@pytest.mark.parametrize("options", [{"device": "cuda"}, {"pin_memory": True}], ids=str)
def test_a_batch_that_is_dropped_before_the_gpu_reads_it_is_read_whole(options, own_stream):
    extremes, stream = [], torch.cuda.Stream() if own_stream else None
    with DataLoader(LARGE, workers=4, **options) as loader, torch.cuda.stream(stream):
        for batch in loader:
            assert batch["x"].is_cuda if "device" in options else batch["x"].is_pinned()
            keep_the_gpu_busy()
            extremes.append(batch["x"].to("cuda", non_blocking=True).aminmax(dim=1))
    torch.cuda.synchronize()
    assert rows_of(extremes) == expected_rows()


@pytest.mark.parametrize("workers", [0, 4])
def test_a_batch_is_whole_as_it_is_handed_over_and_stays_so(workers):
    with DataLoader(LARGE, workers=workers, device="cuda") as loader:
        taken = [(batch["x"].aminmax(dim=1), batch) for batch in loader]
    expected = expected_rows()
    assert rows_of([at_once for at_once, _ in taken]) == expected
    assert rows_of([batch["x"].aminmax(dim=1) for _, batch in taken]) == expected
    assert [b["name"] for _, b in taken] == [[f"r{n}" for n in rows] for rows in expected]


def test_the_state_is_that_of_the_batch_in_hand_although_the_next_is_on_the_gpu():
    with DataLoader(LARGE, workers=2, device="cuda") as loader:
        for taken, _ in enumerate(loader, 1):  # noqa: B007
            if loader._transfer._ahead:
                break
            time.sleep(0.1)
        saved = loader.state_dict()
    with DataLoader(LARGE, workers=1, device="cuda") as loader:
        loader.load_state_dict(saved)
        assert next(iter(loader))["x"][:, 0].tolist() == expected_rows()[taken]


def test_every_kind_of_field_arrives():
    def sample(n):
        half = torch.tensor([n], dtype=torch.bfloat16)
        return {"half": half, "token": np.uint16(n), "flag": n > 0, "empty": np.zeros(0)}

    def with_sequences(batch):
        return {**batch, "packed": pack_sequence([torch.ones(2), torch.ones(1)])}

    pipeline = fl.source(range(3)).map(sample).batch(4, "pad").map(with_sequences, field="data")
    with DataLoader(pipeline, workers=1, device="cuda") as loader:
        ((batch, valid),) = loader
    packed = batch.pop("packed")
    assert all(tensor.is_cuda for tensor in [valid, packed.data, *batch.values()])
    assert not packed.batch_sizes.is_cuda
    assert (batch["half"].dtype, batch["half"][:3, 0].tolist()) == (torch.bfloat16, [0, 1, 2])
    assert (batch["token"].dtype, batch["token"][:3].tolist()) == (torch.uint16, [0, 1, 2])
    assert valid.tolist() == [True, True, True, False]


def test_workers_see_the_gpu_only_when_asked_to():
    torch.zeros(1, device="cuda")
    pipeline = fl.source(range(1)).map(lambda _: torch.cuda.is_available()).batch(1)
    shown = {"CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES")}
    for env, expected in ({}, False), (shown, True):
        with fl.Loader(pipeline, workers=1, worker_env=env) as loader:
            assert loader.step(pipeline.init())[0].tolist() == [expected]


def until_signalled(rank, count, folder):
    rows, pipeline = [], ORDER.batch(ROWS).shard(rank, count)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1).cuda())
    with DataLoader(pipeline, workers=1, device="cuda") as loader, fl.Preemption() as stop:
        for batch in loader:
            model(batch[:, None].float()).sum().backward()
            rows.append(batch.tolist())
            if (rank, len(rows)) == (1, 5):
                signal.raise_signal(signal.SIGTERM)
            if should_stop(stop):
                break
    return rows


def test_nccl_ranks_share_the_batches_and_stop_on_the_same_step(tmp_path):
    first, second = on_ranks("tests.gpu.test_torch", "until_signalled", tmp_path, backend="nccl")
    assert [a + b for a, b in zip(first, second, strict=True)] == expected_rows()[:5]
