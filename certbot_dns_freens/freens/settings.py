"""Loads the settings from the credentials file and the environment.

Each setting has two spellings: for example, `dns_freens_ttl` in the file and `FREENS_TTL` in the
environment. The environment overrides the file.

Error messages never quote a value, because the user may have put the API key in the wrong place.
"""

from __future__ import annotations

import configparser
import difflib
import logging
import os
import re
import shlex
import stat
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Callable, NamedTuple
from urllib.parse import urlsplit

import requests.utils
from dns.name import Name

from .errors import Diagnosis, FreensError, MissingKey, read_errors
from .names import Endpoint, is_address, parse_endpoint, parse_name
from .records import DEFAULT_TTL

logger = logging.getLogger(__name__)

DEFAULT_CREDENTIALS = "/etc/freens/credentials.ini"
PROXY_URL = r"(\w+://)?([^/?#\\]*@)?([\w.-]+|\[[\w:.]+\])(:(?P<port>[0-9]{1,5}))?(/[^@]*)?"
MAX_FILE_BYTES = 64 * 1024
SAVE_AS_UTF8 = "Save the file as UTF-8, not as UTF-16."


@dataclass(frozen=True)
class Settings:
    """The configuration for a `Solver`. Create it with `load_settings`.

    The fields are not part of the public interface.
    """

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
    proxy: str = field(default="", repr=False)  # The proxy URL may contain a password.
    ca_bundle: str = ""
    # These fields record where the values came from. They are not compared, so that equal settings
    # from different files can share one API client.
    key_source: str = field(default="", compare=False)
    secret_paths: tuple[str, ...] = field(default=(), compare=False)
    option_names: Mapping[str, str] = field(default_factory=dict, compare=False, repr=False)

    def option(self, name: str) -> str:
        """Return a phrase that tells the user where to change the setting `name`.

        For "ttl", the result is "dns_freens_ttl in /etc/freens/credentials.ini" or "the environment
        variable FREENS_TTL". If the setting is given in several places, the phrase names the one
        that takes effect: a certbot flag first, then an environment variable, then the file.
        """
        return self.option_names.get(name, f"the environment variable FREENS_{name.upper()}")

    def redact(self, text: str, placeholder: str = "[key]") -> str:
        """Return `text` with the API key replaced by `placeholder`."""
        return text.replace(self.api_key, placeholder)


class RawValue(NamedTuple):
    text: str
    source: str  # Where the value was set, for error messages.


def load_settings(
    credentials: str | os.PathLike[str] | None = None, environ: Mapping[str, str] | None = None
) -> Settings:
    """Load the settings from a credentials file and from environment variables.

    Environment variables override the file. They are read from `environ`, which defaults to
    `os.environ`.

    The file's path is the first of these that is available:

    1. The argument `credentials`.
    2. The environment variable FREENS_CREDENTIALS.
    3. /etc/freens/credentials.ini, unless the environment already has an API key.

    Raise FreensError if the API key is missing or a setting is invalid.
    """
    environ = os.environ if environ is None else environ
    raw: dict[str, RawValue] = {}
    files = []
    path = credentials_path(credentials, environ)
    if path:
        raw = _parse_credentials(read_file(path, _credentials_label(path)), path)
        files.append(path)
    key_path = os.path.expanduser(_variable(environ, "FREENS_API_KEY_FILE"))
    if key_path and not _variable(environ, "FREENS_API_KEY"):
        # Messages do not show this path, because the user may have put the API key itself in the
        # variable.
        label = "the file in FREENS_API_KEY_FILE"
        raw["api_key"] = RawValue(_unquoted(read_file(key_path, label)), f"The content of {label}")
        files.append(key_path)
    option_names = {}
    for name in PARSERS:
        variable = f"FREENS_{name.upper()}"
        if text := _variable(environ, variable):
            raw[name] = RawValue(text, variable)
        elif path:
            option_names[name] = f"dns_freens_{name} in {path}"

    if "api_key" not in raw:
        where = path or DEFAULT_CREDENTIALS
        raise MissingKey(
            "No FreeNS API key is configured.",
            f"Put `dns_freens_api_key = KEY` in {where}, "
            "or set the environment variable FREENS_API_KEY.",
        )
    _check_key_is_not_path_or_line(raw["api_key"])
    values = {name: parse_setting(name, value) for name, value in raw.items()}
    # Fall back on the process environment for the proxy and the CA bundle, so that a caller that
    # passes only an API key in `environ` can still reach the API. The process's `https_proxy` must
    # not override the caller's `HTTPS_PROXY`.
    overridden = {name.lower() for name in environ if name.endswith("_PROXY")}
    transport = {name: text for name, text in os.environ.items() if name not in overridden}
    transport.update(environ)
    for warning in filter(None, map(permissions_warning, files)):
        logger.warning("%s", warning)
    return Settings(
        **values,
        proxy=_proxy(values.get("api_url", Settings.api_url), transport),
        ca_bundle=_variable(transport, "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"),
        key_source=raw["api_key"].source,
        secret_paths=tuple(files),
        option_names=option_names,
    )


def credentials_path(named: str | os.PathLike[str] | None, environ: Mapping[str, str]) -> str:
    """Return the path of the credentials file to read, or an empty string if there is none.

    Use the first of these paths that is available:

    1. `named`, the path that the user gave.
    2. The environment variable FREENS_CREDENTIALS.
    3. /etc/freens/credentials.ini, but only if that file exists and `environ` has no API key.
    """
    path = os.path.expanduser(named or _variable(environ, "FREENS_CREDENTIALS"))
    has_key = _variable(environ, "FREENS_API_KEY", "FREENS_API_KEY_FILE")
    if path or has_key or not os.path.lexists(DEFAULT_CREDENTIALS):
        return path
    return DEFAULT_CREDENTIALS


def _credentials_label(path: str) -> str:
    """Return the text that error messages use for the credentials file, normally its path.

    If `path` does not exist and does not look like a file path, it might be the API key, passed by
    mistake. In that case, return a description that does not include `path`.
    """
    looks_like_path = re.fullmatch(r"[^=]*\.(ini|conf|cfg|txt|env)|(/[a-z_.-]{1,20})+", path)
    if looks_like_path or os.path.lexists(path):
        return path
    return "the credentials file (its path is not shown, because the value may be an API key)"


def _variable(environ: Mapping[str, str], *names: str) -> str:
    """Return the first non-empty value of the given environment variables, or an empty string."""
    for name in names:
        if text := _unquoted(environ.get(name, "")):
            return text
    return ""


def _unquoted(text: str) -> str:
    # `docker --env-file` does not remove the quotes around a value.
    return re.sub(r"""^(["'])(.*)\1$""", r"\2", text.strip()).strip()


def _check_key_is_not_path_or_line(key: RawValue) -> None:
    """Raise FreensError if the user gave a file path or a `name = value` line as the API key."""
    if re.match(r"[.~]*/", key.text) and os.path.exists(os.path.expanduser(key.text)):
        raise FreensError(
            f"{key.source} contains the path of a file, not an API key.",
            "If that file contains only the API key, set FREENS_API_KEY_FILE to its path. "
            "If it is a credentials file, set FREENS_CREDENTIALS to its path.",
        )
    if re.search(r"(?i)freens.api.key\s*[=:]", key.text):
        raise FreensError(
            f"{key.source} must be only the API key, not a `name = value` line.",
            "To read such lines from a credentials file, set FREENS_CREDENTIALS to its path.",
        )


def read_file(path: str | Path, label: str = "", limit: int = MAX_FILE_BYTES) -> str:
    """Return the content of a text file. Raise FreensError if it is unreadable or too large.

    If `label` is given, error messages show the label instead of the path.
    """
    label = label or str(path)
    with (
        read_errors(label, "Check that the path is correct."),
        # All valid values are UTF-8. Decoding errors are tolerated, so that a comment in another
        # encoding does no harm.
        open(path, encoding="utf-8-sig", errors="replace") as file,
    ):
        text = file.read(limit + 1)
    if len(text) > limit:
        problem = f"Cannot read {label}: the file is over {limit // 1024} KiB."
        raise FreensError(problem, "Check that the path points to the right file.")
    return text


def permissions_warning(path: str | Path) -> Diagnosis | None:
    """Return a warning if the file is world-readable or world-writable, and None otherwise."""
    with suppress(OSError):
        if os.stat(path).st_mode & (stat.S_IROTH | stat.S_IWOTH):
            path = shlex.quote(str(path))
            problem = f"Other users can read or change {path}."
            return Diagnosis(
                problem, "To make the file private, run:", commands=[f"chmod 600 {path}"]
            )
    return None


def parse_setting(name: str, value: RawValue) -> Any:
    """Parse the value of the setting `name`, such as "ttl". Raise FreensError if it is invalid."""
    parse, expected = PARSERS[name]
    try:
        return parse(value.text)
    except (ValueError, FreensError):
        # Never show the value, because it may be the API key on the wrong line.
        raise FreensError(f"{value.source} must be {expected}.") from None


def _proxy(api_url: str, environ: Mapping[str, str]) -> str:
    """Return the URL of the proxy to use for API requests, or an empty string for no proxy."""
    proxy = _variable(environ, "https_proxy", "HTTPS_PROXY", "all_proxy", "ALL_PROXY")
    exempt = _variable(environ, "no_proxy", "NO_PROXY")
    if not proxy or requests.utils.should_bypass_proxies(api_url, exempt):
        return ""
    # Validate the URL here. requests would print an invalid URL in its error, or would treat part
    # of the password as the host name.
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


def parse_lines(
    text: str, path: str | Path, example: str, first_number: int = 1
) -> Iterator[tuple[str, str, str]]:
    """Parse INI-style text, and yield (name, value, location) for each `name = value` line.

    The name is in lower case, and the value keeps any quotes. The location is text for error
    messages, such as "credentials.ini, line 3".

    - `example`: a valid line to show the user after a syntax error.
    - `first_number`: the line number at which `text` starts.
    """
    # configparser does not keep line numbers, so put each line in a section named after its number.
    lines = enumerate(text.split("\n"), start=first_number)
    parser = configparser.ConfigParser(
        interpolation=None, inline_comment_prefixes=("#", ";"), strict=False
    )
    try:
        parser.read_string("".join(f"[{number}]\n{line.strip()}\n" for number, line in lines))
    except configparser.ParsingError as error:
        number = first_number + error.errors[0][0] // 2 - 1
        raise FreensError(
            f"{path}, line {number}: this is not a `name = value` line.",
            f"Write each setting like `{example}`, and start comments with #. {SAVE_AS_UTF8}",
        ) from None
    for section in parser.sections():
        for name, value in parser.items(section):
            yield name, value, f"{path}, line {section}"


def _parse_credentials(text: str, path: str) -> dict[str, RawValue]:
    """Parse a credentials file into a dict keyed by short setting names, such as "api_key"."""
    values: dict[str, RawValue] = {}
    for written_name, written_value, where in parse_lines(text, path, "dns_freens_api_key = KEY"):
        name = _short_name(written_name, where)
        value = RawValue(file_value(written_value, where), f"{where}: dns_freens_{name}")
        if value.text and values.setdefault(name, value).text != value.text:
            raise FreensError(
                f"{value.source} is set a second time, to a different value.",
                "Remove one of the two lines.",
            )
    return values


def _short_name(written: str, where: str) -> str:
    """Return a setting's name without its prefix: "dns_freens_ttl" becomes "ttl".

    The shell spelling, `export FREENS_TTL`, is accepted too. Raise FreensError if the setting is
    unknown. `where` is the file and line for the error message.
    """
    name = re.sub(r"^(export\s+)?(dns_)?freens_", "", written.replace("-", "_"))
    if name not in PARSERS:
        likely = difflib.get_close_matches(name, PARSERS, n=1) or ["api_key"]
        remedy = f"Did you mean `dns_freens_{likely[0]} = ...`?"
        raise FreensError(
            f"{where}: unknown setting name.", remedy if name.isprintable() else SAVE_AS_UTF8
        )
    return name


def file_value(value: str, where: str) -> str:
    """Remove the quotes around a value from an INI file.

    A value can contain a quote character or "#" only if the whole value is inside quotes. Raise
    FreensError if it breaks this rule. `where` is the file and line for the error message.
    """
    if quoted := re.fullmatch(r"""(["'])(.*?)\1([#;].*)?""", value):
        return quoted[2].strip()
    if re.search("[\"'#]", value):
        raise FreensError(
            f"{where}: the value has an unexpected quote or #.",
            "If the value contains a quote or #, put the whole value in quotes. "
            "If # starts a comment, put a space before the #.",
        )
    return value


# For each setting: its parser, and a description of valid values for the error message.
PARSERS: dict[str, tuple[Callable[[str], Any], str]] = {
    "api_key": (
        partial(_matching, "[!-~]{1,1024}"),
        "only the API key: up to 1024 ASCII characters, without spaces or line breaks",
    ),
    "api_url": (_url, "an https:// URL without a user name or a query string"),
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
