"""The lego that is installed: the flags that it knows, and one run of it."""

from __future__ import annotations

import itertools
import re
import shlex
import subprocess
import time
from pathlib import Path
from typing import NamedTuple

from certbot_dns_freens import command
from certbot_dns_freens.certificate import DAY, Certificate
from certbot_dns_freens.freens.errors import FreensError

from ..provider import CHALLENGE_LOG, read_challenge_log
from .conf import LegoConf
from .stored import Need, StoredCertificate

HELP_SECONDS = 30
# lego refuses any of these beside our own way of turning its propagation check off.
PROPAGATION_FLAGS = r"--dns\.(disable-cp|propagation[.-](wait|disable-ans))"


class Run(NamedTuple):
    """The outcome of one run of lego."""

    status: int  # negative for a signal
    output: str
    has_challenged: bool

    @property
    def has_begun(self) -> bool:
        """Tell whether lego set out to get a certificate."""
        return self.has_challenged or "Trying renewal" in self.output


class Lego:
    """The lego program. Versions are told by their flags: some builds call themselves `dev`."""

    def __init__(self, conf: LegoConf) -> None:
        self._conf = conf
        self._flags = {"run": self._known_flags("run")}
        self._is_version_5 = "--deploy-hook" in self._flags["run"]
        self._turns_check_off = not any(re.match(PROPAGATION_FLAGS, f) for f in conf.flag_names)
        if self._is_version_5:
            self._refuse_unmigrated()
        else:
            self._flags[""] = self._known_flags()
            self._flags["renew"] = self._known_flags("renew")

    def unknown_flags(self) -> list[str]:
        known = set().union(*self._flags.values())
        return [flag for flag in self._conf.flag_names if flag[:2] == "--" and flag not in known]

    def can_ask(self, certificate: Certificate) -> bool:
        """Tell whether lego can ask the CA for its renewal time (ARI), and do nothing else."""
        if self._is_version_5:
            return True
        has_ari = not self._flags["renew"].isdisjoint({"--ari-disable", "--ari-enable"})
        # lego 4 counts whole days, and with none left it renews whatever it is told.
        return has_ari and certificate.expires - time.time() > 1.1 * DAY

    def run(
        self, stored: StoredCertificate, work: Path, need: Need, *, with_ari: bool = True
    ) -> Run:
        """Run lego in the folder `work`, and remove any record that it leaves."""
        log = work / "challenges"
        environ = self._environment(work, log)
        lines = []
        try:
            with subprocess.Popen(
                self._command(stored, work, need, with_ari),
                env=environ,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                errors="replace",
            ) as lego:
                try:
                    for line in lego.stdout or ():
                        lines.append(line)
                        if command.is_terminal():
                            command.say(line, end="")
                except BaseException:
                    lego.terminate()
                    raise
        finally:
            # lego asks for no clean-up after a signal.
            actions = read_challenge_log(log)
            if left := [each for each in actions if actions[each] == "present"]:
                cleanup = [self._conf.script, "cleanup", *itertools.chain(*left)]
                subprocess.run(cleanup, env=environ, stdout=subprocess.DEVNULL, check=False)
        return Run(lego.returncode, "".join(lines), has_challenged=log.exists())

    def _environment(self, work: Path, log: Path) -> dict[str, str]:
        # The script pauses by itself, and only where names share a record.
        environ = {"EXEC_POLLING_INTERVAL": "1", "EXEC_SEQUENCE_INTERVAL": "0"}
        environ |= self._conf.environ
        environ |= {"EXEC_PATH": self._conf.script, "LEGO_PATH": str(work), CHALLENGE_LOG: str(log)}
        environ["LEGO_DISABLE_CNAME_SUPPORT"] = "true"
        if self._turns_check_off:
            environ["LEGO_DNS_PROPAGATION_DISABLE_RNS"] = "true"
            environ["LEGO_DNS_PROPAGATION_DISABLE_ANS"] = "true"
        return environ

    def _command(
        self, stored: StoredCertificate, work: Path, need: Need, with_ari: bool
    ) -> list[str]:
        conf = self._conf
        shared = ["--accept-tos", "--email", conf.email, "--path", str(work), "--dns", "exec"]
        if conf.server:
            shared += ["--server", conf.server]
        if stored.key_type and not conf.flag_value("--key-type", "-k"):
            shared += ["--key-type", stored.key_type]
        shared += [f"--{name}" for name in stored.formats if conf.switch(f"--{name}") is None]
        for domain in conf.domains:
            shared += ["--domains", domain]
        if self._is_version_5:
            return [conf.lego, "run", *shared, *self._flags_for_5(need, with_ari)]

        # The script has asked every server. lego's own check fails if one of them is silent.
        if self._turns_check_off:
            newer = "--dns.propagation-disable-ans"
            shared.append(newer if newer in self._flags[""] else "--dns.disable-cp")
        action = "run" if need is Need.NEW else "renew"
        groups = self._users_flags(action)
        if action == "renew":
            # The timer and the cron entry have already waited a random time.
            groups[action] += [
                "--no-random-sleep",
                "--days",
                "0" if need is Need.ARI_CHECK else "99999",
            ]
            if not with_ari and "--ari-disable" in self._flags[action]:
                groups[action].append("--ari-disable")
        return [conf.lego, *shared, *groups[""], action, *groups[action]]

    def _flags_for_5(self, need: Need, with_ari: bool) -> list[str]:
        flags = ["--no-random-sleep", "--force-cert-domains"]
        if need is not Need.ARI_CHECK:
            flags.append("--renew-force")
        if need is Need.NEW or not with_ari:
            flags.append("--ari-disable")
        return flags + self._users_flags("run")["run"]

    def _users_flags(self, action: str) -> dict[str, list[str]]:
        """Sort LEGO_FLAGS. lego 4 takes some before the action, and some with one action alone."""
        groups: dict[str, list[str]] = {"": [], action: [], "unused": []}
        group = ""
        for word in self._conf.flags:
            if word.startswith("-"):
                group = self._group_of(word.partition("=")[0], action)
            groups[group].append(word)
        return groups

    def _group_of(self, flag: str, action: str) -> str:
        if flag in ("--days", "--renew-days", "--dynamic"):  # we have decided whether it is due
            return "unused"
        if self._is_version_5 or flag in self._flags[action]:
            return action
        if flag in self._flags["run"] | self._flags["renew"]:
            return "unused"
        return ""

    def _known_flags(self, *action: str) -> set[str]:
        lego = self._conf.lego
        try:
            usage = subprocess.run(
                [lego, *action, "--help"],
                env=self._conf.environ,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                errors="replace",
                timeout=HELP_SECONDS,
            )
        except OSError as error:
            remedy = f"Install lego, or correct LEGO in {self._conf.path}."
            raise FreensError(f"Cannot use {lego}: {error.strerror}.", remedy) from None
        except subprocess.TimeoutExpired:
            raise FreensError(f"{lego} did not answer in {HELP_SECONDS} s.") from None
        return set(re.findall(r"--[\w.-]+", usage.stdout))

    def _refuse_unmigrated(self) -> None:
        directory = self._conf.directory
        if any(directory.glob("accounts/*/*/keys/*.key")):
            migrate = shlex.join([self._conf.lego, "migrate", "--path", str(directory)])
            raise FreensError(
                f"{directory} is laid out for lego 4, so lego 5 would make a new account.",
                f"Back it up, and run `{migrate}`.",
            )
