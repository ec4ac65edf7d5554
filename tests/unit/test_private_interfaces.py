"""What we use of Python and of libraries beyond their promises. An upgrade fails here first."""

import ssl

import pytest

from certbot_dns_freens.renewal import certbot_rules

from ..lab import pki

pytestmark = pytest.mark.on_old_libraries


def test_cpython_decodes_a_certificate_file(tmp_path):
    """`renewal/certificate.py` needs it, since the single file has no cryptography."""
    _, path = pki.write_certificates(tmp_path, ["a.test"])
    fields = ssl._ssl._test_decode_cert(str(path))
    assert fields["subjectAltName"] == (("DNS", "a.test"),)
    assert fields.keys() >= {"notBefore", "notAfter", "issuer", "serialNumber"}


def test_certbot_has_the_rules_that_status_asks_for(tmp_path):
    """`renewal/certbot_rules.py` calls them. Each certbot's own answers are compared elsewhere."""
    assert certbot_rules.window_seconds("2 weeks") == 14 * 86400
    assert certbot_rules.challenge_types(["dns"]) == ["dns-01"]
    assert certbot_rules.unusable_option({"reuse_key": "yes"}) == "reuse_key"
    assert certbot_rules.plugins() >= {"dns-freens", "webroot"}
    assert len(certbot_rules.account_folders(tmp_path, certbot_rules.DEFAULT_SERVER)) == 2
    assert [path.name for path in certbot_rules.usual_cli_files()] == ["cli.ini"] * 2


def test_cheroot_has_the_methods_that_the_relay_overrides():
    server = pytest.importorskip("cheroot.server")
    for owner, names in {
        server.HTTPRequest: ["parse_request", "read_request_headers", "simple_response"],
        server.HTTPConnection: ["RequestHandlerClass", "communicate"],
        server.HTTPServer: ["ConnectionClass", "process_conn", "keep_alive_conn_limit"],
    }.items():
        assert [name for name in names if not hasattr(owner, name)] == []
