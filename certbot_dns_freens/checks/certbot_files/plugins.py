"""Whether certbot has the plugins that a certificate needs."""

from __future__ import annotations

from collections.abc import Iterator

from ...freens.diagnosis.findings import Finding, notice, warning
from ...freens.errors import Diagnosis
from .lineage import PLUGIN, Lineage
from .program import Certbot
from .remedies import moving_commands


def judge_plugins(lineage: Lineage, certbot: Certbot) -> Iterator[Finding]:
    authenticator = lineage.authenticator
    installer = lineage.option("installer").rpartition(":")[2] or "null"
    if certbot.rejection:
        yield Finding("failure", "renewal", certbot.rejection)
    elif certbot.has(authenticator) is False:
        problem = f"{certbot.program} cannot load the plugin {authenticator}, so it cannot renew."
        remedy = "Install that plugin for it, or move the certificate to FreeNS:"
        if authenticator == PLUGIN:
            remedy = "Have it run our hooks instead:"
        commands = moving_commands(lineage, certbot)
        yield Finding("failure", "renewal", Diagnosis(problem, remedy, (), commands))
    elif authenticator == "manual" and not lineage.option("manual_auth_hook"):
        problem = "It was issued with --manual and no hook, so certbot cannot renew it."
        remedy = "To move it to FreeNS, run:"
        commands = moving_commands(lineage, certbot)
        yield Finding("warning", "renewal", Diagnosis(problem, remedy, (), commands))
    elif certbot.has(installer) is False:
        problem = f"Its installer, {installer}, is not installed, so certbot will reload nothing."
        remedy = f"Install that plugin beside certbot, or correct {lineage.source('installer')}."
        yield warning("hook", problem, remedy)
    elif None in (certbot.has(authenticator), certbot.has(installer)):
        problem = f"Cannot tell which plugins {certbot.program} has, since it lists none here."
        yield notice("renewal", problem, "Run `certbot plugins` to see why.")
