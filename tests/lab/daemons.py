"""Run the lab's servers: NSD (authoritative DNS), Unbound (resolver) and Pebble (ACME CA)."""

import itertools
import json
import os
import re
import signal
import socket
import subprocess
import time
from contextlib import suppress

import dns.exception

from . import network

NEGATIVE_TTL = 3600


def wait_until(condition, what, seconds=30):
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        with suppress(OSError, EOFError, dns.exception.DNSException):
            if condition():
                return
        time.sleep(0.01)
    raise TimeoutError(f"gave up waiting for {what}")


class Daemon:
    def __init__(self, directory, address, port):
        directory.mkdir()
        self.directory = directory
        self.address = address
        self.log = directory / "log"
        self._port = port
        self._process = None

    def _launch(self, *command, **environment):
        self.stop()
        with self.log.open("a") as log:
            self._process = subprocess.Popen(
                command,
                cwd=self.directory,
                env={**os.environ, **environment},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        wait_until(self._is_listening, f"{command[0]}; see {self.log}")

    def _is_listening(self):
        with socket.socket() as probe:
            return probe.connect_ex((self.address, self._port)) == 0

    def stop(self):
        if self._process:
            os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()
            self._process = None
            wait_until(lambda: not self._is_listening(), "a port to close")


class Nsd(Daemon):
    _serials = itertools.count(1)

    def __init__(self, directory, address):
        super().__init__(directory, address, network.UNFILTERED_DNS_PORT)
        self._zones = {}

    def serve(self, zones):
        """Replace all the zones of this server, and wait until it serves the new data.

        `zones` maps each zone's name to a list of zone file lines.
        """
        changed = {
            name: list(lines) for name, lines in zones.items() if self._zones.get(name) != lines
        }
        serial = next(self._serials)
        for name, lines in changed.items():
            soa = f"@ 3600 SOA a.freens.ru. lab.invalid. {serial} 3600 600 86400 {NEGATIVE_TTL}"
            path = self.directory / f"{name}zone"
            path.with_suffix(".new").write_text("\n".join(["$TTL 60", soa, *lines, ""]))
            # NSD reloads a zone file only if its modification time has changed.
            os.utime(path.with_suffix(".new"), (serial, serial))
            path.with_suffix(".new").replace(path)
        if not self._process or zones.keys() != self._zones.keys():
            self._start(zones)
        elif changed:
            self._process.send_signal(signal.SIGHUP)
        self._zones = {name: list(lines) for name, lines in zones.items()}
        for name in changed:
            wait_until(lambda name=name: self._serial(name) == serial, f"{name}; see {self.log}")

    def _serial(self, zone):
        answer = network.ask(self.address, zone, "SOA").answer
        return answer and answer[0][0].serial

    def _start(self, zones):
        config = f"""
            server:
                ip-address: {self.address}@53
                ip-address: {self.address}@{network.UNFILTERED_DNS_PORT}
                username: ""
                database: ""
                pidfile: ""
                zonesdir: "{self.directory}"
                xfrdir: "{self.directory}"
                xfrdfile: ""
                zonelistfile: "zone.list"
                xfrd-reload-timeout: 0
                rrl-size: 1
                rrl-ratelimit: 0
                rrl-whitelist-ratelimit: 0
            remote-control:
                control-enable: no
        """
        config += "".join(f'zone:\n name: "{name}"\n zonefile: "{name}zone"\n' for name in zones)
        (self.directory / "nsd.conf").write_text(config)
        self._launch("nsd", "-d", "-c", "nsd.conf")


class Unbound(Daemon):
    def __init__(self, directory):
        super().__init__(directory, network.RESOLVER_FOR_CA, 53)
        (directory / "hints").write_text(f". 3600 NS ns.root.\nns.root. 3600 A {network.ROOT}\n")

    def restart(self):
        """Restart the resolver with an empty cache, as if all cached answers had expired."""
        (self.directory / "unbound.conf").write_text(f"""
            server:
                interface: {network.RESOLVER}
                interface: {network.RESOLVER}@{network.UNFILTERED_DNS_PORT}
                interface: {network.RESOLVER_FOR_CA}
                outgoing-interface: {network.RESOLVER}
                # Use few ports: shuffling all ports at each start takes 10% of the test time.
                outgoing-port-avoid: 0-65535
                outgoing-port-permit: 20000-20999
                outgoing-range: 512
                access-control: 127.0.0.0/8 allow_snoop
                do-not-query-localhost: no
                do-ip6: no
                so-reuseport: no
                module-config: iterator
                root-hints: "{self.directory}/hints"
                directory: "{self.directory}"
                username: ""
                chroot: ""
                pidfile: ""
                use-syslog: no
                log-queries: yes
        """)
        self._launch("unbound", "-d", "-c", "unbound.conf")

    def questions(self):
        """Return the names that clients other than the CA have looked up through this resolver."""
        asked = re.findall(r"info: (127\S+) (\S+) \S+ IN$", self.log.read_text(), re.MULTILINE)
        return [name.lower() for client, name in asked if client != network.RESOLVER_FOR_CA]


class Pebble(Daemon):
    DIRECTORY = "https://ca.example.net/dir"
    # `make compat` sets this to a newer Pebble, which supports ARI and large DNS responses.
    NEWER = os.environ.get("PEBBLE")

    def __init__(self, directory, certificate, address=network.CA, eab_keys=None):
        super().__init__(directory, address, network.HTTPS_PORT)
        self.starts = 0
        config = {
            "listenAddress": f"{address}:{network.HTTPS_PORT}",
            "managementListenAddress": f"{address}:15000",
            "httpPort": 80,
            "certificate": str(certificate),
            "privateKey": str(certificate),
            "externalAccountBindingRequired": bool(eab_keys),
            "externalAccountMACKeys": eab_keys or {},
        }
        (directory / "pebble.json").write_text(json.dumps({"pebble": config}))

    def restart(self, accept_everything=False, reuse_authorizations=False):
        self.starts += 1
        self._launch(
            self.NEWER or "pebble",
            *["-config", "pebble.json", "-dnsserver", f"{network.RESOLVER_FOR_CA}:53"],
            PEBBLE_VA_ALWAYS_VALID=str(int(accept_everything)),
            PEBBLE_VA_NOSLEEP="1",
            PEBBLE_WFE_NONCEREJECT="0",
            PEBBLE_AUTHZREUSE="100" if reuse_authorizations else "0",
        )

    def validations(self):
        """Return the number of challenges that Pebble has tried to validate.

        If an account orders the same name again, the number can be lower than expected: Pebble
        reuses one valid authorization in a hundred even when reuse is turned off. So a test that
        needs a renewal to run a validation should order two names.
        """
        return self.log.read_text().count("Pulled a task from the Tasks queue")

    def orders(self):
        return self.log.read_text().count("Added order")
