"""The credentials file and the environment, as one frozen and validated object."""

from __future__ import annotations

import configparser
import logging
import os
import re
import shlex
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Callable
from urllib.parse import urlsplit

import requests.utils
from dns.name import Name

from .credentials import RawValue, parse_credentials, read_secret_file
from .errors import Diagnosis, FreensError, MissingKey
from .names import Endpoint, is_address, parse_endpoint, parse_name
from .records import DEFAULT_TTL

logger = logging.getLogger(__name__)

DEFAULT_CREDENTIALS = "/etc/freens/credentials.ini"
PROXY_URL = r"(\w+://)?([^/?#\\]*@)?([\w.-]+|\[[\w:.]+\])(:(?P<port>[0-9]{1,5}))?(/[^@]*)?"


@dataclass(frozen=True)
class Settings:
    """What `load_settings` returns, and `Solver` takes. The fields are not public."""

    api_key: str = field(repr=False)
    api_url: str = "https://freens.ru/api/v1"
    zone: Name | None = None
    ttl: int = DEFAULT_TTL
    allow_hiding: bool = False
    propagation_timeout: int = 180
    min_wait: int = 0
    http_timeout: int = 30
    retry_timeout: int = 60
    nameservers: tuple[Endpoint, ...] = ()
    resolvers: tuple[Endpoint, ...] = ()
    proxy: str = field(default="", repr=False)  # it may hold a password
    ca_bundle: str = ""
    # Where the values came from. Settings that differ only in these can share a solver.
    key_source: str = field(default="", compare=False)
    files: tuple[str, ...] = field(default=(), compare=False)
    exposed_files: tuple[str, ...] = field(default=(), compare=False)

    def redact(self, text: str) -> str:
        return text.replace(self.api_key, "[key]")


def load_settings(
    credentials: str | os.PathLike[str] | None = None, environ: Mapping[str, str] | None = None
) -> Settings:
    """Read `credentials` (by default `FREENS_CREDENTIALS`), and let `environ` override it."""
    environ = os.environ if environ is None else environ
    raw: dict[str, RawValue] = {}
    exposed: dict[str, bool] = {}

    path = credentials_path(credentials, environ)
    if path:
        text, exposed[path] = read_secret_file(path, _credentials_label(path))
        raw = parse_credentials(text, path, RULES)
    key_path = os.path.expanduser(_variable(environ, "FREENS_API_KEY_FILE"))
    if key_path and not _variable(environ, "FREENS_API_KEY"):
        # Not named by its path, which may be the key itself, put in the wrong variable.
        label = "the file in FREENS_API_KEY_FILE"
        text, exposed[key_path] = read_secret_file(key_path, label)
        raw["api_key"] = RawValue(_unquoted(text), f"The content of {label}")
    for name in RULES:
        variable = f"FREENS_{name.upper()}"
        if text := _variable(environ, variable):
            raw[name] = RawValue(text, variable)

    if "api_key" not in raw:
        where = path or DEFAULT_CREDENTIALS
        raise MissingKey(
            "No FreeNS API key.",
            f"Put `dns_freens_api_key = KEY` in {where}, or set FREENS_API_KEY.",
        )
    _refuse_what_is_no_key(raw["api_key"])
    values = {name: parse_setting(name, value) for name, value in raw.items()}
    # A caller that passes only a key still has to get out through this host's proxy.
    transport = {**os.environ, **environ}
    settings = Settings(
        **values,
        proxy=_proxy(values.get("api_url", Settings.api_url), transport),
        ca_bundle=_variable(transport, "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"),
        key_source=raw["api_key"].source,
        files=tuple(exposed),
        exposed_files=tuple(file for file, is_exposed in exposed.items() if is_exposed),
    )
    for exposed_path in settings.exposed_files:
        logger.warning("%s", exposure(exposed_path))
    return settings


def credentials_path(named: str | os.PathLike[str] | None, environ: Mapping[str, str]) -> str:
    """Return the file to read, or an empty string. The default is for when nothing is given."""
    path = os.path.expanduser(named or _variable(environ, "FREENS_CREDENTIALS"))
    has_key = _variable(environ, "FREENS_API_KEY", "FREENS_API_KEY_FILE")
    if path or has_key or not os.path.lexists(DEFAULT_CREDENTIALS):
        return path
    return DEFAULT_CREDENTIALS


def _credentials_label(path: str) -> str:
    """Return the path for messages, unless it may be the key, put where a path belongs."""
    is_plainly_a_path = re.fullmatch(r"[^=]*\.(ini|conf|cfg|txt|env)|(/[a-z_.-]{1,20})+", path)
    if is_plainly_a_path or os.path.lexists(path):
        return path
    return "the credentials file (its name is not shown, in case it is the key)"


def _variable(environ: Mapping[str, str], *names: str) -> str:
    """Return the value of the first of these variables that is set, or an empty string."""
    for name in names:
        if text := _unquoted(environ.get(name, "")):
            return text
    return ""


def _unquoted(text: str) -> str:
    # `docker --env-file` leaves the quotes in.
    return re.sub(r"""^(["'])(.*)\1$""", r"\2", text.strip()).strip()


def _refuse_what_is_no_key(key: RawValue) -> None:
    if re.match(r"[.~]*/", key.text) and os.path.exists(os.path.expanduser(key.text)):
        raise FreensError(
            f"{key.source} holds the path of a file, not a key.",
            "Name a file with the key alone in FREENS_API_KEY_FILE, "
            "or a credentials file in FREENS_CREDENTIALS.",
        )
    if re.search(r"(?i)freens.api.key\s*[=:]", key.text):
        raise FreensError(
            f"{key.source} must be the key alone, not a `name = value` line.",
            "Name a credentials file in FREENS_CREDENTIALS.",
        )


def exposure(path: str) -> Diagnosis:
    path = shlex.quote(path)
    return Diagnosis(f"Other users can read or change {path}.", f"Run `chmod 600 {path}`.")


def parse_setting(name: str, value: RawValue) -> Any:
    parse, expected = RULES[name]
    try:
        return parse(value.text)
    except (ValueError, FreensError):
        # The value is never shown: it may be the key, on the wrong line.
        raise FreensError(f"{value.source} must be {expected}.") from None


def _proxy(api_url: str, environ: Mapping[str, str]) -> str:
    """Return the URL of the proxy for the API, or an empty string."""
    proxy = _variable(environ, "https_proxy", "HTTPS_PROXY", "all_proxy", "ALL_PROXY")
    exempt = _variable(environ, "no_proxy", "NO_PROXY")
    if not proxy or requests.utils.should_bypass_proxies(api_url, exempt):
        return ""
    # Checked here: requests would quote a bad URL, or take a part of the password for the host.
    found = re.fullmatch(PROXY_URL, proxy)
    if not found or int(found["port"] or 0) > 65535:
        raise FreensError(
            "HTTPS_PROXY or ALL_PROXY must be a URL like http://user:password@host:3128.",
            "In a password, write # as %23, / as %2F and ? as %3F.",
        )
    return proxy


def _matching(pattern: str, text: str) -> str:
    if not re.fullmatch(pattern, text, re.ASCII):
        raise ValueError
    return text


def _url(text: str) -> str:
    url = urlsplit(_matching(r"(?i)https://[\w.:\[\]-]+(/[\w./~%-]*)?", text))
    if not url.hostname or url.port == 0:
        raise ValueError
    return text.rstrip("/")


def _yes_or_no(text: str) -> bool:
    answer = configparser.ConfigParser.BOOLEAN_STATES.get(text.lower())
    if answer is None:
        raise ValueError
    return answer


def _seconds(low: int, high: int) -> tuple[Callable[[str], int], str]:
    def parse(text: str) -> int:
        if not low <= int(text) <= high:
            raise ValueError
        return int(text)

    return parse, f"a whole number of seconds from {low} to {high}"


def _endpoints(text: str, *, names: bool) -> tuple[Endpoint, ...]:
    endpoints = tuple(map(parse_endpoint, text.replace(",", " ").split()))
    if not (names or all(is_address(endpoint.host) for endpoint in endpoints)):
        raise ValueError
    return endpoints


RULES: dict[str, tuple[Callable[[str], Any], str]] = {
    "api_key": (
        partial(_matching, "[!-~]{1,1024}"),
        "the key alone: up to 1024 ASCII characters, with no white space inside",
    ),
    "api_url": (_url, "an https:// URL with no user name or query"),
    "zone": (parse_name, "a domain name, in ASCII or UTF-8"),
    "allow_hiding": (_yes_or_no, "yes or no"),
    "ttl": _seconds(60, 86400),
    "propagation_timeout": _seconds(0, 86400),
    "min_wait": _seconds(0, 86400),
    "http_timeout": _seconds(1, 600),
    "retry_timeout": _seconds(0, 3600),
    "nameservers": (partial(_endpoints, names=True), "a comma-separated list of host[:port]"),
    "resolvers": (partial(_endpoints, names=False), "a comma-separated list of ip[:port]"),
}
