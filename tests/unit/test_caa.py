import dns.name
import dns.rdata
import pytest

from certbot_dns_freens.freens.diagnosis.caa import judge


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
def test_verdicts_for_a_plain_name_and_a_wildcard(records, plain, wildcard):
    parsed = [dns.rdata.from_text("IN", "CAA", record) for record in records]
    owner = dns.name.from_text("example.com")
    verdicts = [judge(owner, parsed, "ca.test", wildcard=flag)[0] for flag in (False, True)]
    assert verdicts == [plain, wildcard]
