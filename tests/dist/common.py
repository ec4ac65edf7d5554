"""Constants and helpers that are shared by the tests on booted Debian systems."""

import ssl

from cryptography import x509

from ..lab import pki
from ..lab.daemons import wait_until
from ..lab.world import ZONE

INSTALL, CERTBOT, LEGO = "docs/install.md", "docs/certbot.md", "docs/lego.md"
MONITORING, RELAY, CLIENTS = "docs/monitoring.md", "docs/relay.md", "docs/relay-clients.md"
MOVING_IN = ("docs/moving-in.md", "From `--manual`, webroot or another plugin")
HOOK = "/etc/letsencrypt/renewal-hooks/deploy/reload"
# This command makes all of certbot's certificates due for renewal.
DUE = "sed -i '1i renew_before_expiry = 9 years' /etc/letsencrypt/renewal/*.conf"
CERTIFICATE = f"etc/letsencrypt/live/{ZONE}/cert.pem"
LEGO_CERTIFICATE = f"var/lib/lego/certificates/_.{ZONE}.crt"
FORCE_RENEWAL = "certbot renew -q --force-renewal --no-random-sleep-on-renew"
BOTH = {ZONE, f"*.{ZONE}"}
SITE = f"""server {{
    listen 443 ssl;
    server_name {ZONE} *.{ZONE};
    ssl_certificate /old.pem;
    ssl_certificate_key /old.pem;
}}
"""


# The real certbot snap can only be installed from the Snap Store. This script imitates the snap by
# giving Debian's certbot the snap's paths and timer.
SNAP = """
apt-get install --yes certbot
systemctl disable --now certbot.timer
mv /usr/bin/certbot /usr/bin/snap
mkdir -p /snap/bin && ln -s /usr/bin/snap /snap/bin/certbot && ln -s /snap/bin/certbot /usr/bin/
for kind in timer service; do
    mv /lib/systemd/system/certbot.$kind /etc/systemd/system/snap.certbot.renew.$kind
done
systemctl enable --now snap.certbot.renew.timer
"""


def with_certificate(machine):
    """Get a certificate with certbot as the manual describes, and return the machine."""
    machine.follow(CERTBOT, "Get a certificate")
    return machine


def certbot_names(machine):
    return pki.names_in(machine.root / CERTIFICATE)


def start_nginx(lab, machine, pem="/old.pem", key="/old.pem"):
    machine.write("old.pem", lab.certificate.read_text())
    site = SITE.replace("certificate /old.pem", f"certificate {pem}")
    machine.write("etc/nginx/conf.d/site.conf", site.replace("key /old.pem", f"key {key}"))
    machine.shell("apt-get install --yes nginx")


def await_served(path, port=443, address="192.0.2.1"):
    """Wait until a TLS server presents the certificate that is stored at `path`."""

    def is_served():
        pem = ssl.get_server_certificate((address, port)).encode()
        return x509.load_pem_x509_certificate(pem) == wanted

    wanted = x509.load_pem_x509_certificate(path.read_bytes())
    wait_until(is_served, f"port {port} to serve {path}")


def fetch_page(machine):
    """Return the page at https://app.dev.example.com/, after verifying its certificate."""
    address = f"--resolve app.{ZONE}:443:192.0.2.1"
    return machine.shell(f"curl -fsS {address} https://app.{ZONE}/").strip()


def install_postfix(machine):
    machine.shell(f"""
        echo 'postfix postfix/mailname string {ZONE}' | debconf-set-selections
        apt-get install --yes postfix
        postconf myhostname={ZONE}""")
