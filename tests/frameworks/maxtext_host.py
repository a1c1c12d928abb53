"""One process of a run of the MaxText example. It notes each batch that the trainer takes."""

import json
import os
import runpy
import socket
import sys
from pathlib import Path

import jax

from tests.frameworks.corpus import EXAMPLES
from tests.jax.host import join, whole


def check_isolated():
    """MaxText signals other programs' processes, and looks for Google's servers."""
    has_only_loopback = [name for _, name in socket.if_nameindex()] == ["lo"]
    is_under_pytest = os.getppid() == 1 and b"pytest" in Path("/proc/1/cmdline").read_bytes()
    if not (has_only_loopback and is_under_pytest):
        sys.exit("MaxText needs network and PID namespaces of its own. Run `nox -s maxtext`.")


if __name__ == "__main__":
    check_isolated()
    port, index, count = map(int, sys.argv[1:4])
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 2 // count)
    if count > 1:
        join(port, index, count)
    example = runpy.run_path(str(EXAMPLES / "train_maxtext.py"))
    from maxtext.common.data_loader import DataLoader

    load, seen = DataLoader.load_next_batch, []

    def noting(*arguments, **options):
        batch = load(*arguments, **options)
        seen.append(whole(batch))
        return batch

    DataLoader.load_next_batch = noting
    example["main"](["train_maxtext.py", *sys.argv[4:]])
    Path(f"batches-{index}.json").write_text(json.dumps(seen))
