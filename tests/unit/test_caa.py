"""CAA record rules, including the stricter rules of Boulder, the software of Let's Encrypt."""

import dns.name
import dns.rdata
import pytest

from certbot_dns_freens.checks.caa import check_records


@pytest.mark.parametrize(
    ("records", "plain", "wildcard"),
    [
        (['0 issue "ca.test"'], "ok", "ok"),
        (['0 ISSUE " CA.test ; policy=ev"'], "ok", "ok"),
        (['0 issue "other.test"'], "failure", "failure"),
        (['0 issue "sub.ca.test"'], "failure", "failure"),
        (['0 issue ";"'], "failure", "failure"),
        (['0 issue ";"', '0 issue "ca.test"'], "ok", "ok"),
        (['0 issue "ca.test"', '0 issuewild ";"'], "ok", "failure"),
        (['0 issue ";"', '0 issuewild "ca.test"'], "failure", "ok"),
        (['0 issuewild "other.test"'], "ok", "failure"),
        (['0 iodef "mailto:a@example.com"', '0 novel "x"'], "ok", "ok"),
        (['0 issue "ca.test"', '128 novel "x"'], "failure", "failure"),
        (['128 issue "ca.test"'], "ok", "ok"),
        (['0 issue "ca.test; validationmethods=http-01"'], "failure", "failure"),
        (['0 issue "ca.test; validationmethods=http-01,dns-01"'], "ok", "ok"),
        (['0 issue "ca.test; accounturi=https://ca.test/1"'], "warning", "warning"),
    ],
)
def test_caa_records_give_the_expected_status_for_plain_and_wildcard_domains(
    records, plain, wildcard
):
    parsed = [dns.rdata.from_text("IN", "CAA", record) for record in records]
    owner = dns.name.from_text("example.com")
    statuses = [
        check_records(owner, parsed, "ca.test", wildcard=flag).status for flag in (False, True)
    ]
    assert statuses == [plain, wildcard]


def lets_encrypt(*records):
    parsed = [dns.rdata.from_text("IN", "CAA", record) for record in records]
    return check_records(
        dns.name.from_text("example.com"), parsed, "letsencrypt.org", wildcard=False
    )


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        ("LetsEncrypt.org", "lower case"),
        ("letsencrypt.org; validationmethods=DNS-01", "lower case"),
        ("letsencrypt.org; validationmethods=dns-01; validationmethods=dns-01", "twice"),
        ("letsencrypt.org; validationmethods=dns-01, http-01", "no spaces"),
        ("letsencrypt.org; validationmethods=,dns-01", "only method names"),
        ("letsencrypt.org; dns-01", "has no equals sign"),
        ("letsencrypt.org; validation-methods=dns-01", "only letters and digits"),
        ("letsencrypt.org; validationmethods=dns-01;", "no parameter after it"),
    ],
)
def test_value_that_boulder_rejects_fails_and_the_suggested_record_passes(value, cause):
    found = lets_encrypt(f'0 issue "{value}"')
    assert found.status == "failure"
    assert cause in found.diagnosis.problem
    [fix] = found.diagnosis.records
    assert lets_encrypt(fix.partition(" CAA ")[2]).status == "ok"


def test_unusual_values_that_boulder_accepts_pass():
    for value in ["letsencrypt.org;", " letsencrypt.org ; validationmethods = http-01,dns-01 "]:
        assert lets_encrypt(f'0 issue "{value}"').status == "ok"
    assert lets_encrypt('0 issue "LetsEncrypt.org"', '1 issue "letsencrypt.org"').status == "ok"


def test_flag_1_counts_as_critical_for_lets_encrypt():
    assert "flag 1" in lets_encrypt('1 novel "x"').diagnosis.problem
    assert lets_encrypt('0 novel "x"').status == "ok"


def test_suggested_record_keeps_the_accounturi_restriction():
    found = lets_encrypt('0 issue "letsencrypt.org; accounturi=https://ca.test/1;"')
    assert found.diagnosis.records[0].endswith('"letsencrypt.org; accounturi=https://ca.test/1"')
