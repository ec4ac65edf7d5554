"""What we use of Python and of libraries beyond their promises. An upgrade fails here first."""

import ssl

import pytest

from ..lab import pki

pytestmark = pytest.mark.on_old_libraries


def test_cpython_decodes_a_certificate_file(tmp_path):
    """`certificate.py` needs it, since the single file has no cryptography."""
    _, path = pki.write_certificates(tmp_path, ["a.test"])
    fields = ssl._ssl._test_decode_cert(str(path))
    assert fields["subjectAltName"] == (("DNS", "a.test"),)
    assert fields.keys() >= {"notBefore", "notAfter", "issuer", "serialNumber"}


def test_cheroot_has_the_methods_that_the_relay_overrides():
    server = pytest.importorskip("cheroot.server")
    for owner, names in {
        server.HTTPRequest: ["parse_request", "read_request_headers", "simple_response"],
        server.HTTPConnection: ["RequestHandlerClass", "communicate"],
        server.HTTPServer: ["ConnectionClass", "process_conn", "keep_alive_conn_limit"],
    }.items():
        assert [name for name in names if not hasattr(owner, name)] == []
