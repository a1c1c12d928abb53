"""128 tars of 560 JPEGs in a bucket that answers after 30 ms: the bytes alone, 64 a batch."""

import asyncio
import collections
import contextlib
import itertools
import json
import os
import random
import shutil
import tarfile
from functools import partial
from pathlib import Path

from bench import slow_server
from bench.contenders import CORES, Contender, ours
from bench.data import add, image_paths

BATCH, SHARDS, DISTINCT, RECORDS = 64, 128, 4, 560
UNIT = "records"
SECONDS, WARM_UP = 4, 2  # The bytes fetched for each record show if a run lived on its prefetch.
FILES = ["bucket_originals"]
PORT = 9000  # Each contender has a network of its own, so the port is free.
ADDRESS = f"http://127.0.0.1:{PORT}"
TARS = [f"tars/{number:03}.tar" for number in range(SHARDS)]
_ENVIRONMENT = {
    "AWS_ENDPOINT_URL": ADDRESS,
    "AWS_ACCESS_KEY_ID": "bench",
    "AWS_SECRET_ACCESS_KEY": "bench",
    "AWS_REGION": "us-east-1",
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "LITDATA_DISABLE_VERSION_CHECK": "1",
}


def consume(batch):
    return len(batch["jpg"]), len(batch["jpg"])


def counters():
    """What `bench.contend` reports for each record."""
    counts = slow_server.counts(ADDRESS)
    return {"requests": counts["requests"], "kB fetched": counts["bytes"] / 1000}


def write(images, folder: Path) -> Path:
    """A few tars, and the same records in litData's format. The bucket holds hard links to them."""
    os.environ["LITDATA_DISABLE_VERSION_CHECK"] = "1"
    from litdata.streaming.writer import BinaryWriter

    originals, bucket = folder / "originals", folder / "store" / "bench"
    for each in originals, bucket / "tars", bucket / "litdata":
        each.mkdir(parents=True)
    contents = (Path(path).read_bytes() for path in itertools.cycle(image_paths(images)))
    writer = BinaryWriter(str(originals), chunk_size=RECORDS)
    for number in range(DISTINCT):
        with tarfile.open(originals / f"{number}.tar", "w", format=tarfile.USTAR_FORMAT) as archive:
            for key in range(number * RECORDS, (number + 1) * RECORDS):
                content = next(contents)
                add(archive, f"{key}.cls", b"%d" % key)
                add(archive, f"{key}.jpg", content)
                writer.add_item(key, {"jpg": content, "cls": key})
    writer.done()
    writer.merge()

    index = json.loads((originals / "index.json").read_text())
    chunks = []
    for number, tar in enumerate(TARS):
        os.link(originals / f"{number % DISTINCT}.tar", bucket / tar)
        chunk = index["chunks"][number % DISTINCT]
        chunks.append({**chunk, "filename": f"chunk-0-{number}.bin"})
        os.link(originals / chunk["filename"], bucket / "litdata" / chunks[-1]["filename"])
    (bucket / "litdata" / "index.json").write_text(json.dumps({**index, "chunks": chunks}))
    return folder


def served(batches):
    """A contender's `batches`, with the server running and no other store configured."""

    def run(data):
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            del os.environ[name]
        os.environ.update(_ENVIRONMENT)
        with slow_server.serving(Path(data["bucket"], "store"), PORT):
            yield from batches(data)

    return run


def records(how):
    """Our pipeline up to the shuffled records."""
    import functional_loader as fl
    from functional_loader.sources import Tar, read_tar

    if how == "stream":
        return fl.stream("s3://bench/tars/", read_tar).shuffle()
    if how == "mix":
        urls = [f"s3://bench/{tar}" for tar in TARS]
        parts = {str(n): fl.source(Tar(urls[n::32])).shuffle() for n in range(32)}
        return fl.mix(parts, dict.fromkeys(parts, 1))
    return fl.source(Tar("s3://bench/tars/")).shuffle(blocks=8 if how == "blocks" else None)


def with_ours(data, how):
    return ours(records(how).batch(BATCH, "wrap"))


def as_columns(samples):
    return {field: [sample[field] for sample in samples] for field in ("jpg", "cls")}


def with_webdataset(data, workers, transform=None, collate=as_columns):
    import webdataset
    from torch.utils.data import DataLoader

    urls = [f"{ADDRESS}/bench/{tar}" for tar in TARS]
    # Its workers together mix as many records as we do. A buffer that is full from the start
    # keeps it from reading two records for each one while it is timed.
    mixed = 8 * RECORDS // workers
    samples = webdataset.WebDataset(urls, resampled=True, shardshuffle=False)
    samples = samples.shuffle(mixed, initial=mixed)
    samples = samples.map(transform) if transform else samples
    return DataLoader(samples, BATCH, num_workers=workers, collate_fn=collate)


def with_litdata(data, workers, transform=None, collate=as_columns):
    """It reads only from a local copy of each chunk, so it gets a cache of a quarter of them."""
    import litdata
    from litdata.streaming import downloader

    downloader._OBSTORE_CLIENT_OPTIONS["allow_http"] = True  # It has no setting for this.
    cache = os.path.join(data["bucket"], "cache")
    shutil.rmtree(cache, ignore_errors=True)  # Each run starts with an empty one.
    options = {"transform": transform} if transform else {}
    samples = litdata.StreamingDataset(
        "s3://bench/litdata", cache, shuffle=True, max_cache_size="2GB", **options
    )
    loader = litdata.StreamingDataLoader(
        samples, batch_size=BATCH, num_workers=workers, collate_fn=collate
    )
    while True:
        yield from loader


def places(data):
    """For each of the distinct tars, where each record begins, and then where the last one ends."""
    found = []
    for number in range(DISTINCT):
        with tarfile.open(Path(data["bucket_originals"], f"{number}.tar")) as archive:
            members = archive.getmembers()
        end = members[-1].offset_data + members[-1].size
        found.append([member.offset for member in members[::2]] + [end])
    return found


def obstore_alone(data, run, at_once):
    """Fetches runs of `run` records from random places, and does nothing with the bytes."""
    from obstore.store import S3Store

    store, edges = S3Store("bench", client_options={"allow_http": True}), places(data)
    fetched, arrived = collections.deque(), asyncio.Event()

    async def fetch_for_ever():
        while True:
            shard, first = random.randrange(SHARDS), random.randrange(0, RECORDS, run)
            own = edges[shard % DISTINCT]
            await store.get_range_async(TARS[shard], start=own[first], end=own[first + run])
            fetched.extend(range(run))
            if len(fetched) >= BATCH:
                arrived.set()

    with contextlib.closing(asyncio.new_event_loop()) as loop:
        tasks = [loop.create_task(fetch_for_ever()) for _ in range(at_once)]
        while not any(task.done() for task in tasks):
            loop.run_until_complete(arrived.wait())
            arrived.clear()
            while len(fetched) >= BATCH:
                yield {"jpg": [fetched.popleft() for _ in range(BATCH)]}


def contender(name, role, batches, copies=1, **options):
    return Contender(name, role, served(partial(batches, **options)), copies, isolated=True)


CONTENDERS = [
    contender("functional_loader, shuffle(blocks=8)", "ours", with_ours, how="blocks"),
    contender("a full shuffle", "ours", with_ours, how="full"),
    contender("a mix of 32 full shuffles", "ours", with_ours, how="mix"),
    contender("as a stream", "ours", with_ours, how="stream"),
    contender("WebDataset", "peer", with_webdataset, workers=6 * CORES),
    contender("litData", "peer", with_litdata, workers=2 * CORES),
    contender("obstore alone, runs of 70", "limit", obstore_alone, CORES, run=70, at_once=24),
    contender(
        "obstore alone, a request a record", "limit", obstore_alone, CORES, run=1, at_once=128
    ),
]
