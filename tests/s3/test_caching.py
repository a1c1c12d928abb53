import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import functional_loader as fl
from functional_loader.sources import Cache
from functional_loader.storage.writing import open_folder
from tests.caching.conftest import _small_chunks  # noqa: F401
from tests.caching.support import contents, inline, samples, texts, typed, write_texts


@pytest.fixture
def rclone_options():
    """With the usual 0s, a server that is written to takes a core and hardly answers."""
    return ["--dir-cache-time", "50ms"]


@pytest.fixture(params=["s3", "gs"])
def url(request):
    return request.getfixturevalue(request.param)


def test_workers_build_in_a_bucket_what_they_build_locally(url, bucket, tmp_path):
    data = write_texts(bucket / "data", [120, 0, 30])
    inline(texts(data), tmp_path / "local")
    stored = fl.cache(texts(f"{url}/data"), f"{url}/my cache", version="1", workers=2)
    assert contents(bucket / "my cache") == contents(tmp_path / "local")
    assert typed(samples(stored.batch(50, collate=list))[0]) == typed(samples(texts(data))[:50])
    with pytest.raises(fl.PipelineError, match="version '1', not '2'"):
        inline(texts(data), f"{url}/my cache", version="2")


def test_a_chunk_that_is_uploaded_in_parts_comes_back_whole(url):
    pipeline = fl.stream([12], range).map(lambda n: np.full(2**20, n, np.uint8))
    inline(pipeline, f"{url}/cache")
    assert typed(Cache(f"{url}/cache").__getitems__(range(12))) == typed(samples(pipeline))


def test_hosts_share_the_work_and_pass_a_dead_hosts_claim(url, bucket):
    meeting, met, seen = threading.Barrier(2), threading.local(), []

    def noting(n):
        if n % 50 == 30:
            seen.append(n)
            if not vars(met):
                met.done = meeting.wait(60)
        return n

    with pytest.raises(fl.SampleError):
        inline(fl.source(range(600)).map(lambda n: n // (n % 50 != 30)), f"{url}/cache")
    folder, claim = open_folder(f"{url}/cache"), "build/000003-000000.msgpack.claim"
    assert folder.create(claim) and not folder.create(claim)
    with ThreadPoolExecutor(2) as hosts:
        pipeline = fl.source(range(600)).map(noting)
        for stored in hosts.map(
            lambda _: inline(pipeline, f"{url}/cache", allow_change=True), range(2)
        ):
            assert samples(stored.batch(600))[0].tolist() == list(range(600))
    assert len(seen) < 2 * 12 and not list(bucket.rglob("*.claim"))


def test_a_bucket_takes_deliveries_and_the_results_of_a_model(url):
    for count in 100, 130:
        stored = inline(fl.source(range(count)), f"{url}/cache", append=True)
    assert Cache(f"{url}/cache").__getitems__(range(130)) == list(range(130))
    inline(stored.batch(16), f"{url}/results", apply=np.negative)
    assert Cache(f"{url}/results").__getitems__(range(130)) == list(range(0, -130, -1))


def test_wrong_credentials_are_named_without_the_key(s3, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "WRONGSECRET")
    with pytest.raises(fl.SourceError, match="AWS_SECRET_ACCESS_KEY") as caught:
        inline(fl.source(range(3)), f"{s3}/cache")
    assert "WRONGSECRET" not in str(caught.value)
