import ssl
import subprocess
import sys

import pytest
import trustme

from functional_loader.errors import SourceError
from functional_loader.sources import Files
from tests.sources.http_server import serve
from tests.sources.writers import write


def test_a_certificate_is_checked_and_the_advice_works(tmp_path, monkeypatch, pauses):
    write(tmp_path / "a", b"data")
    authority, context = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    with serve(tmp_path) as server:
        server.socket = context.wrap_socket(server.socket, server_side=True)
        url = f"https://127.0.0.1:{server.server_port}/a"
        with pytest.raises(SourceError, match=r"not trusted.*SSL_CERT_FILE"):
            Files(url)
        assert pauses == []
        monkeypatch.setenv(
            "SSL_CERT_FILE", str(write(tmp_path / "pem", authority.cert_pem.bytes()))
        )
        script = f"from functional_loader.sources import Files; print(Files('{url}')[0]['data'])"
        assert subprocess.check_output([sys.executable, "-c", script]) == b"b'data'\n"
