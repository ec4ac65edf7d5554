import dns.name
import pytest

from certbot_dns_freens.freens.diagnosis.wildcards import hidden_hosts
from certbot_dns_freens.freens.records import Listing, Record, Zone

ZONE = Zone(1, dns.name.from_text("z.test"), True)


@pytest.mark.parametrize(
    ("records", "name", "fix"),
    [
        (["* A 1"], "_acme-challenge.app", ["app A 1", "*.app A 1"]),
        (["* A 1", "* AAAA 2"], "_x.app", ["app A 1", "app AAAA 2", "*.app A 1", "*.app AAAA 2"]),
        (["* A 1"], "_acme-challenge.a.b", ["b A 1", "*.b A 1", "a.b A 1", "*.a.b A 1"]),
        (["* A 1", "*.b A 2"], "_acme-challenge.a.b", ["a.b A 2", "*.a.b A 2"]),
        (["* A 1"], "alias-target", ["alias-target A 1", "*.alias-target A 1"]),
        # A leftover is hiding the host already, which is no reason to keep quiet.
        (["* A 1", f"_acme-challenge.a TXT {'x' * 43}"], "_acme-challenge.a", ["a A 1", "*.a A 1"]),
        (["* A 1"], "_acme-challenge", []),
        (["* A 1"], "@", []),
        (["* A 1", "app TXT hello"], "_acme-challenge.app", []),
        (["* A 1", "deep.app A 2"], "_acme-challenge.app", []),
        (["* A 1", "b A 2"], "_acme-challenge.a.b", []),
        (["www A 1"], "_acme-challenge.app", []),
    ],
)
def test_the_records_that_keep_a_wildcards_hosts_alive(records, name, fix):
    listing = Listing(
        [
            Record(ZONE, number, dns.name.from_text(owner, ZONE.name), kind, content)
            for number, (owner, kind, content) in enumerate(map(str.split, records))
        ]
    )
    found = hidden_hosts(listing, ZONE.name, dns.name.from_text(name, ZONE.name))
    assert [line.replace(".z.test.", "") for line in (found.records if found else [])] == fix
