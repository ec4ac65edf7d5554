"""Tests for parsing certificates.

The format of the serial number matters: `lego-renew` compares it with a stored serial number to
recognize the certificates that it issued.
"""

import datetime
import ipaddress
import time

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from certbot_dns_freens.certificate import parse_certificate, read_any_certificate
from certbot_dns_freens.freens import FreensError


def pem_of(serial=1, curve=ec.SECP256R1, names=()):
    key = ec.generate_private_key(curve())
    issuer = x509.Name.from_rfc4514_string("CN=R1,O=Lab")
    dates = datetime.datetime(2030, 1, 1), datetime.datetime(2030, 1, 2)
    builder = x509.CertificateBuilder(issuer, issuer, key.public_key(), serial, *dates)
    if names:
        builder = builder.add_extension(x509.SubjectAlternativeName(names), critical=False)
    return builder.sign(key, hashes.SHA256()).public_bytes(serialization.Encoding.PEM)


@pytest.mark.parametrize(("number", "text"), [(0x5AB, "05AB"), (0x80FF, "80FF"), (1, "01")])
def test_serial_number_is_formatted_as_in_openssl(number, text):
    assert parse_certificate(pem_of(number)).serial == text


@pytest.mark.parametrize(
    ("curve", "name"), [(ec.SECP256R1, "ec256"), (ec.SECP384R1, "ec384"), (ec.SECP521R1, "")]
)
def test_key_type_uses_lego_notation(curve, name):
    assert parse_certificate(pem_of(curve=curve)).key_type == name


@pytest.mark.filterwarnings("error")
def test_parse_certificate_reads_fields_without_warnings_in_non_utc_time_zone(monkeypatch):
    names = [
        x509.DNSName("*.A.test"),
        x509.DNSName("a b"),
        x509.IPAddress(ipaddress.ip_address("::1")),
    ]
    with monkeypatch.context() as patch:
        patch.setenv("TZ", "MSK-3")
        time.tzset()
        certificate = parse_certificate(pem_of(names=names))
    time.tzset()
    assert list(map(str, certificate.names)) == ["*.a.test."]
    assert certificate.addresses == ("::1",)
    assert certificate.issuer == "Lab, R1"
    assert certificate.begins == 1893456000
    assert certificate.lifetime == 86400


@pytest.mark.parametrize("size", [0, 20, 200])
def test_reading_truncated_certificate_raises_clear_error(tmp_path, size):
    path = tmp_path / "cert.pem"
    path.write_bytes(pem_of()[:size])
    with pytest.raises(FreensError, match=r"is empty|not a PEM certificate"):
        read_any_certificate(path)
