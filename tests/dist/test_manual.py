"""The manual's recipes and the shipped schedules, in a user's order and as they are written."""

import re
import shlex
import ssl

import pytest
from cryptography import x509

from ..lab import network, pki
from ..lab.api import KEY
from ..lab.daemons import wait_until
from ..lab.world import ZONE
from . import recipes

INSTALL, CERTBOT, LEGO = "docs/install.md", "docs/certbot.md", "docs/lego.md"
MONITORING, RELAY, EXAMPLE = "docs/monitoring.md", "docs/relay.md", "docs/example.md"
CERTIFICATE = f"etc/letsencrypt/live/{ZONE}/cert.pem"
LEGO_CERTIFICATE = f"var/lib/lego/certificates/_.{ZONE}.crt"
BOTH = {ZONE, f"*.{ZONE}"}
SITE = f"""server {{
    listen 192.0.2.1:443 ssl;  # not on every address, since the lab has its own servers there
    server_name {ZONE} *.{ZONE};
    ssl_certificate /old.pem;
    ssl_certificate_key /old.pem;
}}
"""

pytestmark = pytest.mark.slow


def certbot_names(machine):
    return pki.names_in(machine.root / CERTIFICATE)


def cron(machine, name):
    lines = (machine.root / f"etc/cron.d/{name}").read_text().splitlines()
    variables = dict(line.split("=", 1) for line in lines if re.match(r"\w+=", line))
    [command] = [line.split(maxsplit=6)[6] for line in lines if line[:1].isdigit()]
    assert "%" not in command  # cron would cut the line there
    bare = {"HOME": "/root", "LOGNAME": "root", "SHELL": "/bin/sh"}
    return machine.start("/bin/sh", "-c", command, env=bare | variables | {"MAX_DELAY": "0"})


def start_nginx(lab, machine, pem="/old.pem", key="/old.pem"):
    machine.write("old.pem", lab.certificate.read_text())
    site = SITE.replace("certificate /old.pem", f"certificate {pem}")
    machine.write("etc/nginx/conf.d/site.conf", site.replace("key /old.pem", f"key {key}"))
    machine.shell("apt-get install --yes nginx")


def await_served(path):
    def is_served():
        pem = ssl.get_server_certificate(("192.0.2.1", 443)).encode()
        return x509.load_pem_x509_certificate(pem) == wanted

    wanted = x509.load_pem_x509_certificate(path.read_bytes())
    wait_until(is_served, f"nginx to serve {path}")


def test_the_readme_nginx_and_the_certbot_schedules(lab, boot):
    machine = boot()
    machine.follow("README.md", "Install", "Get a certificate")
    assert certbot_names(machine) == BOTH
    start_nginx(lab, machine)
    machine.shell("mv /etc/nginx/sites-enabled/default /default")
    machine.follow(CERTBOT, "Install it in nginx", "With systemd", "With cron")
    machine.shell("mv /default /etc/nginx/sites-enabled/ && systemctl reload nginx")
    machine.shell(f"certbot certonly -n --webroot -w /var/www/html -d www.{ZONE}")
    files = [machine.root / CERTIFICATE, machine.root / CERTIFICATE.replace(ZONE, f"www.{ZONE}")]
    await_served(files[0])
    lab.api.reset()
    assert cron(machine, "certbot-freens").ends(0) == ""
    assert lab.api.requests == []

    # With no reload hook, only the installer can make nginx serve the new certificate.
    machine.shell("rm /etc/letsencrypt/renewal-hooks/deploy/reload")
    machine.shell("sed -i '1i renew_before_expiry = 9 years' /etc/letsencrypt/renewal/*.conf")
    old = [file.read_bytes() for file in files]
    machine.shell("systemctl start certbot-freens")
    assert [file.read_bytes() in old for file in files] == [False, False]
    await_served(files[0])
    renewal = machine.root / f"etc/letsencrypt/renewal/{ZONE}.conf"
    assert "installer = nginx" in renewal.read_text()

    machine.follow(CERTBOT, "Renewal")
    machine.follow(MONITORING, "Watch from outside")
    machine.shell(f"certbot delete -n --cert-name www.{ZONE}")
    lab.api.fail("POST", 400)
    cron(machine, "certbot-freens").ends(1, "HTTP 400")
    machine.shell("systemctl start certbot-freens", status=1)
    assert "certbot-freens.service failed" in machine.mail()
    lab.api.reset()
    newest = files[0].read_bytes()
    assert cron(machine, "certbot-freens").ends(0) == ""
    assert files[0].read_bytes() != newest

    machine.follow("README.md", "Or get it with lego")
    assert pki.names_in(machine.root / LEGO_CERTIFICATE) == {f"*.{ZONE}"}
    machine.follow(LEGO, "dehydrated and other clients")
    assert pki.names_in(machine.root / f"var/lib/dehydrated/certs/{ZONE}/cert.pem") == BOTH
    [example] = recipes.blocks("docs/reference.md", "Library", "python")
    assert "Removed 1" in machine.shell(f"/opt/certbot/bin/python -c {shlex.quote(example)}")
    assert lab.account.txt() == []


def test_the_russian_quick_start_monitoring_and_upkeep(lab, boot):
    machine = boot()
    page = "docs/quickstart.ru.md"
    machine.follow(page, *(each for each in recipes.sections(page) if recipes.blocks(page, each)))
    assert certbot_names(machine) == BOTH
    machine.follow(MONITORING, "Monitoring", "With systemd", "With cron", "With Prometheus")
    metrics = machine.root / "var/lib/prometheus/node-exporter/freens.prom"
    assert "freens_status_ok 1" in metrics.read_text()
    assert cron(machine, "freens-status").ends(0) == ""
    machine.shell("systemctl start freens-status")

    machine.shell("chmod 644 /etc/freens/credentials.ini")
    machine.shell("systemctl start freens-status", status=1)
    assert "chmod 600" in machine.mail()
    machine.shell("chmod 600 /etc/freens/credentials.ini")
    lab.api.key = f"{KEY}2"
    cron(machine, "freens-status").ends(1, "rejected the API key")
    machine.shell("systemctl start freens-status", status=1)
    assert "Check dns_freens_api_key" in machine.mail()
    machine.write("key", f"dns_freens_api_key = {lab.api.key}\n")
    machine.follow(INSTALL, "Rotate the key")

    machine.follow(CERTBOT, "Add a name")
    assert certbot_names(machine) == {*BOTH, f"*.www.{ZONE}"}
    machine.follow("docs/zone.md", "Hosts under a wildcard record")
    machine.follow("docs/addresses.md", "Switching addresses")
    assert [line.partition(": ")[2] for line in lab.account.contents()] == [
        *["* A 192.0.2.20", "*.app A 192.0.2.1", "@ A 192.0.2.1", "app A 192.0.2.1"]
    ]
    machine.follow(INSTALL, "Virtual environment", "Upgrade", "Remove")
    left = machine.shell("find /etc /opt /usr/local -name '*freens*' -o -name 'certbot*'")
    assert (left, certbot_names(machine)) == ("", {*BOTH, f"*.www.{ZONE}"})


def test_the_single_file_and_the_lego_schedules(lab, boot, tmp_path):
    machine = boot()
    machine.follow(INSTALL, "Single file", "Store the key")
    machine.shell("! python3 -c 'import requests' 2>/dev/null")
    machine.follow(LEGO, "Run lego by hand", "Get a certificate", "With systemd", "With cron")
    certificate = machine.root / LEGO_CERTIFICATE
    assert lab.ca.validations() == 1  # lego-renew has taken over what was got by hand
    start_nginx(lab, machine, f"/{LEGO_CERTIFICATE}", f"/{LEGO_CERTIFICATE[:-3]}key")
    machine.shell("chown www-data /etc/freens/credentials.ini")
    assert cron(machine, "lego-freens").ends(0) == ""

    machine.shell(f"sed -i '/^DOMAINS/s/com/com www.{ZONE}/' /etc/freens/lego.conf")
    lab.api.fail("POST", 400)
    cron(machine, "lego-freens").ends(1, "HTTP 400")
    machine.shell("systemctl start lego-freens", status=1)
    assert "HTTP 400" in machine.mail()
    lab.api.reset()
    machine.shell("systemctl start lego-freens")
    await_served(certificate)

    machine.shell("systemctl stop nginx && nginx && mv /run/systemd/system /run/systemd/hidden")
    near = pki.write_certificates(tmp_path, [f"*.{ZONE}", f"www.{ZONE}"])[1].read_text()
    certificate.write_text(near.partition("-----BEGIN PRIVATE")[0])
    assert cron(machine, "lego-freens").ends(0) == ""
    await_served(certificate)
    machine.shell("rm /etc/init.d/nginx")
    assert "Could not reload nginx" in machine.shell("lego-renew --force", status=1)
    assert (machine.root / "var/lib/freens/reload-failed").exists()
    assert lab.account.txt() == []


def test_debians_certbot_by_hooks_and_by_the_package(lab, boot):
    machine = boot()
    machine.shell("apt-get install --yes certbot")
    machine.follow(INSTALL, "Store the key")
    machine.follow(CERTBOT, "Snap")
    assert machine.shell("certbot renew -q --force-renewal --no-random-sleep-on-renew") == ""
    assert machine.shell("freens-acme status -q") == ""
    machine.write("var/lib/freens/reload-failed", "nginx")
    assert "The last reload failed" in machine.shell("freens-acme status -q", status=1)

    machine.shell(f"certbot delete -n --cert-name {ZONE} && rm /usr/local/bin/freens-acme")
    machine.follow(INSTALL, "Debian package")
    machine.follow(CERTBOT, "Get a certificate")
    assert machine.shell("certbot renew -q --force-renewal --no-random-sleep-on-renew") == ""
    assert (certbot_names(machine), lab.account.txt()) == (BOTH, [])
    assert lab.ca.validations() >= 6
    machine.follow(INSTALL, "Remove")
    assert not (machine.root / "usr/bin/freens-acme").exists()


def start_relay(boot):
    relay = boot()
    relay.follow(INSTALL, "Debian package", "Store the key")
    relay.follow(RELAY, "Set it up")
    wait_until(lambda: ssl.get_server_certificate(("192.0.2.10", 8443)), "the relay")
    assert relay.shell("systemctl show --value -p User freens-relay") == "freens-relay\n"
    return relay


def test_the_relay_and_each_clients_recipe(lab, boot):
    machine = start_relay(boot)
    first = ssl.get_server_certificate(("192.0.2.10", 8443))
    machine.shell("certbot renew -q --force-renewal --no-random-sleep-on-renew")
    assert ssl.get_server_certificate(("192.0.2.10", 8443)) != first

    machine.follow(RELAY, "Grant a host its names", "Change its names", "Grant a subtree")
    machine.follow(RELAY, "Rotate a secret", "Try a secret", "Our plugin and our script")
    machine.shell(f"freens-acme check {ZONE} && apt-get install --yes lego")
    before = lab.ca.validations()
    machine.follow(RELAY, "lego, by httpreq", "lego, by RFC 2136", "certbot-dns-rfc2136", "acme.sh")
    validations = lab.ca.validations() - before
    assert (validations >= 6, lab.account.txt()) == (True, [])
    machine.follow(RELAY, "Watch it")
    assert "last challenge  20" in machine.shell("freens-acme grants")
    machine.follow(RELAY, "Revoke a host")
    assert "HTTP 401" in machine.shell(f"freens-acme check {ZONE}", status=1)
    log = machine.shell("systemctl stop freens-relay && journalctl -u freens-relay -o cat")
    assert log.count("web1 at ") == 2 * (validations + 1)  # and check's probe
    assert "Deactivated successfully" in log


def test_the_worked_example(lab, boot):
    relay = start_relay(boot)
    relay.follow(EXAMPLE, "2. Start the relay")
    for name in ("blue", "green"):
        host = boot()
        host.follow(INSTALL, "Debian package")
        host.write("root/relay.secret", (relay.root / f"root/{name}.secret").read_text())
        host.follow(EXAMPLE, "3. Get a certificate on each host")
        assert certbot_names(host) == {f"*.{ZONE}"}
    relay.follow(EXAMPLE, "4. Switch to green", "5. Know that it still works")
    [[address]] = network.ask(network.RESOLVER, f"app.{ZONE}", "A").answer
    assert address.address == "192.0.2.12"
    host.shell("systemctl start freens-status")
    relay.shell("freens-acme revoke green")
    host.shell("systemctl start freens-status", status=1)
    assert "knows no such secret" in host.mail()
