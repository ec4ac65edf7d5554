"""Parsing status.ini, with the variations and mistakes that users make."""

import pytest

from certbot_dns_freens.status import status_ini
from certbot_dns_freens.status.description import CertificateDescription

CLEAN = "served = a.example.com, b.example.com:993\nignore = site, *.example.com\n"
SERVED = [("a.example.com", 443), ("b.example.com", 993)]
CERTIFICATES = [
    CertificateDescription("lego", name, name) for name in ("site", "*.example.com", "other")
]


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.setattr(status_ini, "STATUS_INI", tmp_path / "status.ini")

    def read(content):
        status_ini.STATUS_INI.write_bytes(content.encode() if isinstance(content, str) else content)
        return status_ini.read_status_ini()

    return read


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.upper(),
        CLEAN.replace(" = ", ": "),
        CLEAN.replace(",", ""),
        CLEAN.replace("\n", ",\n"),
        CLEAN.replace("\n", " # why\n\t"),
        CLEAN.replace("= ", '= "').replace("\n", '"\n'),
        f"[status]\n; сайты\n{CLEAN}".encode("cp1251"),
        CLEAN.replace(", b", "\nserved = b").replace(", *", "\nignore =\nignore = *"),
    ],
)
def test_status_ini_syntax_variants_give_the_same_settings(read, content):
    ini = read(content)
    assert (ini.served, ini.find_ignored(CERTIFICATES), ini.findings) == (
        SERVED,
        CERTIFICATES[:2],
        [],
    )


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("watch = secret", "unknown setting name"),
        ("secret", "not a `name = value` line"),
        ("served = https://secret.example.com/", "must be a comma-separated list"),
        ("served = secret.example.com:0", "must be a comma-separated list"),
        ('ignore = "secret", "other"', "quotation marks in the wrong place"),
        ("ignore = secret#why", "unexpected quote or #"),
    ],
)
def test_invalid_line_is_reported_with_its_number_and_other_lines_apply(read, line, cause):
    ini = read(f"# mine\n{line}\n{CLEAN}")
    [finding] = ini.findings
    assert (finding.status, ini.served) == ("failure", SERVED)
    assert "line 2: " in finding.diagnosis.problem
    assert cause in finding.diagnosis.problem
    assert "secret" not in str(finding.diagnosis)


def test_utf_16_file_is_reported_as_utf_16(read):
    [finding] = read(CLEAN.encode("utf-16")).findings
    assert "not as UTF-16" in finding.diagnosis.remedy
