"""Run `lego-renew` after random sequences of user actions, and check that it never does harm.

A small fake replaces lego. The sequences are seeded, so a failure can be repeated. To try more
sequences, run `SEEDS=300 pytest tests/unit/test_lego_decision.py`.
"""

import datetime
import os
import random
import re
import time
from dataclasses import dataclass, field
from functools import partial
from types import SimpleNamespace

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import pkcs12

from certbot_dns_freens.freens import FreensError
from lego_exec.renew import renewal
from lego_exec.renew.conf import LegoConf
from lego_exec.renew.config_index import ConfigIndex
from lego_exec.renew.lego_process import LegoResult

from ..lab import pki

NAMES = ["a.test", "b.test", "c.test"]
FLAGS = ["--reuse-key", "--pem", "--pem=false", "--pfx", "--pfx.pass=x", "-k ec384", "--no-bundle"]
ACTIONS = [
    "names",
    "change_main_domain",
    "flags",
    "flags",
    "email",
    "copy",
    "add",
    "rename",
    "remove",
]
ACTIONS += [
    "change_main_domain",
    "change_main_domain",
    "export",
    "rework",
    "run_lego_manually",
    "hook",
    "ca",
]
HOOKS = ["", 'rm -f "$LEGO_CERT_PEM_PATH" "$LEGO_CERT_PFX_PATH"']
ADDED = "added.test"
EXPECTED_REFUSALS = "would no longer cover|cannot be reused|has the same main domain"
PEM, PKCS8 = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8


def make_files(names, key=None, password="changeit", days_back=0):
    """Return the contents of the files that lego would write, keyed by file extension."""
    key = key or ec.generate_private_key(ec.SECP256R1())
    subject = x509.Name.from_rfc4514_string("CN=lab")
    now = datetime.datetime.now(datetime.timezone.utc)
    dates = now - datetime.timedelta(days=days_back), now + datetime.timedelta(days=90)
    serial = x509.random_serial_number()
    builder = x509.CertificateBuilder(subject, subject, key.public_key(), serial, *dates)
    alternatives = x509.SubjectAlternativeName(list(map(x509.DNSName, names)))
    certificate = builder.add_extension(alternatives, False).sign(key, hashes.SHA256())
    files = {"crt": certificate.public_bytes(PEM)}
    files["key"] = key.private_bytes(PEM, PKCS8, serialization.NoEncryption())
    files["pem"] = files["crt"] + files["key"]
    files["pfx"] = make_pfx(key, certificate, password)
    return files


def make_pfx(key, certificate, password):
    locking = serialization.PrivateFormat.PKCS12.encryption_builder().kdf_rounds(1)
    locking = locking.build(password.encode())
    return pkcs12.serialize_key_and_certificates(None, key, certificate, None, locking)


def read_key(path):
    return serialization.load_pem_private_key(path.read_bytes(), None)


class FakeLego:
    """A fake lego that writes a certificate without contacting a CA.

    Like `lego renew`, it keeps the old certificate's domains unless it has --force-cert-domains.
    """

    def __init__(self, conf, flags, orders, ca):
        self._conf, self.flags, self._orders, self._ca = conf, flags, orders, ca

    def check_script(self):
        pass

    def can_check_ari(self, certificate):
        return False

    def run(self, order, work):
        conf = self._conf
        path = work / f"certificates/{conf.stem}.crt"
        names = {*conf.domains, *self._ca.added}
        if order.starts_from_old_files and "--force-cert-domains" not in self.flags:
            names |= pki.names_in(path)
        curve = ec.SECP384R1() if order.key_type == "ec384" else ec.SECP256R1()
        key = ec.generate_private_key(curve)
        if order.starts_from_old_files and conf.switch("--reuse-key"):
            key = read_key(path.with_suffix(".key"))
        files = make_files(names, key, conf.pfx_password, self._ca.days_back)
        for extension in ["crt", "key", *order.extra_formats.formats]:
            path.with_suffix(f".{extension}").write_bytes(files[extension])
        account = conf.directory / "accounts/ca.test" / conf.email
        account.mkdir(parents=True, exist_ok=True)
        (account / "account.json").write_text("{}")
        self._orders.append(conf.path)
        return LegoResult(has_challenged=True)


@dataclass
class Settings:
    names: list
    flags: list = field(default_factory=list)
    email: str = "a@a.test"
    hook: str = ""
    past_domains: set = field(
        default_factory=set
    )  # The domains of all its runs that were not refused.
    wrote: dict = field(default_factory=dict)  # The .crt files of its last order.


class User:
    """A user who edits config files and certificate files at random, and tracks who wrote each."""

    def __init__(self, rng, directory):
        self.rng = rng
        self.directory = directory
        self.certificates = directory / "lego/certificates"
        self.settings = {directory / "lego.conf": Settings(NAMES[:2], ["--pem", "--pfx"])}
        self.foreign = {}  # The files that the user has created. They contain no private key.
        self.renewed = set()  # The files that lego-renew has written.
        self.authority = SimpleNamespace(added=[], days_back=0)
        self.certificates.mkdir(parents=True)
        self.save()

    def act(self):
        path = self.rng.choice(sorted(self.settings))
        action = self.rng.choice(ACTIONS)
        getattr(self, action)(path, self.settings[path])
        self.save()
        print(action, path.name, {each.name: self.settings[each] for each in self.settings})

    def names(self, path, settings):
        settings.names = self.rng.sample(NAMES, self.rng.randint(1, 3))

    def change_main_domain(self, path, settings):
        name = self.rng.choice(NAMES)
        settings.names = list(dict.fromkeys([name, *settings.names]))

    def flags(self, path, settings):
        settings.flags = self.rng.sample(FLAGS, self.rng.randint(0, 3))

    def email(self, path, settings):
        settings.email = self.rng.choice(["a@a.test", "b@a.test"])

    def hook(self, path, settings):
        settings.hook = self.rng.choice(HOOKS)

    def ca(self, path, settings):
        self.authority.added = self.rng.choice([[], [ADDED]])
        self.authority.days_back = self.rng.choice([0, 900])

    def copy(self, path, settings):
        if len(self.settings) < 3:
            self.settings[self.new_path()] = Settings(settings.names, settings.flags)

    def add(self, path, settings):
        self.copy(path, Settings(self.rng.sample(NAMES, self.rng.randint(1, 2))))

    def rename(self, path, settings):
        # If the main domain changes too, nothing links the renamed config file to its old files.
        settings.wrote = {}
        self.settings[path.rename(self.new_path())] = self.settings.pop(path)

    def remove(self, path, settings):
        if len(self.settings) > 1:
            del self.settings[path]
            path.unlink()

    def export(self, path, settings):
        for certificate in self.certificates.glob(f"{self.rng.choice(settings.names)}.crt"):
            export = certificate.with_suffix(self.rng.choice([".pem", ".pfx"]))
            self.foreign[export] = certificate.read_bytes()
            export.write_bytes(self.foreign[export])

    def rework(self, path, settings):
        """Change the files as a hook might: put the key first in .pem, and re-encrypt .pfx."""
        for each in sorted((self.renewed & self.files().keys()) - self.foreign.keys()):
            chain, key = each.with_suffix(".crt"), each.with_suffix(".key")
            if each.suffix == ".pem":
                each.write_bytes(key.read_bytes() + chain.read_bytes())
            elif each.suffix == ".pfx":
                certificate = x509.load_pem_x509_certificate(chain.read_bytes())
                each.write_bytes(make_pfx(read_key(key), certificate, "the hook's"))

    def run_lego_manually(self, path, settings):
        chain = self.certificates / f"{settings.names[0]}.crt"
        keeps_key = chain.exists() and "--reuse-key" in settings.flags
        files = make_files(settings.names, keeps_key and read_key(chain.with_suffix(".key")))
        for extension in ("crt", "key"):
            chain.with_suffix(f".{extension}").write_bytes(files[extension])

    def new_path(self):
        return self.directory / f"lego-{self.rng.randrange(10**6)}.conf"

    def save(self):
        for path, each in self.settings.items():
            lines = [
                f"LEGO_SERVER=https://ca.test/ LEGO_PATH={self.certificates.parent} EXEC_PATH=/none"
            ]
            lines += [f"EMAIL={each.email}", f"DOMAINS='{' '.join(each.names)}'"]
            lines += [f"RELOAD_HOOK='{each.hook}'"]
            path.write_text("\n".join([*lines, f"LEGO_FLAGS='{' '.join(each.flags)}'"]))

    def files(self):
        return {
            path: path.read_bytes()
            for path in self.certificates.glob("*")
            if path.suffix != ".json"
        }


class Timer:
    """Runs `lego-renew` for every config file, as the timer does, and checks the result of each."""

    def __init__(self, user, lego_flags, monkeypatch, caplog):
        self.user, self.caplog = user, caplog
        self.orders = []
        self.earlier_main_domains_renewed = 0
        self.days_ahead = 0
        clock = SimpleNamespace(time=lambda: time.time() + self.days_ahead * 86400)
        monkeypatch.setattr(renewal, "time", clock)
        fake_lego = partial(FakeLego, flags=lego_flags, orders=self.orders, ca=user.authority)
        monkeypatch.setattr(renewal, "Lego", fake_lego)
        monkeypatch.setattr(os, "fsync", lambda descriptor: None)

    def run(self, *, is_due):
        paths = sorted(self.user.settings)
        self.user.rng.shuffle(paths)
        confs = list(map(LegoConf, paths))
        config_index = ConfigIndex(confs)
        for conf in confs:
            self.days_ahead = 80 * is_due
            self.caplog.clear()
            self._run_one(conf, config_index, force=self.user.rng.random() < 0.1)

    def _run_one(self, conf, config_index, *, force):
        user, settings = self.user, self.user.settings[conf.path]
        before = user.files()
        names_before = {each: names_in(each) for each in before if each.suffix == ".crt"}
        orders = len(self.orders)
        try:
            renewal.renew(conf, config_index, force=force)
        except FreensError as error:
            refusal = str(error)
        else:
            refusal = ""
        after = user.files()
        written = {each for each in after if after[each] != before.get(each)}
        if refusal:
            assert re.search(EXPECTED_REFUSALS, refusal)
            assert (written, len(self.orders)) == (set(), orders)
            return

        if self.days_ahead or force:
            assert len(self.orders) == orders + 1
        others = {each.names[0] for each in user.settings.values()} - {conf.stem}
        assert [each for each in written if each.stem in others] == []
        assert written.isdisjoint(user.foreign)
        assert "--pfx" in settings.flags or ".pfx" not in {each.suffix for each in written}
        for each in (each for each in written if each.suffix == ".crt"):
            assert names_in(each) == set(settings.names)
            assert force or names_before.get(each, set()) <= {
                *settings.names,
                *settings.past_domains,
            }
        if "--reuse-key" in settings.flags and not force:
            assert [each for each in written if each.suffix == ".key" and each in before] == []
        if len(self.orders) > orders:
            self._check_earlier_main_domains(settings, before, written, others)
            self._check_extra_formats(settings, written)
            settings.wrote = {each: after[each] for each in written if each.suffix == ".crt"}
        settings.past_domains |= set(settings.names)
        user.renewed |= written
        user.foreign = {each: user.foreign[each] for each in user.foreign if each in after}

        self.days_ahead, orders = 0, len(self.orders)
        renewal.renew(conf, ConfigIndex([conf]), force=False)
        assert (len(self.orders), user.files()) == (orders, after)

    def _check_earlier_main_domains(self, settings, before, written, others):
        """Assert that the files of the last order were renewed, unless another config owns them."""
        if others.isdisjoint(each.stem for each in settings.wrote) and all(
            before[each] == content for each, content in settings.wrote.items()
        ):
            due = {each for each in settings.wrote if names_in(each) <= set(settings.names)}
            assert due <= written
            self.earlier_main_domains_renewed += any(each.stem != settings.names[0] for each in due)

    def _check_extra_formats(self, settings, written):
        """Assert that each .pem and .pfx file was written, is turned off, or was reported."""
        for chain in (each for each in written if each.suffix == ".crt"):
            if "--pem=false" not in settings.flags and chain.with_suffix(".pem").exists():
                pem = chain.with_suffix(".pem")
                assert pem in written or str(pem) in self.caplog.text
            if "--pfx" in settings.flags and not settings.hook:
                pfx = chain.with_suffix(".pfx")
                assert pfx in written or pfx in self.user.foreign


def names_in(path):
    return pki.names_in(path) - {ADDED}


@pytest.mark.parametrize("seed", range(int(os.environ.get("SEEDS", 8))))
def test_random_user_actions_never_cause_harm_or_leave_file_unrenewed(
    tmp_path, monkeypatch, caplog, seed
):
    user = User(random.Random(seed), tmp_path)
    lego_flags = ["--pfx.format", "DES", "SHA256", *["--force-cert-domains"] * (seed % 2)]
    timer = Timer(user, lego_flags, monkeypatch, caplog)
    timer.run(is_due=False)
    for settings in user.settings.values():
        settings.names = settings.names[::-1]
    for _ in range(25):
        user.save()
        timer.run(is_due=user.rng.random() < 0.4)
        user.act()
    assert timer.earlier_main_domains_renewed
