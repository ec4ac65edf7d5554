"""Follow the manual's recipes that change a host's existing services, and check the services."""

import smtplib
import ssl

import pytest
from cryptography import x509

from ..lab.daemons import wait_until
from ..lab.world import ZONE
from . import recipes
from .common import (
    CERTBOT,
    CERTIFICATE,
    FORCE_RENEWAL,
    HOOK,
    LEGO,
    LEGO_CERTIFICATE,
    MONITORING,
    MOVING_IN,
    await_served,
    install_postfix,
    with_certificate,
)
from .smarthost import smarthost

pytestmark = pytest.mark.slow

LIVE = f"/etc/letsencrypt/live/{ZONE}"
MYAPP_PORT = 8443


def start_myapp(machine, directory, *unit_lines):
    """Start the service `myapp`, a TLS server that reads its certificate only at start-up."""
    files = f"-cert {directory}/fullchain.pem -cert_chain {directory}/fullchain.pem"
    server = f"openssl s_server -www -accept {MYAPP_PORT} {files} -key {directory}/privkey.pem"
    # With this line, `systemctl start` and `restart` return only when the server is listening.
    wait = f"bash -c 'until : </dev/tcp/127.0.0.1/{MYAPP_PORT}; do sleep 0.1; done'"
    lines = ["[Service]", f"ExecStart={server}", f"ExecStartPost={wait}", *unit_lines, ""]
    machine.write("etc/systemd/system/myapp.service", "\n".join(lines))
    machine.shell("systemctl daemon-reload && systemctl start myapp")


def test_service_is_still_restarted_after_moving_in_from_standalone(lab, boot):
    """The certificate's post_hook was the only thing that made the service load a renewal."""
    machine = with_certificate(boot(is_installed=True))
    start_myapp(machine, LIVE)
    conf = f"/etc/letsencrypt/renewal/{ZONE}.conf"
    machine.shell(f"""
        sed -i 's/^authenticator.*/authenticator = standalone/' {conf}
        sed -i '/^.renewalparams/a pre_hook = touch /stopped && systemctl stop myapp' {conf}
        sed -i '/^.renewalparams/a post_hook = systemctl start myapp' {conf}""")
    machine.follow(MOVING_IN[0], "From `--standalone`")
    machine.follow(*MOVING_IN)
    assert lab.ca.orders() == 2
    await_served(machine.root / CERTIFICATE, MYAPP_PORT)
    assert not (machine.root / "stopped").exists()


@pytest.mark.parametrize("client", ["certbot", "lego"])
def test_service_that_is_not_root_gets_each_renewed_certificate(boot, client):
    """The service sees the files through a read-only bind mount, as it would in a container."""
    machine = boot(is_installed=True)
    if client == "certbot":
        page, certificate, renew = CERTBOT, CERTIFICATE, FORCE_RENEWAL
    else:
        page, certificate, renew = LEGO, LEGO_CERTIFICATE, "lego-renew --force"
    machine.shell("useradd --system myapp")
    machine.follow(page, "Get a certificate")
    # The unit must exist before the hook runs, but it cannot start until the hook has run.
    machine.write("etc/systemd/system/myapp.service", "[Service]\nExecStart=true\n")
    machine.follow(page, "A service that does not run as root")
    start_myapp(machine, "/tls", "User=myapp", "BindReadOnlyPaths=/etc/myapp/tls:/tls")
    await_served(machine.root / certificate, MYAPP_PORT)
    machine.shell("! runuser -u nobody -- test -r /etc/myapp/tls/privkey.pem")

    first = (machine.root / certificate).read_bytes()
    machine.shell(renew)
    assert (machine.root / certificate).read_bytes() != first
    await_served(machine.root / certificate, MYAPP_PORT)

    machine.shell(f"freens-acme set app.{ZONE} A 192.0.2.1")
    machine.follow(MONITORING, "Watch another port or host")
    assert machine.run_job("freens-status") == []
    machine.shell("systemctl stop myapp")
    [mail] = machine.run_job("freens-status", 1)
    assert f"app.{ZONE}:{MYAPP_PORT}" in mail


def test_postfix_sni_table_is_rebuilt_after_a_renewal(boot):
    def serves_current_certificate():
        context = ssl.create_default_context()
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        with smtplib.SMTP(ZONE, local_hostname="client.example.net", timeout=30) as smtp:
            smtp.starttls(context=context)
            served = x509.load_der_x509_certificate(smtp.sock.getpeercert(binary_form=True))
        return served == x509.load_pem_x509_certificate((machine.root / CERTIFICATE).read_bytes())

    machine = with_certificate(boot(has_mailer=False, is_installed=True))
    install_postfix(machine)
    machine.shell(f"""
        umask 077
        echo '{ZONE} {LIVE}/privkey.pem {LIVE}/fullchain.pem' >/etc/postfix/sni
        postmap -F hash:/etc/postfix/sni
        postconf tls_server_sni_maps=hash:/etc/postfix/sni
        systemctl restart postfix""")
    assert serves_current_certificate()
    # Without the recipe, even a restart leaves the old certificate in the table.
    machine.shell(f"{FORCE_RENEWAL} && {HOOK} && systemctl restart postfix")
    assert not serves_current_certificate()

    machine.follow(CERTBOT, "Postfix with an SNI table")
    wait_until(serves_current_certificate, "Postfix to serve the renewed certificate")
    first = (machine.root / CERTIFICATE).read_bytes()
    assert machine.shell(FORCE_RENEWAL) == ""
    assert (machine.root / CERTIFICATE).read_bytes() != first
    wait_until(serves_current_certificate, "Postfix to serve the next certificate")
    assert machine.shell("stat -c %a /etc/postfix/sni.db") == "600\n"


def test_mail_recipes_keep_postfix_and_its_aliases(boot):
    def queued_recipients():
        machine.shell("while find /var/spool/postfix/maildrop -type f | grep .; do sleep 0.1; done")
        return machine.shell("mailq")

    machine = boot(has_mailer=False, is_installed=True)
    install_postfix(machine)
    # The lab has no internet, so keep outgoing mail in the queue, where the test can see it.
    machine.shell("postconf defer_transports=smtp && systemctl restart postfix")
    machine.shell("printf 'sales: alice@example.org' >>/etc/aliases")
    aliases = machine.shell("cat /etc/aliases")

    # When a user pastes a recipe into a shell, the remaining commands run even if one fails.
    [recipe] = recipes.blocks(MONITORING, "Mail to an outside address")
    assert "remove is disabled" in machine.shell(f"set +e\n{recipe}")
    machine.shell("postfix status && ! command -v msmtp")
    assert machine.shell("cat /etc/aliases").startswith(f"{aliases}\n")

    for _ in range(2):
        machine.follow(MONITORING, "Mail through an existing mail server")
    assert machine.shell("grep ^root: /etc/aliases") == "root: you@example.com\n"
    assert machine.shell("postalias -q sales /etc/aliases") == "alice@example.org\n"
    wait_until(lambda: queued_recipients().count("you@example.com") >= 2, "the test messages")
    machine.shell("postsuper -d ALL")
    machine.run_job("freens-status", 1)  # It fails because the host has no certificate.
    wait_until(lambda: "you@example.com" in queued_recipients(), "the alert")


def test_msmtp_recipe_keeps_existing_aliases_and_delivers_roots_mail(lab, boot):
    """The aliases are those that Debian's Exim leaves behind: root's mail goes to a local user."""
    machine = boot(has_mailer=False)
    aliases = "# /etc/aliases\npostmaster: root\nroot: alice\nsales: bob@example.org\n"
    machine.write("etc/aliases", aliases)
    with smarthost(lab) as received:
        machine.follow(MONITORING, "Mail to an outside address")
        machine.shell("echo 'Subject: Offer' | sendmail sales")
    [for_root, for_sales] = received
    assert "RCPT TO:<you@example.com>" in for_root
    assert "RCPT TO:<bob@example.org>" in for_sales
    assert machine.shell("cat /etc/aliases").startswith(aliases)
