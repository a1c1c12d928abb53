"""Runs a function in real ranks, which meet through a file and talk over loopback."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).parents[2]

RANK = """
import importlib, json, os, pathlib, sys
import torch.distributed as dist

module, name, folder = sys.argv[1], sys.argv[2], pathlib.Path(sys.argv[3])
rank, count = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
dist.init_process_group(sys.argv[4], (folder / "meet").as_uri(), rank=rank, world_size=count)
result = getattr(importlib.import_module(module), name)(rank, count, folder)
(folder / f"{rank}.json").write_text(json.dumps(result))
if dist.is_initialized():
    dist.barrier()
    dist.destroy_process_group()
"""


def on_ranks(module, name, folder, count=2, backend="gloo"):
    """What `module.name(rank, count, folder)` returns in each rank."""
    shared = {
        "WORLD_SIZE": str(count),
        "LOCAL_WORLD_SIZE": str(count),
        "MASTER_ADDR": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "NCCL_SOCKET_IFNAME": "lo",
        "NCCL_NET": "Socket",
        "OMP_NUM_THREADS": "1",
    }
    ranks = []
    try:
        for rank in range(count):
            env = {**os.environ, **shared, "RANK": str(rank), "LOCAL_RANK": str(rank)}
            env["NCCL_HOSTID"] = f"rank{rank}"  # NCCL lets only different hosts share a GPU.
            command = [sys.executable, "-c", RANK, module, name, str(folder), backend]
            with open(folder / f"{rank}.log", "w") as log:
                ranks.append(subprocess.Popen(command, cwd=ROOT, env=env, stdout=log, stderr=log))
        deadline = time.monotonic() + 280
        while time.monotonic() < deadline:
            codes = [process.poll() for process in ranks]
            if any(codes) or None not in codes:
                break
            time.sleep(0.1)
    finally:
        for process in ranks:
            process.kill()
            process.wait()
    logs = "\n".join((folder / f"{rank}.log").read_text()[-4000:] for rank in range(count))
    assert codes == [0] * count, logs
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(count)]
