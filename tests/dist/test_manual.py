"""Follow the manual's recipes on booted Debian systems, exactly as they are written.

Booting a system and installing the project is slow, so most tests follow several recipes in turn.
"""

import re
import shlex
import ssl

import pytest

from ..lab import network, pki
from ..lab.api import KEY
from ..lab.daemons import Pebble, wait_until
from ..lab.world import ZONE
from . import recipes
from .common import (
    BOTH,
    CERTBOT,
    CERTIFICATE,
    CLIENTS,
    DUE,
    FORCE_RENEWAL,
    HOOK,
    INSTALL,
    LEGO,
    LEGO_CERTIFICATE,
    MONITORING,
    MOVING_IN,
    RELAY,
    await_served,
    certbot_names,
    fetch_page,
    install_postfix,
    start_nginx,
    with_certificate,
)
from .conftest import EDITOR

pytestmark = pytest.mark.slow


def move_in(machine):
    """Make the certificate look as if it was issued with --manual, then move it to FreeNS."""
    conf = f"/etc/letsencrypt/renewal/{ZONE}.conf"
    machine.shell(f"sed -i '/^manual_/d; s/^authenticator.*/authenticator = manual/' {conf}")
    machine.shell(FORCE_RENEWAL, status=1)
    assert f"certbot renew --cert-name {ZONE}" in machine.shell("freens-acme status || true")
    machine.follow(*MOVING_IN)
    assert machine.shell(FORCE_RENEWAL) == ""
    assert machine.shell("ls /etc/letsencrypt/renewal") == f"{ZONE}.conf\n"


def test_existing_pip_certbot_keeps_working_through_install_and_removal(lab, boot):
    """The host's certbot also uses the nginx installer and webroot, and lego is added later."""
    machine = boot()
    # Install certbot as its own instructions for pip describe.
    machine.shell("apt-get install --yes python3-venv && python3 -m venv /opt/certbot")
    machine.shell("/opt/certbot/bin/pip install certbot && ln -s /opt/certbot/bin/certbot /usr/bin")
    machine.follow(INSTALL, "The script", "Store the key")
    machine.follow(CERTBOT, "Get a certificate")
    move_in(machine)
    start_nginx(lab, machine)
    machine.shell("mv /etc/nginx/sites-enabled/default /default")
    orders = lab.ca.orders()
    machine.follow(CERTBOT, "Install it in nginx")
    assert lab.ca.orders() == orders
    machine.shell("mv /default /etc/nginx/sites-enabled/ && systemctl reload nginx")
    machine.shell(f"certbot certonly -n --webroot -w /var/www/html -d www.{ZONE}")
    files = [machine.root / CERTIFICATE, machine.root / CERTIFICATE.replace(ZONE, f"www.{ZONE}")]
    await_served(files[0])
    machine.follow(MONITORING, "Watch from outside")

    machine.shell(DUE)
    old = [file.read_bytes() for file in files]
    machine.shell("systemctl start certbot-freens")
    assert [file.read_bytes() in old for file in files] == [False, False]
    await_served(files[0])

    machine.shell(f"rm {HOOK} && apt-get install --yes lego")
    machine.shell("packaging/install && systemctl start lego-freens")
    machine.follow(LEGO, "Get a certificate")
    machine.shell(f"test ! -e {HOOK} && test $(stat -c %a /etc/freens/lego.conf) = 600")
    assert pki.names_in(machine.root / LEGO_CERTIFICATE) == {f"*.{ZONE}"}
    [example] = recipes.blocks("docs/reference.md", "Library", "python")
    assert "Removed 1" in machine.shell(f"/opt/certbot/bin/python -c {shlex.quote(example)}")
    assert lab.account.txt() == []
    machine.follow(INSTALL, "Remove")
    machine.shell("certbot --version && test -e /etc/freens/lego.conf && ! command -v freens-acme")


def test_lego_page_takes_a_bare_host_to_a_site_served_by_nginx(boot, tmp_path):
    machine = boot()
    [settings] = recipes.blocks(LEGO, "Get a certificate", "ini")
    machine.write("settings", settings)
    machine.write("usr/bin/editor", f'{EDITOR}case $1 in *.conf) cat /settings >>"$1" ;; esac\n')
    machine.follow(LEGO, "Get a certificate")
    assert pki.names_in(machine.root / f"var/lib/lego/certificates/{ZONE}.crt") == BOTH
    recipe = "".join(recipes.blocks("README.md", "Serve it"))
    [lines] = recipes.blocks(LEGO, "Get a certificate", "nginx")
    assert machine.shell(re.sub(r"( *ssl_certificate.*\n)+", lines, recipe)).endswith("Hello\n")
    assert fetch_page(machine) == "Hello"

    # lego-renew must not execute another user's config file that is in the same directory.
    machine.shell("echo 'touch /ran' >/tmp/lego-other.conf && chown nobody /tmp/lego-other.conf")
    output = machine.shell("cp /etc/freens/lego.conf /tmp/a.conf && lego-renew /tmp/a.conf", 1)
    assert "has the same main domain" in output
    machine.shell("test ! -e /ran")

    # A restore from backup has brought back a blank config file with a different LEGO_PATH.
    # The certificate there is for a name that the served wildcard does not cover.
    near = pki.write_certificates(tmp_path, ["mail.example.com"], left=10)[1].read_text()
    machine.write("srv/lego/certificates/site.crt", near)
    machine.shell("sed 's|/var/lib|/srv|' packaging/lego.conf >/etc/freens/lego-old.conf")
    [mail] = machine.run_job("freens-status", 1)
    assert "The certificate in /srv/lego/certificates/site.crt is overdue" in mail


def test_dehydrated_and_acme_sh_recipes_renew_reload_and_are_monitored(lab, boot):
    machine = boot(is_installed=True)
    machine.follow("docs/other-clients.md", "dehydrated", "acme.sh")
    acme_sh = dict(re.findall(r"(\w+)='(\d+)'", machine.shell("cat /root/.acme.sh/*/*.com.conf")))
    renews_after = int(acme_sh["Le_NextRenewTime"]) - int(acme_sh["Le_CertCreateTime"])
    assert renews_after <= 30 * 86400
    assert pki.names_in(machine.root / f"var/lib/dehydrated/certs/{ZONE}/cert.pem") == BOTH
    served = machine.root / "etc/ssl/site.pem"
    assert (pki.names_in(served), lab.account.txt()) == (BOTH, [])
    start_nginx(lab, machine, "/etc/ssl/site.pem", "/etc/ssl/private/site.key")
    machine.follow(MONITORING, "Watch from outside")
    assert machine.run_job("freens-status") == []

    first, orders = served.read_bytes(), lab.ca.orders()
    machine.shell("sed -i '/^Le_NextRenewTime=/s/=.*/=1/' /root/.acme.sh/*/*.com.conf")
    machine.shell("echo RENEW_DAYS=9999 >/etc/dehydrated/conf.d/due.sh")
    for command in (
        machine.shell("crontab -l").split(maxsplit=5)[5],
        machine.shell("cat /etc/cron.d/dehydrated").split(maxsplit=2)[2],
    ):
        machine.shell(f"env -i HOME=/root PATH=/usr/bin:/bin sh -c {shlex.quote(command)}")
    assert (served.read_bytes() != first, lab.ca.orders()) == (True, orders + 2)
    await_served(served)
    assert machine.run_job("freens-status") == []


def test_certificate_replaces_a_dummy_loses_standalone_hooks_and_is_deleted(lab, boot):
    """Also check that `status` accepts a hook that only another user may execute."""
    machine = boot(is_installed=True)
    live, conf = f"/etc/letsencrypt/live/{ZONE}", f"/etc/letsencrypt/renewal/{ZONE}.conf"
    machine.write(f"{live[1:]}/fullchain.pem", lab.certificate.read_text())
    [recipe] = recipes.blocks(CERTBOT, "Get a certificate")
    assert "live directory exists" in machine.shell(recipe, status=1)
    machine.shell(recipe)
    machine.shell(f"certbot delete -n --cert-name {ZONE}-0001 && mv {live} /dummy && rm {conf}")
    assert certbot_names(with_certificate(machine)) == BOTH

    machine.write("usr/local/bin/admins", "#!/bin/sh\n")
    machine.shell("chown nobody /usr/local/bin/admins && chmod 744 /usr/local/bin/admins")
    hooks = ["renew_hook = /usr/local/bin/admins", "pre_hook = admins", "post_hook = admins"]
    machine.shell("".join(f"sed -i '/^.renewalparams/a {line}' {conf}\n" for line in hooks))
    assert (machine.shell("freens-acme status -q"), machine.run_job("freens-status")) == ("", [])
    machine.follow(MOVING_IN[0], "From `--standalone`")
    assert machine.shell(f"grep -c _hook {conf}") == "1\n"

    machine.write("usr/bin/editor", EDITOR.replace('"*.', '"'))
    machine.follow(LEGO, "Get a certificate")
    machine.follow(MONITORING, "Delete a certbot certificate", "Delete a lego certificate")
    assert machine.shell("find /etc/letsencrypt/archive /var/lib/lego/certificates -type f") == ""
    assert machine.run_job("lego-freens") == []


def test_russian_quick_start_and_later_maintenance_recipes_work(lab, boot):
    """After the quick start: add metrics, rotate the key, add mail servers, and add a name."""
    machine = boot()
    page = "docs/quickstart.ru.md"
    machine.follow(page, *(each for each in recipes.sections(page) if recipes.blocks(page, each)))
    assert fetch_page(machine) == "Hello"
    machine.follow(MONITORING, "Check your certificates", "With Prometheus")
    machine.shell("! PATH=/bin /etc/cron.daily/freens-metrics")
    metrics = machine.root / "var/lib/prometheus/node-exporter/freens.prom"
    assert "freens_status_ok 1" in metrics.read_text()

    machine.shell("chmod 644 /etc/freens/credentials.ini")
    [mail] = machine.run_job("freens-status", 1)
    assert "chmod 600" in mail
    machine.shell("chmod 600 /etc/freens/credentials.ini")
    lab.api.key = f"{KEY}2"
    machine.write("key", f"dns_freens_api_key = {lab.api.key}\n")
    machine.follow(INSTALL, "Rotate the key")

    live = f"/etc/letsencrypt/live/{ZONE}"
    machine.write(
        "etc/dovecot/local.conf",
        f"ssl_cert = <{live}/fullchain.pem\nssl_key = <{live}/privkey.pem\n",
    )
    install_postfix(machine)
    machine.shell("""
        apt-get install --yes dovecot-imapd
        postconf default_process_limit=1 max_idle=3600s
        systemctl restart postfix dovecot""")
    machine.follow(CERTBOT, "Postfix")
    wait_until(lambda: "on ports 25, 443, 993" in machine.shell("freens-acme status --all"), "mail")
    for way in ("true", "mv /run/systemd/system /run/systemd/hidden"):
        machine.shell(way)
        machine.shell(f"{FORCE_RENEWAL} --no-directory-hooks")
        assert "On ports 25, 443, 993, this host still" in machine.shell("freens-acme status -q")
        machine.shell(HOOK)
        wait_until(lambda: machine.shell("freens-acme status -q") == "", "the reloads")

    machine.follow(CERTBOT, "Add a name")
    assert certbot_names(machine) == {*BOTH, f"*.www.{ZONE}"}
    machine.follow("docs/addresses.md", "Point a name to a host")
    assert f"{ZONE}: app A 192.0.2.10" in lab.account.contents()
    machine.follow("docs/zone.md", "Check the zone", "Hosts under a wildcard record")
    machine.follow("docs/addresses.md", "Remove an address")
    assert [line.partition(": ")[2] for line in lab.account.contents()] == [
        *["* A 192.0.2.1", "*.app A 192.0.2.1", "@ A 192.0.2.1", "app A 192.0.2.1"]
    ]


def test_russian_quick_start_has_the_same_commands_as_the_readme():
    def commands(page, headings):
        blocks = [block for heading in headings for block in recipes.blocks(page, heading)]
        return re.sub(" +# .*", "", "".join(blocks))

    russian = "docs/quickstart.ru.md"
    english = commands("README.md", ["Quick start", "Serve it"])
    assert commands(russian, recipes.sections(russian)) == english


@pytest.mark.parametrize("certbot", ["no certbot", "certbot package"])
def test_quick_start_on_debian_13_serves_renews_and_sends_alerts(lab, boot, certbot):
    machine = boot(debian=13)
    assert machine.shell("cat /etc/debian_version").startswith("13.")
    if certbot == "certbot package":
        machine.shell("apt-get install --yes certbot")
    machine.follow("README.md", "Quick start", "Serve it")
    assert certbot_names(machine) == BOTH
    assert machine.shell(f"curl -fsS https://{ZONE}/ https://app.{ZONE}/") == "Hello\nHello\n"

    # Ansible runs the certbot command again, with nothing on standard input.
    [recipe] = recipes.blocks("README.md", "Quick start")
    assert "not yet due for renewal" in machine.shell(recipe[recipe.index("certbot certonly") :])
    assert lab.ca.orders() == 1
    assert machine.run_job("freens-status") == []

    first = (machine.root / CERTIFICATE).read_bytes()
    machine.shell(DUE)
    assert machine.run_job("certbot" if certbot == "certbot package" else "certbot-freens") == []
    assert (machine.root / CERTIFICATE).read_bytes() != first
    await_served(machine.root / CERTIFICATE)

    lab.api.key = f"{KEY}2"
    [mail] = machine.run_job("freens-status", 1)
    assert "rejected the API key" in mail
    assert "freens-status needs attention" in machine.log_in()


def test_two_hosts_keep_their_own_names_and_switch_the_shared_names(lab, boot):
    def who_answers(*prefixes):
        urls = " ".join(f"https://{prefix}{ZONE}/" for prefix in prefixes)
        return host_a.shell(f"curl -fsS {urls}").split()

    page = "docs/addresses.md"
    host_a, host_b = boot(is_installed=True), boot(is_installed=True)
    host_a.follow(page, "Create the address records", "Get a certificate on each host")
    [recipe] = recipes.blocks(page, "Get a certificate on each host")
    host_b.shell(recipe.replace("*.a.", "*.b."))
    hosts = {"a": (host_a, "192.0.2.10"), "b": (host_b, "192.0.2.20")}
    site = recipes.blocks("README.md", "Serve it")[-1].rpartition("curl")[0]
    for name, (machine, address) in hosts.items():
        assert certbot_names(machine) == {*BOTH, f"*.{name}.{ZONE}"}
        # The two systems share one network, so each nginx must listen only on its own address.
        machine.shell("apt-get install --yes nginx && rm /etc/nginx/sites-enabled/default")
        machine.shell(site.replace("listen ", f"listen {address}:").replace("Hello", name))
    shared_names, own_names = ["", "app."], ["a.", "app.a.", "b.", "app.b."]
    assert who_answers(*shared_names) == ["a", "a"]
    assert who_answers(*own_names) == ["a", "a", "b", "b"]

    host_b.follow(page, "Switch the shared names to host b")
    assert "192.0.2.20" in network.ask(network.RESOLVER, f"app.{ZONE}", "A").to_text()
    assert [line.partition(": ")[2] for line in lab.account.contents() if ".2.10" in line] == [
        *["*.a A 192.0.2.10", "a A 192.0.2.10"]
    ]
    assert who_answers(*shared_names) == ["b", "b"]
    assert who_answers(*own_names) == ["a", "a", "b", "b"]

    for machine, address in hosts.values():
        assert machine.run_job("freens-status") == []
        old = (machine.root / CERTIFICATE).read_bytes()
        machine.shell(DUE)
        assert machine.run_job("certbot-freens") == []
        assert (machine.root / CERTIFICATE).read_bytes() != old
        await_served(machine.root / CERTIFICATE, address=address)


def test_haproxy_serves_the_renewed_certificate_and_a_failed_reload_is_reported(boot):
    machine = with_certificate(boot(is_installed=True))
    machine.follow(CERTBOT, "HAProxy")
    machine.shell(f"mv {HOOK} /reload")  # The recipe's own hook must reload HAProxy.
    old = (machine.root / CERTIFICATE).read_bytes()
    machine.shell(DUE)
    assert machine.run_job("certbot-freens") == []
    assert (machine.root / CERTIFICATE).read_bytes() != old
    await_served(machine.root / CERTIFICATE)
    assert fetch_page(machine) == "Hello"
    assert machine.shell("stat -c %a /etc/haproxy/site.pem") == "600\n"

    machine.shell(f"mv /reload {HOOK} && echo oops >>/etc/haproxy/haproxy.cfg")
    machine.shell(HOOK, status=1)
    report = " ".join(machine.shell("freens-acme status -q", status=1).split())
    assert "reload of haproxy failed" in report
    assert f"to clear this alert: {HOOK}" in report
    machine.shell("systemctl stop haproxy")
    machine.shell(HOOK, status=1)
    assert "reload of haproxy failed" in machine.shell("freens-acme status -q", status=1)
    machine.shell(f"sed -i /oops/d /etc/haproxy/haproxy.cfg && systemctl start haproxy && {HOOK}")
    assert "reload" not in machine.shell("freens-acme status -q")


def test_alert_is_cleared_by_a_fix_by_ignoring_or_by_uninstalling(lab, boot):
    """Removing the last site causes a new alert. The last step also deletes the API key."""
    machine = with_certificate(boot(is_installed=True))
    machine.follow("README.md", "Serve it")
    lab.api.key = f"{KEY}2"
    machine.run_job("freens-status", 1)
    [command] = recipes.blocks(MONITORING, "Understand and clear an alert")
    assert command.strip() in machine.log_in()
    assert "rejected the API key" in " ".join(machine.shell(command, status=1).split())
    lab.api.reset()
    machine.follow(MONITORING, "Understand and clear an alert")
    assert "needs attention" not in machine.log_in()

    # The project has ended, and its zone is no longer delegated to FreeNS.
    lab.move_to_old_provider(ZONE)
    lab.publish()
    machine.run_job("freens-status", 1)
    assert "freens-status needs attention" in machine.log_in()
    machine.follow(MONITORING, "Ignore a certificate")
    assert "needs attention" not in machine.log_in()

    [remove_from_nginx] = re.findall("`(rm .*)`", recipes.sections(MONITORING)["Remove a site"])
    machine.shell(f"{remove_from_nginx}\nrm /etc/freens/status.ini")
    machine.follow(MONITORING, "Delete a certbot certificate")
    machine.shell("service nginx restart")
    assert machine.run_job("certbot-freens") == []
    [mail] = machine.run_job("freens-status", 1)
    assert "docs/monitoring.md#remove-a-site" in mail

    machine.shell("cp -p /etc/freens/credentials.ini /etc/freens/credentials.ini~")
    machine.follow(INSTALL, "Remove", "Delete and revoke the API key")
    assert "needs attention" not in machine.log_in()
    machine.shell('! grep -rlsF "$(cut -d" " -f3 /key)" /etc /opt /root /var/lib /var/log | grep .')


def test_certbot_and_lego_move_to_a_ca_that_requires_eab(lab, boot, tmp_path):
    hmac = "-" + "k" * 42 + "A"
    lab.registrar["example.net."] += ["other A 127.0.3.9"]
    lab.publish()
    other = Pebble(tmp_path / "other", lab.certificate, "127.0.3.9", {"kid-1": hmac})
    other.restart()
    machine = with_certificate(boot(is_installed=True))
    machine.follow(LEGO, "Get a certificate")
    variables = f"CA=https://other.example.net/dir KID=kid-1 HMAC={hmac}"
    machine.follow("docs/another-ca.md", "With certbot", "With lego", variables=variables)
    assert other.orders() == 2
    machine.shell(FORCE_RENEWAL)
    machine.shell("lego-renew --force")
    assert other.orders() == 4
    assert machine.run_job("freens-status") == []
    other.stop()


def test_single_file_renews_under_systemd_and_cron_and_keeps_file_owners(lab, boot, tmp_path):
    machine = boot()
    machine.follow(INSTALL, "Single file", "Store the key")
    machine.shell("! python3 -c 'import requests' 2>/dev/null")
    machine.shell("apt-get remove --yes python3-cryptography")
    machine.follow(LEGO, "lego 4 by hand")
    assert "apt-get install python3-cryptography" in machine.shell("lego-renew", status=1)
    machine.shell(
        "test ! -e /var/lib/lego/renew.lock && apt-get install --yes python3-cryptography"
    )
    machine.follow(LEGO, "Without the install script")
    machine.shell("cp packaging/cron/lego-freens /etc/cron.d/")
    certificate = machine.root / LEGO_CERTIFICATE
    assert lab.ca.validations() == 1  # lego-renew kept the certificate that lego got by hand.
    start_nginx(lab, machine, f"/{LEGO_CERTIFICATE}", f"/{LEGO_CERTIFICATE[:-3]}key")
    machine.shell("chown www-data /etc/freens/credentials.ini")
    assert machine.run_job("lego-freens") == []

    machine.shell(f"sed -i '/^DOMAINS/s/com/com www.{ZONE}/' /etc/freens/lego.conf")
    lab.api.fail("POST", 400)
    [mail] = machine.run_job("lego-freens", 1)
    assert "HTTP 400" in mail
    machine.shell("systemctl start lego-freens", status=1)
    [mail] = machine.mails()
    assert "HTTP 400" in mail
    lab.api.reset()
    key = f"/{LEGO_CERTIFICATE[:-3]}key"
    machine.shell("chgrp -R www-data /var/lib/lego && chmod -R g+rX /var/lib/lego")
    machine.shell(f"chown nobody '{key}' /var/lib/lego/certificates")
    list_owners = "stat -c '%n %U %G %a' /var/lib/lego /var/lib/lego/certificates/*"
    owners = machine.shell(list_owners)
    machine.shell("systemctl start lego-freens")
    await_served(certificate)
    assert (machine.shell(list_owners), len(pki.names_in(certificate))) == (owners, 2)
    assert f"{key} nobody www-data 640" in owners

    machine.shell("cp -a /var/lib/lego /mine && cp /etc/freens/lego.conf /key /mine/")
    machine.shell("printf '%s\\n' LEGO_PATH=/mine FREENS_CREDENTIALS=/mine/key >>/mine/lego.conf")
    machine.shell("chown -R nobody:nogroup /mine && chgrp www-data /mine/certificates/*.key")
    orders = lab.ca.orders()
    output = machine.shell("runuser -u nobody -- lego-renew --force /mine/lego.conf", status=1)
    assert f"Cannot replace /mine/certificates/_.{ZONE}.key, because the current user" in output
    assert "may not give the new file the same owner and group" in output
    assert lab.ca.orders() == orders

    machine.shell("systemctl stop nginx && nginx && mv /run/systemd/system /run/systemd/hidden")
    near = pki.write_certificates(tmp_path, [f"*.{ZONE}", f"www.{ZONE}"])[1].read_text()
    certificate.write_text(near.partition("-----BEGIN PRIVATE")[0])
    assert machine.run_job("lego-freens") == []
    await_served(certificate)
    machine.shell("rm /etc/init.d/nginx")
    assert "Could not reload nginx" in machine.shell("lego-renew --force", status=1)
    assert lab.account.txt() == []

    # The reload hook keeps failing for a stopped service until that service is disabled.
    marker = machine.root / "var/lib/freens/reload-failed"
    hook = marker.read_text().splitlines()[1]
    machine.shell("nginx -s stop && while grep -qsx nginx /proc/*/comm; do sleep 0.1; done")
    assert "Could not reload nginx" in machine.shell(hook, status=1)
    machine.shell(f"rm /etc/rc?.d/S??nginx && {hook}")
    assert not marker.exists()


def test_debian_package_installed_by_hand_renews_and_sends_alerts(lab, boot):
    machine = boot()
    machine.shell("rm -r dist")
    machine.follow(INSTALL, "Debian package", "Store the key")
    machine.follow(CERTBOT, "Get a certificate")
    assert machine.shell(FORCE_RENEWAL) == ""
    assert certbot_names(machine) == BOTH
    assert lab.account.txt() == []
    move_in(machine)
    lab.api.key = f"{KEY}2"
    [mail] = machine.run_job("freens-status", 1)
    assert "rejected the API key" in mail
    assert "freens-status needs attention" in machine.log_in()


def test_relay_recipes_let_each_client_get_a_certificate(lab, boot):
    machine = boot()
    machine.follow(RELAY, "Set it up")
    wait_until(lambda: ssl.get_server_certificate(("192.0.2.10", 8443)), "the relay")
    assert machine.shell("systemctl show --value -p User freens-relay") == "freens-relay\n"
    first = ssl.get_server_certificate(("192.0.2.10", 8443))
    machine.shell(FORCE_RENEWAL)
    assert ssl.get_server_certificate(("192.0.2.10", 8443)) != first

    machine.follow(RELAY, "Grant a host its names", "Change its names", "Grant a subtree")
    machine.follow(RELAY, "Rotate a secret")
    machine.follow(CLIENTS, "Try a secret", "Our plugin and our script")
    machine.shell(f"freens-acme check {ZONE} && apt-get install --yes lego")
    before = lab.ca.validations()
    machine.follow(
        CLIENTS, "lego, by httpreq", "lego, by RFC 2136", "certbot-dns-rfc2136", "acme.sh"
    )
    validations = lab.ca.validations() - before
    assert (validations >= 6, lab.account.txt()) == (True, [])
    machine.follow(RELAY, "Watch it", "Prometheus metrics")
    assert "last challenge  20" in machine.shell("freens-acme grants")
    metrics = machine.root / "var/lib/prometheus/node-exporter/freens-relay.prom"
    assert 'freens_relay_host_records{host="web1"} 0' in metrics.read_text()
    machine.follow(RELAY, "Revoke a host")
    assert "HTTP 401" in machine.shell(f"freens-acme check {ZONE}", status=1)
    log = machine.shell("systemctl stop freens-relay && journalctl -u freens-relay -o cat")
    assert log.count("web1 at ") == 2 * (validations + 1)  # The 1 is the test record of `check`.
    assert "Deactivated successfully" in log
