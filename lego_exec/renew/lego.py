"""The lego that is installed: the flags that it knows, and one run of it."""

from __future__ import annotations

import itertools
import re
import shlex
import shutil
import subprocess
import time
from pathlib import Path
from typing import NamedTuple

from certbot_dns_freens import console
from certbot_dns_freens.certificate import DAY, Certificate
from certbot_dns_freens.freens.errors import FreensError

from ..provider import CHALLENGE_LOG, read_challenge_log
from .conf import LegoConf, long_form
from .decision import Need, Order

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
        self.flags: set[str] = set().union(*self._flags.values())

    def check_script(self) -> None:
        """Raise an error if lego could not run our script, which it learns only mid-order."""
        conf = self._conf
        if not shutil.which(conf.script, path=conf.environ.get("PATH")):
            raise FreensError(f"{conf.script} is no program.", f"Correct EXEC_PATH in {conf.path}.")

    def unknown_flags(self) -> list[str]:
        return [
            flag for flag in self._conf.flag_names if flag[:2] == "--" and flag not in self.flags
        ]

    def can_ask(self, certificate: Certificate) -> bool:
        """Tell whether lego can ask the CA for its renewal time (ARI), and do nothing else."""
        if self._is_version_5:
            return True
        has_ari = not self._flags["renew"].isdisjoint({"--ari-disable", "--ari-enable"})
        # lego 4 counts whole days, and with none left it renews whatever it is told.
        return has_ari and certificate.expires - time.time() > 1.1 * DAY

    def run(self, order: Order, work: Path) -> Run:
        """Run lego in the folder `work`, and remove any record that it leaves."""
        log = work / "challenges"
        environ = self._environment(work, log)
        lines = []
        try:
            with subprocess.Popen(
                self._command(order, work),
                env=environ,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                errors="replace",
            ) as lego:
                try:
                    for line in lego.stdout or ():
                        lines.append(line)
                        if console.is_terminal():
                            console.say(line, end="")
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
        environ.pop("LEGO_CERT_NAME", None)  # it would move the files
        environ["LEGO_DISABLE_CNAME_SUPPORT"] = "true"
        if self._turns_check_off:
            environ["LEGO_DNS_PROPAGATION_DISABLE_RNS"] = "true"
            environ["LEGO_DNS_PROPAGATION_DISABLE_ANS"] = "true"
        return environ

    def _command(self, order: Order, work: Path) -> list[str]:
        conf = self._conf
        shared = ["--accept-tos", "--email", conf.email, "--path", str(work), "--dns", "exec"]
        if conf.server:
            shared += ["--server", conf.server]
        shared += self._flags_for_files(order)
        for domain in conf.domains:
            shared += ["--domains", domain]
        if self._is_version_5:
            return [conf.lego, "run", *shared, *self._flags_for_5(order)]

        # Or an older lego would name its files after the old certificate's common name.
        shared += ["--filename", conf.stem]
        # The script has asked every server. lego's own check fails if one of them is silent.
        if self._turns_check_off:
            newer = "--dns.propagation-disable-ans"
            shared.append(newer if newer in self._flags[""] else "--dns.disable-cp")
        action = "renew" if order.starts_from_old_files else "run"
        groups = self._users_flags(action)
        if action == "renew":
            groups[action] += self._flags_for_renew(order)
        return [conf.lego, *shared, *groups[""], action, *groups[action]]

    def _flags_for_files(self, order: Order) -> list[str]:
        """Return what LEGO_FLAGS leaves unsaid of the key and the formats."""
        conf = self._conf
        flags = []
        if order.key_type and conf.flag_value("--key-type", "-k") is None:
            flags += ["--key-type", order.key_type]
        flags += [f"--{name}" for name in order.formats if conf.switch(f"--{name}") is None]
        if "pfx" not in order.formats:
            return flags
        if "--pfx.format" in self.flags and conf.flag_value("--pfx.format") is None:
            flags += ["--pfx.format", order.pfx_format]
        # Every user can read a command line, so a password stays in the environment if it can.
        is_in_environment = "$LEGO_PFX_PASSWORD" in self.flags and conf.environ.get(
            "LEGO_PFX_PASSWORD"
        )
        if not is_in_environment and conf.flag_value("--pfx.pass", "--pfx.password") is None:
            flag = "--pfx.password" if "--pfx.password" in self.flags else "--pfx.pass"
            flags.append(f"{flag}={conf.pfx_password}")
        return flags

    def _flags_for_renew(self, order: Order) -> list[str]:
        # The timer and the cron entry have already waited a random time.
        flags = ["--no-random-sleep", "--days", "0" if order.need is Need.ARI_CHECK else "99999"]
        if order.need is Need.NEW:
            flags += [
                flag for flag in ("--ari-disable", "--force-cert-domains") if flag in self.flags
            ]
        return flags

    def _flags_for_5(self, order: Order) -> list[str]:
        flags = ["--no-random-sleep", "--force-cert-domains"]
        if order.need is not Need.ARI_CHECK:
            flags.append("--renew-force")
        if order.need is Need.NEW:
            flags.append("--ari-disable")
        return flags + self._users_flags("run")["run"]

    def _users_flags(self, action: str) -> dict[str, list[str]]:
        """Sort LEGO_FLAGS. lego 4 takes some before the action, and some with one action alone."""
        groups: dict[str, list[str]] = {"": [], action: [], "unused": []}
        group = ""
        for word in self._conf.flags:
            if word.startswith("-"):
                group = self._group_of(long_form(word.partition("=")[0]), action)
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
        """Return the flags that lego's help lists, and the variables, as `$NAME`."""
        lego = self._conf.lego
        try:
            usage = subprocess.run(
                [lego, *action, "--help"],
                # Even for its help, lego makes its folder unless that exists.
                env=self._conf.environ | {"LEGO_PATH": "/"},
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
        flags = set(re.findall(r"--[\w.-]+|\$LEGO_\w+", usage.stdout))
        if not flags:
            asked = shlex.join([lego, *action, "--help"])
            raise FreensError(f"`{asked}` lists no flags.", "Run it to see why.")
        return flags

    def _refuse_unmigrated(self) -> None:
        directory = self._conf.directory
        if any(directory.glob("accounts/*/*/keys/*.key")):
            migrate = shlex.join([self._conf.lego, "migrate", "--path", str(directory)])
            raise FreensError(
                f"{directory} is laid out for lego 4, so lego 5 would make a new account.",
                f"Back it up, and run `{migrate}`.",
            )
