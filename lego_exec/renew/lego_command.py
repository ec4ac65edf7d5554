"""The lego that is installed: the flags that it knows, and those that it is given."""

from __future__ import annotations

import os
import re
import shlex
import shutil
import subprocess
import time
from pathlib import Path

from certbot_dns_freens.certificate import DAY, Certificate
from certbot_dns_freens.files import is_snap
from certbot_dns_freens.freens.errors import FreensError
from certbot_dns_freens.freens.threads import memoized

from .accounts import account_directories, check_layout
from .conf import LegoConf
from .decision import ONLY_IN_5, Need, Order
from .flags import VARIABLES, Flag, spelling, without_flags
from .lego_process import Run, run_lego

HELP_SECONDS = 30
CHECK_OFF = "--dns.propagation-disable-ans"
FIXED_WAIT = "--dns.propagation-wait"  # lego refuses it beside any way to turn its check off
FOR_SIDE_FILES = ("--pem", "--pfx", "--pfx.format", "--pfx.pass")
DECIDED_BY_US = ("--days", "--dynamic", "--force-cert-domains", *FOR_SIDE_FILES)
# A lego that lacks one of these does the same without it.
OPTIONAL = ("--ari-enable", "--ari-disable", "--disable-cn", "--dns.propagation-rns")
SECRETS = ("--hmac", "--pfx.pass")


class Lego:
    """The lego program. Versions are told by their flags: some builds call themselves `dev`."""

    def __init__(self, conf: LegoConf) -> None:
        self._conf = conf
        if is_snap(conf.program):
            raise FreensError(
                f"The program {conf.lego} is a snap. lego's snap is not allowed to run lego-freens "
                "or to write to LEGO_PATH.",
                "Install lego from your distribution or from lego's releases, and set LEGO in "
                f"{conf.path} to its path.",
            )
        # Only a wrapper can go by the settings. lego itself is asked once for all files.
        variables = frozenset((conf.environ if conf.is_wrapped else os.environ).items())
        self._flags = {"run": _known_flags(conf.program, variables, "run")}
        self._is_version_5 = ONLY_IN_5 in self._flags["run"]
        check_layout(conf, is_version_5=self._is_version_5)
        if not self._is_version_5:
            self._flags[""] = _known_flags(conf.program, variables)
            self._flags["renew"] = _known_flags(conf.program, variables, "renew")
        self.flags: set[str] = set().union(*self._flags.values())

    def check_script(self) -> None:
        """Raise an error if lego could not run our script, which it learns only mid-order."""
        conf = self._conf
        if not shutil.which(conf.script, path=conf.environ.get("PATH")):
            raise FreensError(
                f"lego's DNS script {conf.script} was not found or is not executable.",
                f"Set EXEC_PATH in {conf.path} to the path of lego-freens.",
            )

    def unknown_flags(self) -> list[str]:
        """Return the flags in LEGO_FLAGS that would make this lego fail."""
        names = [flag.name for flag in self._conf.flags if flag.name.startswith("--")]
        passed = [name for name in names if name not in (*DECIDED_BY_US, *OPTIONAL)]
        return [name for name in passed if not spelling(name, self.flags)]

    def can_ask(self, certificate: Certificate) -> bool:
        """Tell whether lego can ask the CA for its renewal time (ARI), and do nothing else."""
        if self._is_version_5:
            return True
        has_ari = not self._flags["renew"].isdisjoint({"--ari-disable", "--ari-enable"})
        # lego 4 counts whole days, and with none left it renews whatever it is told.
        return has_ari and certificate.expires - time.time() > 1.1 * DAY

    def run(self, order: Order, work: Path) -> Run:
        conf = self._conf
        # The script pauses by itself, and only where names share a record.
        environ = {"EXEC_POLLING_INTERVAL": "1", "EXEC_SEQUENCE_INTERVAL": "0"}
        environ |= without_flags(conf.environ) | {"LEGO_DISABLE_CNAME_SUPPORT": "true"}
        if conf.flag_value(FIXED_WAIT) is None:
            environ["LEGO_DNS_PROPAGATION_DISABLE_RNS"] = "true"
        flags = []
        for flag in self._further_flags(order):
            # Every user can read a command line.
            if flag.name in SECRETS and flag.value and f"${VARIABLES[flag.name]}" in self.flags:
                environ[VARIABLES[flag.name]] = flag.value
            elif flag.name != "--hmac" or self._may_register(order):
                flags.append(flag)
        return run_lego(conf, self._command(order, work, flags), environ, work)

    def _may_register(self, order: Order) -> bool:
        """Tell whether lego 4 may have to register. Behind a wrapper, its CA is not known."""
        conf = self._conf
        return not order.starts_from_old_files and not (conf.ca and account_directories(conf))

    def _command(self, order: Order, work: Path, flags: list[Flag]) -> list[str]:
        conf = self._conf
        shared = ["--accept-tos", "--email", conf.email, "--path", str(work), "--dns", "exec"]
        if conf.server:
            shared += ["--server", conf.server]
        for domain in conf.domains:
            shared += ["--domains", domain]
        if self._is_version_5:
            words = [flag.word(self.flags) for flag in flags]
            return [conf.lego, "run", *shared, *self._renewal_flags(order), *words]

        # Or an older lego would name its files after the old certificate's common name.
        shared += ["--filename", conf.stem]
        action = "renew" if order.starts_from_old_files else "run"
        after = self._renewal_flags(order) if action == "renew" else []
        # lego 4 takes some flags before the action, and some with one action alone.
        for flag in flags:
            if flag.name in self._flags[action]:
                after.append(flag.word(self.flags))
            elif flag.name not in self._flags["run"] | self._flags["renew"]:
                shared.append(flag.word(self.flags))
        return [conf.lego, *shared, action, *after]

    def _further_flags(self, order: Order) -> list[Flag]:
        """Return the owner's flags, less what this lego is not to get, and what we add to them."""
        conf = self._conf
        unused = [*DECIDED_BY_US, *(name for name in OPTIONAL if name not in self.flags)]
        flags = [flag for flag in conf.flags if flag.name not in unused]
        if order.key_type and conf.flag_value("--key-type") is None:
            flags.append(Flag("--key-type", order.key_type))
        # The script has asked every server. lego's own check fails if one of them is silent.
        if conf.flag_value(FIXED_WAIT) is None and conf.flag_value(CHECK_OFF) is None:
            flags.append(Flag(CHECK_OFF))
        # At a quieter level, lego 5 would hide our script's warnings and how far an order got.
        log_level = conf.flag_value("--log.level") or conf.environ.get("LEGO_LOG_LEVEL", "")
        if "--log.level" in self.flags and log_level.lower() != "debug":
            flags.append(Flag("--log.level", "info"))
        flags += [Flag(f"--{name}") for name in order.extra_formats.formats]
        if "pfx" in order.extra_formats.formats:
            flags.append(Flag("--pfx.pass", conf.pfx_password))
            if "--pfx.format" in self.flags:
                flags.append(Flag("--pfx.format", order.extra_formats.pfx_format))
        return flags

    def _renewal_flags(self, order: Order) -> list[str]:
        flags = ["--no-random-sleep"]  # the timer and the cron entry have already waited
        if order.need is Need.ARI_CHECK:
            # Not with --force-cert-domains, which orders again if the CA has added a name.
            return [*flags, "--renew-days=0" if self._is_version_5 else "--days=0"]
        if self._is_version_5 or "--force-cert-domains" in self.flags:
            flags.append("--force-cert-domains")
        flags.append("--renew-force" if self._is_version_5 else "--days=99999")
        if order.need is Need.NEW and (self._is_version_5 or "--ari-disable" in self.flags):
            flags.append("--ari-disable")
        return flags


@memoized
def _known_flags(lego: str, variables: frozenset[tuple[str, str]], *action: str) -> set[str]:
    """Return the flags that lego's help lists, its `$VARIABLES`, and its .pfx formats."""
    command = [lego, *action, "--help"]
    try:
        usage = subprocess.run(
            command,
            # Even for its help, lego makes its folder unless that exists.
            env=without_flags(dict(variables)) | {"LEGO_PATH": "/"},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
            timeout=HELP_SECONDS,
        )
    except OSError as error:
        remedy = "Install lego, or set LEGO in the config file to the path of the lego program."
        raise FreensError(f"Cannot run {lego}: {error.strerror}.", remedy) from None
    except subprocess.TimeoutExpired:
        raise FreensError(
            f"The command `{shlex.join(command)}` did not finish in {HELP_SECONDS} seconds.",
            "Check that LEGO in the config file is the path of a working lego program.",
        ) from None
    flags = set(re.findall(r"--[\w.-]+|\$LEGO_\w+|\b(?:DES|SHA256|PBMAC1)\b", usage.stdout))
    if not flags:
        problem = f"The program {lego} did not print lego's help text, so it may be broken."
        raise FreensError(problem, "To see what it prints, run:", (), [shlex.join(command)])
    return flags
