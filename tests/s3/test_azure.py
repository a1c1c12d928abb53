"""Against Azurite, Azure's own emulator, with blobs that Azure's own client writes."""

import base64
import datetime
import os
import pickle
import re
import subprocess
import time
import uuid

import pytest
from azure.storage.blob import BlobServiceClient, generate_container_sas

import functional_loader as fl
from functional_loader.errors import SourceError
from functional_loader.sources import Files, JsonLines, read_json_lines
from tests.sources import formats
from tests.sources.formats import plain
from tests.sources.writers import chain, touch_all

ACCOUNT, KEY = "tests", base64.b64encode(b"a dummy key").decode()


@pytest.fixture(scope="module")
def endpoint(tmp_path_factory):
    assert "AZURITE" in os.environ, "Set AZURITE to the path of azurite-blob, which npm has."
    command = [os.environ["AZURITE"], "--blobHost", "127.0.0.1", "--blobPort", "0", "--silent"]
    command += ["--inMemoryPersistence", "--disableTelemetry", "--skipApiVersionCheck"]
    log = tmp_path_factory.mktemp("azurite") / "log"
    settings = os.environ | {"AZURITE_ACCOUNTS": f"{ACCOUNT}:{KEY}"}
    with (
        log.open("w") as output,
        subprocess.Popen(command, stdout=output, env=settings, cwd=log.parent) as process,
    ):
        try:
            while not (found := re.search(r"listens on (http://[\d.:]+)", log.read_text())):
                assert process.poll() is None, log.read_text()
                time.sleep(0.05)
            yield f"{found[1]}/{ACCOUNT}"
        finally:
            process.terminate()


@pytest.fixture
def container(endpoint, bucket, monkeypatch):
    monkeypatch.setenv("AZURE_STORAGE_ENDPOINT", endpoint)
    monkeypatch.setenv("AZURE_MSI_ENDPOINT", endpoint)
    monkeypatch.setenv("AZURE_STORAGE_ACCOUNT_NAME", ACCOUNT)
    monkeypatch.setenv("AZURE_STORAGE_ACCOUNT_KEY", KEY)
    with BlobServiceClient(endpoint, {"account_name": ACCOUNT, "account_key": KEY}) as service:
        yield service.create_container(uuid.uuid4().hex)


@pytest.fixture
def az(container):
    return f"az://{container.container_name}"


def upload(container, folder):
    for path in folder.rglob("*"):
        if path.is_file():
            container.upload_blob(str(path.relative_to(folder)), path.read_bytes())


@pytest.mark.parametrize("make", formats.FORMATS)
def test_every_format_equals_its_local_self(container, az, bucket, make):
    example = make(bucket / "d")
    upload(container, bucket)
    local = example.open([bucket / "d" / name for name in example.names])
    source = example.open([f"{az}/d/{name}" for name in example.names])
    assert plain(pickle.loads(pickle.dumps(source)).__getitems__(range(5))) == example.records
    assert (source.remote, source.identity) == (True, local.identity)


def test_folders_and_globs_mean_what_they_do_on_a_disk(container, az, bucket):
    touch_all(
        bucket, ["top.txt", "d/1.txt", "d/a b+é%20#.txt", "d/e/3.bin", "d.v2/4", "d/_SUCCESS"]
    )
    upload(container, bucket)
    container.upload_blob("d/unused/", b"")
    for path in ["", "d", "d/", "*.txt", "d/*.txt", "**/*.bin", "d*", "d/1.txt"]:
        assert list(Files(f"{az}/{path}")) == list(Files(f"{bucket}/{path}")), path


def test_workers_read_a_stream(container, az):
    container.upload_blob("a.jsonl", b"1\n2\n")
    container.upload_blob("b.jsonl", b"3\n4\n")
    pipeline = fl.stream(f"{az}/*.jsonl", read_json_lines).batch(4)
    with fl.Loader(pipeline, workers=1) as loader:
        assert sorted(loader.step(pipeline.init(seed=0))[0]) == [1, 2, 3, 4]


def test_a_replaced_blob_is_noticed(container, az):
    container.upload_blob("a", b"1\n2\n")
    source = JsonLines(az)
    container.upload_blob("a", b"3\n4\n", overwrite=True)
    with pytest.raises(SourceError, match="has changed"):
        source[1]


def test_a_shared_access_signature_works_as_a_setting_and_in_a_url(container, az, monkeypatch):
    container.upload_blob("a", b"1\n2\n")
    expiry = datetime.datetime.now(datetime.UTC) + datetime.timedelta(hours=1)
    name = container.container_name
    token = generate_container_sas(ACCOUNT, name, KEY, permission="rl", expiry=expiry)
    monkeypatch.delenv("AZURE_STORAGE_ACCOUNT_KEY")
    monkeypatch.setenv("AZURE_STORAGE_SAS_TOKEN", token)
    assert list(JsonLines(az)) == list(JsonLines(f"{container.url}/a?{token}")) == [1, 2]


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("AZURE_STORAGE_ACCOUNT_KEY", "V1JPTkc=", r"403.*AZURE_STORAGE_ACCOUNT_KEY"),
        ("AZURE_STORAGE_ACCOUNT_KEY", "V1JPTkc!", r"AZURE_"),
        ("AZURE_STORAGE_ACCOUNT_NAME", None, r"Account must be specified.*AZURE_"),
    ],
)
def test_a_wrong_setting_fails_at_once_and_is_not_shown(
    az, monkeypatch, pauses, name, value, message
):
    monkeypatch.setenv(name, value) if value else monkeypatch.delenv(name)
    with pytest.raises(SourceError, match=message) as caught:
        Files(az)
    assert pauses == [] and "V1JPTkc" not in repr(chain(caught.value))


def test_a_cache_is_built_in_a_container(az):
    pipeline = fl.stream([3, 0, 4], range).map(lambda n: bytes([n]) * 2**21)
    stored = fl.cache(pipeline, f"{az}/cache", version="1", workers=0).batch(7, collate=list)
    assert stored.step(stored.init())[0] == [bytes([n]) * 2**21 for n in (0, 1, 2, 0, 1, 2, 3)]
