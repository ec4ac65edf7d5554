"""`status.ini`, as people type and save it."""

import pytest

from certbot_dns_freens.status import status_ini
from certbot_dns_freens.status.description import CertificateDescription

CLEAN = "served = a.example.com, b.example.com:993\nignore = site, *.example.com\n"
SERVED = [("a.example.com", 443), ("b.example.com", 993)]
WATCHLIST = [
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
def test_each_way_to_write_it_gives_the_same(read, content):
    ini = read(content)
    assert (ini.served, ini.find_ignored(WATCHLIST), ini.findings) == (SERVED, WATCHLIST[:2], [])


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("watch = secret", "unknown setting name"),
        ("secret", "not a `name = value` line"),
        ("served = https://secret.example.com/", "must be a comma-separated list"),
        ("served = secret.example.com:0", "must be a comma-separated list"),
        ('ignore = "secret", "other"', "stray quotes"),
        ("ignore = secret#why", "stray quote or #"),
    ],
)
def test_a_mistake_is_named_with_its_line_and_costs_no_other(read, line, cause):
    ini = read(f"# mine\n{line}\n{CLEAN}")
    [finding] = ini.findings
    assert (finding.status, ini.served) == ("failure", SERVED)
    assert "line 2: " in finding.diagnosis.problem
    assert cause in finding.diagnosis.problem
    assert "secret" not in str(finding.diagnosis)


def test_utf_16_is_named(read):
    [finding] = read(CLEAN.encode("utf-16")).findings
    assert "not as UTF-16" in finding.diagnosis.remedy
