"""The `Lab` class, which starts all the lab's servers and connects them.

After `Lab.reset`, the FreeNS account holds one zone, dev.example.com, and example.com delegates
that zone to a.freens.ru and b.freens.ru.
"""

import signal
import subprocess

from . import network, pki
from .account import Account
from .api import Api
from .daemons import Nsd, Pebble, Unbound

ZONE = "dev.example.com"
IDN_ZONE = "xn--e1afmkfd.xn--p1ai"
FREENS = ("a.freens.ru.", "b.freens.ru.")
HTTPS_NAMES = ["freens.ru", "*.example.net", "*.api.letsencrypt.org"]


class Lab:
    def __init__(self, directory):
        # Under `nohup make test &` these signals are ignored, and child processes would inherit
        # that. A handler is not inherited, so the tests can still send the signals.
        for number in (signal.SIGHUP, signal.SIGINT):
            if signal.getsignal(number) == signal.SIG_IGN:
                signal.signal(number, lambda *_: None)
        self.network = network.Network(directory)
        self.authority_pem, certificate = pki.write_certificates(directory, HTTPS_NAMES)
        self.certificate = certificate
        self.trust("/etc/ssl/certs/ca-certificates.crt")
        self._root = Nsd(directory / "root", network.ROOT)
        self._tld = Nsd(directory / "tld", network.TLD)
        self._registrar = Nsd(directory / "registrar", network.REGISTRAR)
        self.servers = {
            "a": Nsd(directory / "a", network.SERVER_A),
            "b": Nsd(directory / "b", network.SERVER_B),
        }
        self.old_provider = Nsd(directory / "old", network.OLD_PROVIDER)
        self.account = Account(self.servers)
        self.api = Api(self.account, certificate)
        self.resolver = Unbound(directory / "unbound")
        self.ca = Pebble(directory / "pebble", certificate)
        self.ca.restart()
        self.reset()

    def trust(self, bundle):
        """Mount the lab's CA certificate over a CA bundle, so that clients trust it by default."""
        network.run("mount", "--bind", self.authority_pem, bundle)

    def trust_in(self, python):
        command = [python, "-c", "import certifi; print(certifi.where())"]
        self.trust(subprocess.check_output(command, text=True).strip())

    def reset(self):
        self.network.reset()
        self.api.reset()
        self.account.reset()
        self.account.add_zone(ZONE, "@ A 192.0.2.1", "www A 192.0.2.1")
        at_registrar = "NS ns.example.net."
        self.tlds = {
            "com.": [f"example {at_registrar}"],
            "net.": [f"example {at_registrar}", f"ns.example A {network.REGISTRAR}"],
            "org.": [f"letsencrypt {at_registrar}"],
            "ru.": [f"freens {at_registrar}"],
            "xn--p1ai.": [],
        }
        self.registrar = {
            "example.com.": [],
            "example.net.": [
                f"ns A {network.REGISTRAR}",
                f"ca A {network.CA}",
                f"relay A {network.RELAY}",
                f"old A {network.OLD_PROVIDER}",
            ],
            "letsencrypt.org.": [f"*.api A {network.API}"],
            "freens.ru.": [
                f"@ A {network.API}",
                f"a A {network.SERVER_A}",
                f"b A {network.SERVER_B}",
            ],
        }
        self.delegate(ZONE)
        self.publish()
        for log in (self.resolver.log, self.ca.log):
            log.write_text("")

    def delegate(self, zone, servers=FREENS):
        """Replace a zone's NS records in its parent zone. Call `publish` to serve the change."""
        owner = f"{zone}."
        parent = next(
            records
            for name, records in [*self.registrar.items(), *self.tlds.items()]
            if owner.endswith(f".{name}")
        )
        stale = (f"{owner} NS ", f"{zone.rpartition('.')[0]} NS ")
        parent[:] = [record for record in parent if not record.startswith(stale)]
        parent += [f"{owner} NS {server}" for server in servers]

    def move_to_old_provider(self, zone, also=()):
        """Delegate a zone to a name server of another provider, which has none of its records."""
        self.old_provider.serve({f"{zone}.": ["@ NS old.example.net."]})
        self.delegate(zone, ["old.example.net.", *also])

    def publish(self):
        servers = [f"ns.root. A {network.ROOT}", f"tld.root. A {network.TLD}", "@ NS ns.root."]
        self._root.serve({".": servers + [f"{name} NS tld.root." for name in self.tlds]})
        self._tld.serve({name: ["@ NS tld.root.", *lines] for name, lines in self.tlds.items()})
        self._registrar.serve(
            {name: ["@ NS ns.example.net.", *lines] for name, lines in self.registrar.items()}
        )
        self.account.publish()
        self.resolver.restart()

    def time_passes(self):
        """Simulate a long wait: bring the name servers up to date and clear the resolver cache."""
        self.account.catch_up()
        self.resolver.restart()

    def served(self, label, name):
        """Return the TXT values that a FreeNS name server has for `name`. `label` is "a" or "b"."""
        answer = network.ask(self.servers[label].address, name).answer
        return {
            item.strings[0].decode() for rrset in answer for item in rrset if rrset.rdtype == 16
        }
