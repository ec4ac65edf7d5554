"""What the product needs of FreeNS, and what it tolerates either way."""

import secrets

from certbot_dns_freens.freens import Challenge


def new_challenge(service):
    return Challenge(service.name("_acme-challenge"), secrets.token_urlsafe(32))


def report(question, answer):
    print(f"\n  {question} {answer}", end=" ")


def test_a_record_appears_on_both_servers_and_disappears(service):
    challenge = new_challenge(service)
    with service.solver() as solver:
        seconds = solver.present([challenge])
        assert service.served(challenge.name) == [{challenge.value}] * 2
        solver.cleanup([challenge])
    service.await_values(challenge.name, set())
    report(
        "How long does a record take?", {host: f"{took:.1f} s" for host, took in seconds.items()}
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


def test_how_records_are_stored(service):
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
    report("What becomes of an identical record?", f"HTTP {status}, {copies} listed")


def test_whether_a_record_hides_its_parent_from_a_wildcard(service):
    assert service.create(f"*.{service.label}", "wild").ok
    service.await_values(service.name("app"), {"wild"})
    assert service.create(f"_acme-challenge.app.{service.label}", "below").ok
    service.await_values(service.name("_acme-challenge.app"), {"below"})
    hidden = [not values for values in service.served(service.name("app"))]
    report("Does a record below a name hide it from *, on each server?", hidden)


def test_a_value_at_a_wildcard_answers_for_a_challenge_name_and_hides_nothing(service):
    assert service.create(f"*.{service.label}", "the owner's").ok
    service.await_values(service.name("app"), {"the owner's"})
    challenge = Challenge(service.name("_acme-challenge.app"), secrets.token_urlsafe(32))
    with service.solver() as solver:
        solver.present([challenge])
        places = {record["name"] for record in service.own_records()}
        for values in service.served(challenge.name):
            assert challenge.value in values
        is_used = places == {f"*.{service.label}"}
        if is_used:
            assert service.served(service.name("app")) == [{"the owner's", challenge.value}] * 2
        solver.cleanup([challenge])
    assert len(service.own_records()) == 1
    report("Is a TXT record at * taken, and served for the challenge name?", is_used)


def test_what_listings_and_errors_reveal(service):
    listing = service.call("GET", service.records_path).json()
    extra = sorted(listing.keys() - {"records"})
    report("Are listings paged?", f"{len(listing['records'])} records; other fields: {extra}")
    limits = sorted(name for name in service.headers_seen if "rate" in name or "retry" in name)
    report("Are there rate limits?", f"not provoked; headers that hint at one: {limits}")
    names = [domain["name"] for domain in service.domains]
    spellings = {
        "A-labels" if n.isascii() else "Unicode" for n in names if "xn--" in n or not n.isascii()
    }
    report("How is an IDN zone listed?", ", ".join(spellings) or "unknown: the account has none")
    inactive = sum(domain.get("is_active") is False for domain in service.domains)
    report("What does is_active: false mean?", f"not probed; {inactive} such zones in the account")

    wrong_key = f"wrong-{service.label}"
    refusal = service.call("GET", "/domains", key=wrong_key)
    assert refusal.status_code in (401, 403)
    report("Does an error echo the key?", wrong_key in refusal.text)
