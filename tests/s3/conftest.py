"""A real S3 server on loopback: `rclone serve s3`, in which each folder is a bucket."""

import contextlib
import os
import re
import shutil
import subprocess
import time

import pytest

from tests.sources.conftest import index_folder, pauses  # noqa: F401


@contextlib.contextmanager
def rclone(folder, log, *options):
    assert shutil.which("rclone"), "These tests need rclone on PATH; conda-forge has it."
    command = ["rclone", "serve", "s3", folder, "--addr", "127.0.0.1:0", "--config", os.devnull]
    command += ["--dir-cache-time", "0s", *options]
    with log.open("w") as output, subprocess.Popen(command, stderr=output) as process:
        try:
            while not (found := re.search(r"http://127\.0\.0\.1:\d+", log.read_text())):
                assert process.poll() is None, log.read_text()
                time.sleep(0.05)
            yield found[0]
        finally:
            process.terminate()


@pytest.fixture
def bucket(tmp_path, monkeypatch):
    """The folder that holds the objects of a bucket named "bucket"."""
    for name in [name for name in os.environ if name.startswith(("AWS_", "GOOGLE_", "AZUR"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    (tmp_path / "served/bucket").mkdir(parents=True)
    return tmp_path / "served/bucket"


@pytest.fixture
def rclone_options():
    return []


@pytest.fixture
def s3(bucket, tmp_path, monkeypatch, rclone_options):
    login = "--auth-key", "TESTKEY,TESTSECRET"
    with rclone(bucket.parent, tmp_path / "log", *login, *rclone_options) as url:
        monkeypatch.setenv("AWS_ENDPOINT_URL", url)
        monkeypatch.setenv("AWS_ACCESS_KEY_ID", "TESTKEY")
        monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "TESTSECRET")
        yield "s3://bucket"


@pytest.fixture
def gs(bucket, tmp_path, monkeypatch, rclone_options):
    """The same server as Cloud Storage, whose XML interface reads and lists as S3's does."""
    with rclone(bucket.parent, tmp_path / "log", *rclone_options) as url:
        fields = '"private_key": "", "private_key_id": "", "client_email": ""'
        account = f'{{"gcs_base_url": "{url}", "disable_oauth": true, {fields}}}'
        monkeypatch.setenv("GOOGLE_SERVICE_ACCOUNT_KEY", account)
        monkeypatch.setenv("GOOGLE_SKIP_SIGNATURE", "true")
        yield "gs://bucket"
