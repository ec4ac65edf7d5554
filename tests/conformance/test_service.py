"""Check that FreeNS behaves as this project requires.

Where the project works with more than one behaviour, the tests print which one they observed.
"""

import secrets

from certbot_dns_freens.freens import Challenge


def new_challenge(service):
    return Challenge(service.name("_acme-challenge"), secrets.token_urlsafe(32))


def report(question, answer):
    print(f"\n  {question} {answer}", end=" ")


def test_record_is_added_to_and_removed_from_both_name_servers(service):
    challenge = new_challenge(service)
    with service.solver() as solver:
        seconds = solver.present([challenge])
        assert service.served(challenge.name) == [{challenge.value}] * 2
        solver.cleanup([challenge])
    service.await_values(challenge.name, set())
    report(
        "How long does a new record take to reach each name server?",
        {host: f"{took:.1f} s" for host, took in seconds.items()},
    )


def test_presenting_and_cleaning_up_twice_are_harmless(service):
    challenge = new_challenge(service)
    for action, records in [("present", 1), ("present", 1), ("cleanup", 0), ("cleanup", 0)]:
        with service.solver() as solver:
            getattr(solver, action)([challenge])
        assert len(service.own_records()) == records


def test_removing_one_of_two_values_leaves_the_other(service):
    first, second = new_challenge(service), new_challenge(service)
    with service.solver() as solver:
        solver.present([first, second])
        solver.cleanup([first])
    service.await_values(second.name, {second.value})


def test_api_stores_apex_and_duplicate_records_in_a_supported_way(service):
    value = service.label
    assert service.create("@", value).ok
    [record] = service.own_records()
    assert record["name"] in ("@", "")
    assert record["content"] in (value, f'"{value}"')
    report("How is the apex listed?", repr(record["name"]))
    report("Is TXT content listed in quotes?", record["content"] != value)

    status = service.create("@", value).status_code
    copies = len(service.own_records())
    assert status < 300 or (status in (400, 409, 422) and copies == 1)
    report("What happens when a duplicate record is created?", f"HTTP {status}, {copies} listed")


def test_record_below_wildcard_is_served_and_its_effect_on_parent_is_reported(service):
    assert service.create(f"*.{service.label}", "wild").ok
    service.await_values(service.name("app"), {"wild"})
    assert service.create(f"_acme-challenge.app.{service.label}", "below").ok
    service.await_values(service.name("_acme-challenge.app"), {"below"})
    hidden = [not values for values in service.served(service.name("app"))]
    report("Does a record below a name stop the wildcard from answering for that name?", hidden)


def test_challenge_under_wildcard_is_served_and_use_of_wildcard_is_reported(service):
    assert service.create(f"*.{service.label}", "user text").ok
    service.await_values(service.name("app"), {"user text"})
    challenge = Challenge(service.name("_acme-challenge.app"), secrets.token_urlsafe(32))
    with service.solver() as solver:
        solver.present([challenge])
        places = {record["name"] for record in service.own_records()}
        for values in service.served(challenge.name):
            assert challenge.value in values
        is_used = places == {f"*.{service.label}"}
        if is_used:
            assert service.served(service.name("app")) == [{"user text", challenge.value}] * 2
        solver.cleanup([challenge])
    assert len(service.own_records()) == 1
    report("Is a wildcard TXT record accepted, and served for the challenge name?", is_used)


def test_api_rejects_wrong_key_and_response_details_are_reported(service):
    listing = service.call("GET", service.records_path).json()
    extra = sorted(listing.keys() - {"records"})
    report(
        "Is the list of records paginated?",
        f"{len(listing['records'])} records; other fields: {extra}",
    )
    limits = sorted(name for name in service.headers_seen if "rate" in name or "retry" in name)
    report("Are there rate limits?", f"not tested; related response headers: {limits}")
    names = [domain["name"] for domain in service.domains]
    spellings = {
        "A-labels" if n.isascii() else "Unicode" for n in names if "xn--" in n or not n.isascii()
    }
    report("How is an IDN zone listed?", ", ".join(spellings) or "unknown: the account has none")
    inactive = sum(domain.get("is_active") is False for domain in service.domains)
    report("What does is_active: false mean?", f"not tested; {inactive} such zones in the account")

    wrong_key = f"wrong-{service.label}"
    refusal = service.call("GET", "/domains", key=wrong_key)
    assert refusal.status_code in (401, 403)
    report("Does an error response contain the API key?", wrong_key in refusal.text)
