"""The images workload in our other ways, each beside the plain one."""

import os
import tempfile
from functools import partial

from bench import slow_server
from bench.contenders import CORES, Contender, ours, touch
from bench.workloads.images import BATCH, cropped, from_folder

UNIT = "images"
FILES = ["images", "archives"]


def consume(batch):
    return touch(batch.get("jpg", batch))


def from_tar(paths):
    from functional_loader.sources import Tar

    return ours(cropped(Tar(paths), "jpg").batch(BATCH, "wrap"))


def from_slow_server(data):
    with slow_server.serving(data["archives"]) as address:
        yield from from_tar([f"{address}/{name}" for name in sorted(os.listdir(data["archives"]))])


def profiled(data):
    from functional_loader.sources import ImageFolder

    samples = cropped(ImageFolder(data["images"])).profile("samples")
    return ours(samples.batch(BATCH, "wrap").profile("batches"))


def on_ray(data):
    os.environ.update(RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0")
    import ray

    with tempfile.TemporaryDirectory() as folder:
        options = {"_node_ip_address": "127.0.0.1", "_temp_dir": folder, "include_dashboard": False}
        ray.init("local", num_cpus=CORES, object_store_memory=2**30, **options)
        try:
            yield from from_folder(data, executor="ray", workers=CORES)
        finally:
            ray.shutdown()


class Repeated:
    def __init__(self, source, length):
        self.source, self.length = source, length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.source[index % len(self.source)]


def of_length(data, length):
    from functional_loader.sources import ImageFolder

    return ours(cropped(Repeated(ImageFolder(data["images"]), length)).batch(BATCH))


CONTENDERS = [
    Contender("from a folder", "ours", from_folder),
    Contender("from tar", "ours", lambda data: from_tar(data["archives"])),
    Contender("from tar over HTTP, 30 ms a request", "ours", from_slow_server),
    Contender("with two profile stages", "ours", profiled),
    Contender("on threads", "ours", partial(from_folder, executor="thread")),
    Contender("on Ray", "ours", on_ray, isolated=True),
    Contender("10^6 records", "ours", partial(of_length, length=10**6)),
    Contender("10^10 records", "ours", partial(of_length, length=10**10)),
]
