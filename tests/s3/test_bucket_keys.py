"""Keys of both kinds: the names of objects, and credentials."""

import json
import pickle

import pytest

from functional_loader.errors import SourceError
from functional_loader.sources import Files, JsonLines, TensorStore
from functional_loader.storage import buckets
from tests.sources.http_server import as_s3, serve
from tests.sources.writers import chain, is_skippable, write


@pytest.fixture
def server(tmp_path, monkeypatch):
    write(tmp_path / "bucket/d/a", b"1\n")
    with serve(tmp_path) as server:
        as_s3(server, monkeypatch)
        yield server


@pytest.fixture
def profiles(server, tmp_path, monkeypatch):
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.delenv(name)
    keys = "[{0}]\naws_access_key_id = {0}KEY\naws_secret_access_key = SECRET\n"
    write(tmp_path / ".aws/credentials", (keys.format("default") + keys.format("lab")).encode())
    config = f"[profile lab]\nregion = eu-north-1\nendpoint_url = {server.url}\n"
    write(tmp_path / ".aws/config", config.encode())


@pytest.mark.parametrize("path", ["d", "d/*"])
def test_the_objects_that_mark_folders_are_no_records(server, tmp_path, path):
    empty = write(tmp_path / "bucket/d/empty", b"")
    write(tmp_path / "bucket/d/sub/b", b"")
    for key in ("d/", "d/sub/", "d/unused/", "d/sub/unused/", "d/old_$folder$"):
        server.keys[f"bucket/{key}"] = empty
    assert [record["path"] for record in Files(f"s3://bucket/{path}")] == ["a", "empty", "sub/b"]


def test_a_key_with_two_slashes_is_listed_and_read(server, tmp_path):
    server.page = 1
    server.keys["bucket/d/b//c d"] = write(tmp_path / "odd", b"2\n3\n")
    server.keys["bucket/d/unused/"] = write(tmp_path / "empty", b"")
    assert [record["path"] for record in Files("s3://bucket/d")] == ["a", "b//c d"]
    assert list(pickle.loads(pickle.dumps(JsonLines("s3://bucket/d")))) == [1, 2, 3]
    assert list(JsonLines("s3://bucket/d/b//c d")) == [2, 3]


def test_on_cloud_storage_such_a_key_is_named(server, tmp_path, monkeypatch):
    server.keys["bucket/d/b//c"] = write(tmp_path / "odd", b"2\n")
    account = dict.fromkeys(("private_key", "private_key_id", "client_email"), "")
    account |= {"gcs_base_url": server.url, "disable_oauth": True}
    monkeypatch.setenv("GOOGLE_SERVICE_ACCOUNT_KEY", json.dumps(account))
    monkeypatch.setenv("GOOGLE_SKIP_SIGNATURE", "true")
    with pytest.raises(SourceError, match=r"d/b//c.*Rename"):
        Files("gs://bucket/d/")


def test_a_profile_gives_what_the_environment_does_not(server, profiles, monkeypatch):
    assert list(JsonLines("s3://bucket/d")) == [1]
    assert "Credential=defaultKEY/" in server.logins[-1]
    monkeypatch.setenv("AWS_PROFILE", "lab")
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    assert buckets.profile()["endpoint"] == server.url
    assert list(JsonLines("s3://bucket/d")) == [1]
    assert "Credential=labKEY/" in server.logins[-1] and "/eu-north-1/" in server.logins[-1]
    monkeypatch.setenv("AWS_ENDPOINT_URL", server.url)
    monkeypatch.setenv("AWS_REGION", "eu-west-1")
    assert list(JsonLines("s3://bucket/d")) == [1]
    assert "Credential=labKEY/" in server.logins[-1] and "/eu-west-1/" in server.logins[-1]
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "OWNKEY")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "SECRET")
    assert list(JsonLines("s3://bucket/d")) == [1]
    assert "Credential=OWNKEY/" in server.logins[-1]


@pytest.mark.parametrize("login", [None, "AWS_ACCESS_KEY_ID", "AWS_SKIP_SIGNATURE"])
def test_a_profiles_endpoint_is_kept_whatever_its_domain(profiles, tmp_path, monkeypatch, login):
    """No request is sent: `profile` only reads the files."""
    endpoint = "https://bucket.vpce-0a1b.s3.eu-north-1.vpce.amazonaws.com"
    config = f"[default]\nregion = eu-north-1\n[profile lab]\nendpoint_url = {endpoint}\n"
    write(tmp_path / ".aws/config", config.encode())
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    if login:
        monkeypatch.setenv(login, "true")
    assert "endpoint" not in buckets.profile()
    monkeypatch.setenv("AWS_PROFILE", "lab")
    assert buckets.profile()["endpoint"] == endpoint
    assert ("credential_provider" in buckets.profile()) == (login is None)


def test_a_missing_profile_is_named(server, profiles, monkeypatch, pauses):
    monkeypatch.setenv("AWS_PROFILE", "typo")
    with pytest.raises(SourceError, match=r"profile \(typo\) could not be found"):
        Files("s3://bucket/d/")
    assert pauses == []


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ({"type": "external_account", "audience": "SECRET"}, "unknown variant `external_account`"),
        ("SECRET", "invalid type"),
    ],
)
def test_credentials_that_the_library_refuses_give_its_reason(
    server, tmp_path, monkeypatch, content, cause
):
    path = write(tmp_path / "key.json", json.dumps(content).encode())
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(path))
    with pytest.raises(SourceError, match=f"{cause}.*GOOGLE_APPLICATION_CRED") as caught:
        Files("gs://bucket/d/")
    assert "SECRET" not in repr(chain(caught.value)) and not is_skippable(caught.value)


def test_a_machine_with_no_credentials_is_told_so_soon(server, tmp_path, monkeypatch, pauses):
    Files("s3://bucket/d/")
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.delenv(name)
    with serve(tmp_path) as gone:
        monkeypatch.setenv("AWS_METADATA_ENDPOINT", gone.url)
    with pytest.raises(SourceError, match=r"no usable credentials.*AWS_SKIP_SIGNATURE"):
        Files("s3://bucket/d/")
    assert sum(pauses) < 2


def test_an_objects_name_is_not_taken_for_the_cause(server, tmp_path):
    path = write(tmp_path / "bucket/TokenRequestCredentials", b"x")
    source = Files(f"s3://bucket/{path.name}")
    path.unlink()
    with pytest.raises(SourceError, match="does not exist"):
        source[0]


def test_tensorstore_says_that_it_cannot_read_azure():
    with pytest.raises(SourceError, match="no Azure driver"):
        TensorStore("az://container/a.zarr")
