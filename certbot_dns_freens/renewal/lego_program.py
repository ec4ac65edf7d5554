"""The lego that is installed: which flags it knows, and the command line for each need."""

from __future__ import annotations

import re
import shlex
import subprocess
import time
from enum import Enum

from ..freens.errors import FreensError
from .certificate import DAY, Certificate
from .lego_conf import LegoConf

HELP_SECONDS = 30


class Need(Enum):
    NEW = "a certificate that follows no earlier one"
    RENEWAL = "a successor, by the same account at the same CA"
    ASK = "nothing, unless the CA wants an early renewal"


class Lego:
    """Versions are told by their flags, since some builds call themselves `dev`."""

    def __init__(self, conf: LegoConf) -> None:
        self._conf = conf
        self._flags = {"run": self._known_flags("run")}
        self._is_version_5 = "--deploy-hook" in self._flags["run"]
        if self._is_version_5:
            self._refuse_unmigrated()
        else:
            self._flags[""] = self._known_flags()
            self._flags["renew"] = self._known_flags("renew")

    def unknown_flags(self) -> list[str]:
        known = set().union(*self._flags.values())
        given = [word.partition("=")[0] for word in self._conf.flags if word.startswith("--")]
        return [flag for flag in given if flag not in known]

    def can_ask(self, certificate: Certificate) -> bool:
        """lego 4 counts whole days, and with none left it renews whatever it is told."""
        if self._is_version_5:
            return True
        has_ari = not self._flags["renew"].isdisjoint({"--ari-disable", "--ari-enable"})
        return has_ari and certificate.expires - time.time() > 1.1 * DAY

    def command(self, need: Need, *, may_replace: bool) -> list[str]:
        """A CA refuses an order that `replaces` a certificate of another CA or account."""
        conf = self._conf
        shared = ["--accept-tos", "--email", conf.email, "--path", str(conf.directory)]
        shared += ["--dns", "exec"]
        if conf.server:
            shared += ["--server", conf.server]
        for domain in conf.domains:
            shared += ["--domains", domain]
        if self._is_version_5:
            return [conf.lego, "run", *shared, *self._flags_for_5(need, may_replace)]

        # The script has asked every server. lego's own check fails if one of them is silent.
        newer = "--dns.propagation-disable-ans"
        shared.append(newer if newer in self._flags[""] else "--dns.disable-cp")
        action = "run" if need is Need.NEW else "renew"
        groups = self._users_flags(action)
        if action == "renew":
            # The timer and the cron entry have already waited a random time.
            groups[action] += ["--no-random-sleep", "--days", "0" if need is Need.ASK else "99999"]
            if need is Need.RENEWAL and not may_replace and "--ari-disable" in self._flags[action]:
                groups[action].append("--ari-disable")
        return [conf.lego, *shared, *groups[""], action, *groups[action]]

    def _flags_for_5(self, need: Need, may_replace: bool) -> list[str]:
        flags = ["--no-random-sleep", "--force-cert-domains"]
        if need is not Need.ASK:
            flags.append("--renew-force")
            if need is Need.NEW or not may_replace:
                flags.append("--ari-disable")
        return flags + self._conf.flags

    def _users_flags(self, action: str) -> dict[str, list[str]]:
        """lego 4 takes some flags before the action, some after it, and some with one alone."""
        groups: dict[str, list[str]] = {"": [], action: [], "unused": []}
        group = ""
        for word in self._conf.flags:
            if word.startswith("-"):
                group = self._group_of(word.partition("=")[0], action)
            groups[group].append(word)
        return groups

    def _group_of(self, flag: str, action: str) -> str:
        if flag in ("--days", "--dynamic"):  # we have decided whether it is due
            return "unused"
        if flag in self._flags[action]:
            return action
        if flag in self._flags["run"] | self._flags["renew"]:
            return "unused"
        return ""

    def _known_flags(self, *action: str) -> set[str]:
        return set(
            re.findall(r"--[\w.-]+", output_of(self._conf, self._conf.lego, *action, "--help"))
        )

    def _refuse_unmigrated(self) -> None:
        directory = self._conf.directory
        if any(directory.glob("accounts/*/*/keys/*.key")):
            migrate = shlex.join([self._conf.lego, "migrate", "--path", str(directory)])
            raise FreensError(
                f"{directory} is laid out for lego 4, so lego 5 would make a new account.",
                f"Back it up, and run `{migrate}`.",
            )


def output_of(conf: LegoConf, *command: str) -> str:
    try:
        run = subprocess.run(
            command,
            env=conf.environ,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
            timeout=HELP_SECONDS,
        )
    except OSError as error:
        problem = f"Cannot use {command[0]}: {error.strerror}."
        raise FreensError(problem, "Check LEGO and EXEC_PATH in lego.conf.") from None
    except subprocess.TimeoutExpired:
        raise FreensError(f"{command[0]} did not answer in {HELP_SECONDS} s.") from None
    return run.stdout
