import os
import string
import traceback

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from certbot_dns_freens.freens import FreensError, load_settings
from certbot_dns_freens.freens.names import Endpoint

KEY = "Secret%(x)s-key=="
CLEAN = f"dns_freens_api_key = {KEY}\ndns_freens_zone = dev.example.com\n"


@pytest.fixture
def load(tmp_path):
    def load(content=CLEAN, mode=0o600, **environ):
        path = tmp_path / "freens.ini"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        path.chmod(mode)
        return load_settings(path, environ)

    return load


def error_message(call, *arguments, **options):
    """Return the message of the FreensError that `call` raises, after checking it for secrets."""
    with pytest.raises(FreensError) as caught:
        call(*arguments, **options)
    # Without the stack frames, this is the chain of error messages that certbot would log.
    logged = "".join(traceback.format_exception(caught.type, caught.value, None))
    assert "secret" not in logged.lower()
    return str(caught.value)


def test_unset_settings_have_their_default_values():
    settings = load_settings(environ={"FREENS_API_KEY": KEY})
    assert (settings.api_key, settings.api_url) == (KEY, "https://freens.ru/api/v1")
    assert (settings.ttl, settings.propagation_timeout, settings.http_timeout) == (60, 180, 30)
    assert KEY not in repr(settings)


def test_credentials_file_sets_each_setting(load):
    settings = load(
        f"""{CLEAN}
        dns_freens_api_url = https://api.example.net:8443/v1/
        dns_freens_ttl = 86400
        dns_freens_propagation_timeout = 0
        dns_freens_http_timeout = 5
        dns_freens_min_wait = 7
        dns_freens_retry_timeout = 9
        dns_freens_allow_hiding = yes
        dns_freens_nameservers = A.freens.ru., 192.0.2.1:5353,[2001:db8::1]:54
        dns_freens_resolvers = 2001:db8::2, 192.0.2.2
        """
    )
    assert (settings.api_key, str(settings.zone)) == (KEY, "dev.example.com.")
    assert settings.api_url == "https://api.example.net:8443/v1"
    assert (settings.ttl, settings.propagation_timeout, settings.http_timeout) == (86400, 0, 5)
    assert (settings.min_wait, settings.retry_timeout, settings.allow_hiding) == (7, 9, True)
    assert settings.nameservers == (("a.freens.ru", 53), ("192.0.2.1", 5353), ("2001:db8::1", 54))
    assert settings.resolvers == (Endpoint("2001:db8::2"), Endpoint("192.0.2.2"))


@pytest.mark.parametrize(
    "content",
    [
        pytest.param(CLEAN.replace("\n", "\r\n"), id="crlf"),
        pytest.param(CLEAN.replace("\n", "\r"), id="cr"),
        pytest.param(CLEAN.encode("utf-8-sig"), id="bom"),
        pytest.param(CLEAN.replace(KEY, f'"{KEY}"'), id="double quotes"),
        pytest.param(CLEAN.replace(KEY, f"'{KEY}'# note"), id="single quotes, then a comment"),
        pytest.param(CLEAN.replace("dns_freens_api_key", "DNS_FREENS_API_KEY"), id="upper case"),
        pytest.param(CLEAN.replace("dns_freens_api_key", "dns-freens-api-key"), id="hyphens"),
        pytest.param(CLEAN.replace("\n", "  # it's mine\n"), id="trailing comment"),
        pytest.param(f"; ключ\n{CLEAN}", id="russian comment"),
        pytest.param(CLEAN.replace("\n", " # ключ…\n").encode("cp1251"), id="cp1251 comment"),
        pytest.param(CLEAN.replace(".com", ".COM."), id="final dot"),
        pytest.param(CLEAN.replace(" =", ":"), id="colon"),
        pytest.param(CLEAN.replace(" ", "\xa0"), id="no-break spaces"),
        pytest.param(CLEAN.replace("\n", "\n\t "), id="indented"),
        pytest.param(CLEAN.replace("dns_freens", "export FREENS").replace(" = ", "="), id="export"),
        pytest.param(f"[default]\n{CLEAN}", id="header"),
        pytest.param(f"[DEFAULT]\n{CLEAN}dns_freens_ttl =\n", id="empty value"),
        pytest.param(CLEAN * 2, id="pasted twice"),
    ],
)
def test_common_variations_of_the_file_format_give_the_same_settings(load, content):
    assert load(content) == load(CLEAN)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("Secret\n", "line 1: this is not a `name = value` line"),
        (f"\n{KEY}\n", "line 2: unknown setting name. Did you mean `dns_freens_api_key"),
        ("[Secret\n", "line 1: this is not a"),
        ("= Secret\n", "line 1: this is not a"),
        (CLEAN.encode("utf-16"), "as UTF-8, not as UTF-16"),
        (CLEAN.encode("utf-16-be"), "as UTF-8, not as UTF-16"),
        (
            f"dns_freens_apikey = {KEY}",
            "line 1: unknown setting name. Did you mean `dns_freens_api_key",
        ),
        (
            f"{CLEAN}dns_freens_tll = 60",
            "line 3: unknown setting name. Did you mean `dns_freens_ttl",
        ),
        (f"{CLEAN}dns_freens_api_key = Secret2", "line 3: dns_freens_api_key is set a second time"),
        ('dns_freens_api_key = "Secret', "line 1: the value has an unexpected quote"),
        ("dns_freens_api_key = Secret#note", "line 1: the value has an unexpected quote or #"),
        ("dns_freens_api_key = Secret key", "line 1: dns_freens_api_key must be only the API key"),
        ("dns_freens_api_key = Secretс", "line 1: dns_freens_api_key must be only the API key"),
        ("dns_freens_api_key = “Secret”", "line 1: dns_freens_api_key must be only the API key"),
        (f"{CLEAN}dns_freens_ttl = {KEY}", "line 3: dns_freens_ttl must be a whole number"),
        ("dns_freens_api_key = Secret\ndns_freens_zone = пример.рф".encode("cp1251"), "line 2"),
        ("dns_freens_api_key =\n", "No FreeNS API key"),
        (CLEAN + "#" * 65536, "over 64 KiB"),
    ],
    ids=lambda value: repr(value)[-30:],
)
def test_invalid_file_is_reported_without_quoting_its_content(load, content, message):
    text = error_message(load, content)
    assert message in text
    assert "freens.ini" in text


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("API_KEY", "Secret\nX-Other: 1"),
        ("API_URL", "http://freens.ru/api/v1"),
        ("API_URL", "https://Secret@freens.ru"),
        ("API_URL", "https://freens.ru/?Secret"),
        ("API_URL", "https://freens.ru:99999"),
        ("API_URL", "https://:443"),
        ("ZONE", "Secret..example.com"),
        ("ALLOW_HIDING", "Secret"),
        ("TTL", "59"),
        ("TTL", "86401"),
        ("PROPAGATION_TIMEOUT", "-1"),
        ("PROPAGATION_TIMEOUT", "nan"),
        ("HTTP_TIMEOUT", "0"),
        ("NAMESERVERS", "a.freens.ru:Secret"),
        ("NAMESERVERS", "a.freens.ru:0"),
        ("RESOLVERS", "dns.example.com"),
    ],
)
def test_invalid_variable_is_reported_by_name(load, name, value):
    assert error_message(load, **{f"FREENS_{name}": value}).startswith(f"FREENS_{name} must be")


def test_environment_overrides_the_file_unless_the_variable_is_empty(load):
    settings = load(FREENS_API_KEY="other", FREENS_ZONE="")
    assert (settings.api_key, str(settings.zone)) == ("other", "dev.example.com.")


def test_option_returns_the_variable_if_it_is_set_or_there_is_no_credentials_file(load, tmp_path):
    variable = "the environment variable FREENS_TTL"
    assert load(FREENS_TTL="").option("ttl") == f"dns_freens_ttl in {tmp_path}/freens.ini"
    assert load(f"{CLEAN}dns_freens_ttl = 70", FREENS_TTL="90").option("ttl") == variable
    assert load_settings(environ={"FREENS_API_KEY": KEY}).option("ttl") == variable


def test_api_key_file_is_validated_and_overridden_by_the_api_key_variable(load, tmp_path):
    path = tmp_path / "key"
    path.write_bytes(b"from-file\r\n")
    assert load(FREENS_API_KEY_FILE=str(path)).api_key == "from-file"
    assert load(FREENS_API_KEY_FILE=str(path), FREENS_API_KEY="direct").api_key == "direct"
    path.write_text("Secret\nSecret\n")
    assert "must be only the API key" in error_message(load, FREENS_API_KEY_FILE=str(path))
    assert "No such file" in error_message(load, FREENS_API_KEY_FILE=KEY)


def test_unreadable_credentials_path_is_reported(tmp_path):
    assert "No such file" in error_message(load_settings, tmp_path / "none", {})
    assert "Is a directory" in error_message(load_settings, tmp_path, {})
    assert "over 64 KiB" in error_message(load_settings, "/dev/zero", {})


@pytest.mark.parametrize(("mode", "warns"), [(0o600, False), (0o640, False), (0o644, True)])
def test_world_readable_file_causes_a_warning(load, caplog, mode, warns):
    load(mode=mode)
    assert ("chmod 600" in caplog.text) == warns


@given(key=st.text(sorted(set(string.printable) - set(string.whitespace + '"')), min_size=1))
def test_any_quoted_api_key_is_read_unchanged(load, key):
    # The path of an existing file, such as "/", is refused on purpose.
    assume(not ("/" in key and os.path.exists(os.path.expanduser(key))))
    assert load(f'dns_freens_api_key = "{key}"').api_key == key


@pytest.mark.parametrize("quote", ['"', "'"])
def test_quotes_around_variable_values_are_removed(quote, tmp_path):
    (tmp_path / "key").write_text(f"{quote}{KEY}{quote}\n")
    plain = {"FREENS_API_KEY": KEY, "FREENS_TTL": "90"}
    quoted = {name: f"{quote}{value}{quote}" for name, value in plain.items()}
    by_file = {"FREENS_API_KEY_FILE": f"{quote}{tmp_path}/key{quote}", "FREENS_TTL": "90"}
    assert load_settings(None, quoted) == load_settings(None, by_file) == load_settings(None, plain)


def test_path_or_whole_line_given_as_the_api_key_is_rejected(load, tmp_path):
    assert "contains the path of a file" in error_message(
        load, FREENS_API_KEY=str(tmp_path / "freens.ini")
    )
    assert "not a `name = value` line" in error_message(
        load, FREENS_API_KEY=f"FREENS_API_KEY={KEY}"
    )
    assert load(FREENS_API_KEY="/base64+secret=").api_key == "/base64+secret="


@pytest.mark.parametrize(
    ("environ", "proxy"),
    [
        ({"HTTPS_PROXY": "http://a:1"}, "http://a:1"),
        ({"HTTPS_PROXY": "http://a:1", "https_proxy": "http://b:1"}, "http://b:1"),
        ({"ALL_PROXY": "http://a:1", "NO_PROXY": "example.com"}, "http://a:1"),
        ({"HTTPS_PROXY": "http://a:1", "NO_PROXY": "localhost, .freens.ru"}, ""),
        ({"HTTPS_PROXY": "http://a:1", "no_proxy": "*"}, ""),
        (
            {"HTTPS_PROXY": "h:1", "NO_PROXY": "10.0.0.0/8", "FREENS_API_URL": "https://10.0.0.1"},
            "",
        ),
    ],
)
def test_proxy_is_chosen_from_the_environment(load, monkeypatch, environ, proxy):
    monkeypatch.setattr(os, "environ", {})
    assert load(**environ).proxy == proxy


def test_proxy_and_ca_bundle_default_to_the_process_environment(load, monkeypatch):
    monkeypatch.setattr(os, "environ", {"HTTPS_PROXY": "http://a:b@c", "REQUESTS_CA_BUNDLE": "/a"})
    settings = load(REQUESTS_CA_BUNDLE="/b")
    assert (settings.proxy, settings.ca_bundle) == ("http://a:b@c", "/b")
    assert "a:b" not in repr(settings)


@pytest.mark.parametrize(
    ("environ", "proxy"), [({"HTTPS_PROXY": "http://b:1"}, "http://b:1"), ({"NO_PROXY": "*"}, "")]
)
def test_given_proxy_settings_override_lower_case_process_variables(
    load, monkeypatch, environ, proxy
):
    monkeypatch.setattr(os, "environ", {"https_proxy": "http://a:1", "no_proxy": "localhost"})
    assert load(**environ).proxy == proxy


@pytest.mark.parametrize(("text", "is_allowed"), [("yes", True), ("True", True), ("NO", False)])
def test_allow_hiding_is_off_unless_enabled(load, text, is_allowed):
    assert not load().allow_hiding
    assert load(f"{CLEAN}dns_freens_allow_hiding = {text}").allow_hiding == is_allowed
    assert load(FREENS_ALLOW_HIDING=text).allow_hiding == is_allowed


@pytest.mark.parametrize(
    "text", [KEY, "Secret", "a/Secret+b=", "/Secret", "a.Secret", "dns_freens_api_key = Secret.ini"]
)
def test_api_key_given_as_credentials_path_is_not_printed(text):
    assert "No such file" in error_message(load_settings, None, {"FREENS_CREDENTIALS": text})
    assert "No such file" in error_message(load_settings, os.path.abspath(text), {})


def test_error_for_missing_credentials_file_shows_its_path():
    assert "/none/freens.ini" in error_message(load_settings, "/none/freens.ini", {})


@pytest.mark.parametrize(
    "url",
    [
        *["http://me:Secret@proxy:99999", "http://me:Secret@proxy:x", "http://me:Secret"],
        *(f"http://me:{start}{sign}Secret@proxy:1" for start in ("a", "12") for sign in "#/?\\"),
    ],
)
def test_invalid_proxy_url_is_rejected_without_printing_it(load, monkeypatch, url):
    monkeypatch.setattr(os, "environ", {})
    assert "%23" in error_message(load, HTTPS_PROXY=url)
