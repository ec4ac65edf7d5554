"""Whether certbot has the plugins that a certificate needs."""

from __future__ import annotations

import shlex
from collections.abc import Iterator

from ...freens.diagnosis.findings import Finding, failure, notice, warning
from ..description import HostFinding
from .commands import moving_commands
from .lineage import PLUGIN, Lineage
from .plugin_query import Certbot


def check_plugins(lineage: Lineage, certbot: Certbot) -> Iterator[Finding]:
    authenticator = lineage.authenticator
    installer = lineage.option("installer").rpartition(":")[2] or "null"
    if certbot.fault:
        yield HostFinding("failure", "renewal", certbot.fault)
    elif certbot.has(authenticator) is False:
        problem = f"{certbot.program} cannot load the plugin {authenticator}, so it cannot renew."
        remedy = "Install that plugin for it, or move the certificate to FreeNS:"
        if authenticator == PLUGIN:
            remedy = "Have it run our hooks instead:"
        commands = moving_commands(lineage, certbot)
        yield failure("renewal", problem, remedy, commands=commands)
    elif authenticator == "manual" and not lineage.option("manual_auth_hook"):
        problem = "It was issued with --manual and no hook, so certbot cannot renew it."
        remedy = "To move it to FreeNS, run:"
        commands = moving_commands(lineage, certbot)
        yield warning("renewal", problem, remedy, commands=commands)
    elif certbot.has(installer) is False:
        problem = f"Its installer, {installer}, is not installed, so certbot will reload nothing."
        remedy = f"Install that plugin beside certbot, or correct {lineage.source('installer')}."
        yield warning("hook", problem, remedy)
    elif None in (certbot.has(authenticator), certbot.has(installer)):
        problem = f"Cannot tell which plugins {certbot.program} has, since it lists none here."
        command = shlex.join([certbot.program, "plugins"])
        yield notice("renewal", problem, "To see why, run:", commands=[command])
