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

from ..provider import CHALLENGE_LOG, error_log_beside, read_challenge_log
from .accounts import check_layout
from .conf import LegoConf
from .decision import ONLY_IN_5, Need, Order
from .flags import Flag, spelling
from .side_files import content_of

HELP_SECONDS = 30
MAX_CAUSE_LINES = 8
CHECK_OFF = "--dns.propagation-disable-ans"
FIXED_WAIT = "--dns.propagation-wait"  # lego refuses it beside any way to turn its check off
DECIDED_BY_US = ("--days", "--dynamic")
# A lego that lacks one of these does the same without it.
OPTIONAL = (
    "--ari-enable",
    "--ari-disable",
    "--disable-cn",
    "--dns.propagation-rns",
    "--pfx.format",
)


class Run(NamedTuple):
    """The outcome of one run of lego."""

    status: int  # negative for a signal
    output: str
    has_begun: bool  # to get a certificate
    has_challenged: bool
    script_errors: str

    @property
    def cause(self) -> list[str]:
        """Return why it failed, each line once: lego's last message, and our script's errors."""
        last = re.split(r"(?m)^\d{4}[/-]\d\d[/-]\d\d[ T]\S+ ", self.output.strip())[-1]
        if self.script_errors and "error presenting token" in last:  # which only repeats them
            last = ""
        lines = last.splitlines()[:MAX_CAUSE_LINES] + self.script_errors.splitlines()
        return list(dict.fromkeys(line.expandtabs(2) for line in lines))


class Lego:
    """The lego program. Versions are told by their flags: some builds call themselves `dev`."""

    def __init__(self, conf: LegoConf) -> None:
        self._conf = conf
        if Path(conf.program).name == "snap":
            raise FreensError(
                f"{conf.lego} is a snap, which can neither run our script nor write to LEGO_PATH.",
                f"Install another lego, and name it in LEGO in {conf.path}.",
            )
        self._flags = {"run": self._known_flags("run")}
        self._is_version_5 = ONLY_IN_5 in self._flags["run"]
        check_layout(conf, is_version_5=self._is_version_5)
        if not self._is_version_5:
            self._flags[""] = self._known_flags()
            self._flags["renew"] = self._known_flags("renew")
        self.flags: set[str] = set().union(*self._flags.values())

    def check_script(self) -> None:
        """Raise an error if lego could not run our script, which it learns only mid-order."""
        conf = self._conf
        if not shutil.which(conf.script, path=conf.environ.get("PATH")):
            raise FreensError(f"{conf.script} is no program.", f"Correct EXEC_PATH in {conf.path}.")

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
        """Run lego in the folder `work`, and remove any record that it leaves."""
        log = work / "challenges"
        environ = self._environment(order, work, log)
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
                        # What lego says of its folder, such as to back it up, holds for ours.
                        lines.append(line.replace(str(work), str(self._conf.directory)))
                        if console.is_terminal():
                            console.say(lines[-1], end="")
                except BaseException:
                    lego.terminate()
                    raise
        finally:
            # lego asks for no clean-up after a signal.
            actions = read_challenge_log(log)
            if left := [each for each in actions if actions[each] == "present"]:
                cleanup = [self._conf.script, "cleanup", *itertools.chain(*left)]
                subprocess.run(cleanup, env=environ, stdout=subprocess.DEVNULL, check=False)
        errors = content_of(error_log_beside(log)).decode(errors="replace")
        output = "".join(lines)
        has_begun = log.exists() or "Trying renewal" in output
        return Run(lego.returncode, output, has_begun, log.exists(), errors)

    def _environment(self, order: Order, work: Path, log: Path) -> dict[str, str]:
        conf = self._conf
        # The script pauses by itself, and only where names share a record.
        environ = {"EXEC_POLLING_INTERVAL": "1", "EXEC_SEQUENCE_INTERVAL": "0"}
        environ |= conf.environ
        environ |= {"EXEC_PATH": conf.script, "LEGO_PATH": str(work), CHALLENGE_LOG: str(log)}
        environ.pop("LEGO_CERT_NAME", None)  # it would move the files
        environ["LEGO_DISABLE_CNAME_SUPPORT"] = "true"
        if conf.flag_value(FIXED_WAIT) is None:
            environ["LEGO_DNS_PROPAGATION_DISABLE_RNS"] = "true"
        if order.side_files.pfx_obstacle:
            return {name: text for name, text in environ.items() if not name.startswith("LEGO_PFX")}
        return environ

    def _command(self, order: Order, work: Path) -> list[str]:
        conf = self._conf
        shared = ["--accept-tos", "--email", conf.email, "--path", str(work), "--dns", "exec"]
        if conf.server:
            shared += ["--server", conf.server]
        for domain in conf.domains:
            shared += ["--domains", domain]
        flags = self._further_flags(order)
        if self._is_version_5:
            words = [flag.word(self.flags) for flag in flags]
            return [conf.lego, "run", *shared, *self._flags_for_5(order), *words]

        # Or an older lego would name its files after the old certificate's common name.
        shared += ["--filename", conf.stem]
        action = "renew" if order.starts_from_old_files else "run"
        after = self._flags_for_renew(order) if action == "renew" else []
        # lego 4 takes some flags before the action, and some with one action alone.
        for flag in flags:
            if flag.name in self._flags[action]:
                after.append(flag.word(self.flags))
            elif flag.name not in self._flags["run"] | self._flags["renew"]:
                shared.append(flag.word(self.flags))
        return [conf.lego, *shared, action, *after]

    def _further_flags(self, order: Order) -> list[Flag]:
        """Return LEGO_FLAGS, with what they leave unsaid, less what this lego is not to get."""
        conf = self._conf
        side_files = order.side_files
        unsaid = [Flag(f"--{name}") for name in sorted(side_files.formats)]
        if order.key_type:
            unsaid.append(Flag("--key-type", order.key_type))
        if conf.reuses_key:
            unsaid.append(Flag("--reuse-key"))
        # The script has asked every server. lego's own check fails if one of them is silent.
        if conf.flag_value(FIXED_WAIT) is None:
            unsaid.append(Flag(CHECK_OFF))
        if "pfx" in side_files.formats:
            unsaid.append(Flag("--pfx.format", side_files.pfx_format))
            # Every user can read a command line, so a password stays in the environment if it can.
            if not ("$LEGO_PFX_PASSWORD" in self.flags and conf.environ.get("LEGO_PFX_PASSWORD")):
                unsaid.append(Flag("--pfx.pass", conf.pfx_password))
        flags = [flag for flag in unsaid if conf.flag_value(flag.name) is None] + conf.flags
        unused = [*DECIDED_BY_US, *(name for name in OPTIONAL if name not in self.flags)]
        if side_files.pfx_obstacle:
            unused += ["--pfx", "--pfx.format", "--pfx.pass"]
        return [flag for flag in flags if flag.name not in unused]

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
        flags.append("--renew-days=0" if order.need is Need.ARI_CHECK else "--renew-force")
        if order.need is Need.NEW:
            flags.append("--ari-disable")
        return flags

    def _known_flags(self, *action: str) -> set[str]:
        """Return the flags that lego's help lists, its `$VARIABLES`, and its .pfx formats."""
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
        flags = set(re.findall(r"--[\w.-]+|\$LEGO_\w+|\b(?:DES|SHA256|PBMAC1)\b", usage.stdout))
        if not flags:
            asked = shlex.join([lego, *action, "--help"])
            raise FreensError(f"`{asked}` lists no flags.", "Run it to see why.")
        return flags
