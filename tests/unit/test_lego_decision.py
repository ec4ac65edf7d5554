"""`lego-renew`, through seeded sequences of an owner's deeds. A few lines stand in for lego.

`SEEDS=300 pytest tests/unit/test_lego_decision.py` tries more of them.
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
from lego_exec.renew.lego_process import Run

from ..lab import pki

NAMES = ["a.test", "b.test", "c.test"]
FLAGS = ["--reuse-key", "--pem", "--pem=false", "--pfx", "--pfx.pass=x", "-k ec384", "--no-bundle"]
DEEDS = ["names", "first", "flags", "flags", "email", "copy", "add", "rename", "remove"]
DEEDS += ["first", "first", "export", "rework", "by_hand", "hook", "ca"]
HOOKS = ["", 'rm -f "$LEGO_CERT_PEM_PATH" "$LEGO_CERT_PFX_PATH"']
ADDED = "added.test"
KEPT_REFUSALS = "would no longer cover|cannot keep the private key|has the same main domain"
PEM, PKCS8 = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8


def make_files(names, key=None, password="changeit", days_back=0):
    """Return what lego would write, by extension."""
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


class StandIn:
    """Writes what lego would: `renew` keeps the old names, unless it can be told not to."""

    def __init__(self, conf, flags, orders, ca):
        self._conf, self.flags, self._orders, self._ca = conf, flags, orders, ca

    def check_script(self):
        pass

    def can_ask(self, certificate):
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
        return Run(has_challenged=True)


@dataclass
class Settings:
    names: list
    flags: list = field(default_factory=list)
    email: str = "a@a.test"
    hook: str = ""
    has_had: set = field(default_factory=set)  # the names of its runs that were not refused
    wrote: dict = field(default_factory=dict)  # the .crt files of its last order


class Owner:
    """Edits settings files and the folder at random, and remembers what is whose."""

    def __init__(self, chance, directory):
        self.chance = chance
        self.directory = directory
        self.folder = directory / "lego/certificates"
        self.settings = {directory / "lego.conf": Settings(NAMES[:2], ["--pem", "--pfx"])}
        self.foreign = {}  # the files that it has made, with no key in them
        self.renewed = set()  # the files that lego-renew has written
        self.authority = SimpleNamespace(added=[], days_back=0)
        self.folder.mkdir(parents=True)
        self.save()

    def act(self):
        path = self.chance.choice(sorted(self.settings))
        deed = self.chance.choice(DEEDS)
        getattr(self, deed)(path, self.settings[path])
        self.save()
        print(deed, path.name, {each.name: self.settings[each] for each in self.settings})

    def names(self, path, settings):
        settings.names = self.chance.sample(NAMES, self.chance.randint(1, 3))

    def first(self, path, settings):
        name = self.chance.choice(NAMES)
        settings.names = list(dict.fromkeys([name, *settings.names]))

    def flags(self, path, settings):
        settings.flags = self.chance.sample(FLAGS, self.chance.randint(0, 3))

    def email(self, path, settings):
        settings.email = self.chance.choice(["a@a.test", "b@a.test"])

    def hook(self, path, settings):
        settings.hook = self.chance.choice(HOOKS)

    def ca(self, path, settings):
        self.authority.added = self.chance.choice([[], [ADDED]])
        self.authority.days_back = self.chance.choice([0, 900])

    def copy(self, path, settings):
        if len(self.settings) < 3:
            self.settings[self.new_path()] = Settings(settings.names, settings.flags)

    def add(self, path, settings):
        self.copy(path, Settings(self.chance.sample(NAMES, self.chance.randint(1, 2))))

    def rename(self, path, settings):
        settings.wrote = {}  # with a new first name too, nothing ties it to its files
        self.settings[path.rename(self.new_path())] = self.settings.pop(path)

    def remove(self, path, settings):
        if len(self.settings) > 1:
            del self.settings[path]
            path.unlink()

    def export(self, path, settings):
        for certificate in self.folder.glob(f"{self.chance.choice(settings.names)}.crt"):
            export = certificate.with_suffix(self.chance.choice([".pem", ".pfx"]))
            self.foreign[export] = certificate.read_bytes()
            export.write_bytes(self.foreign[export])

    def rework(self, path, settings):
        """Do as a hook might: put the key first, and give the .pfx another password."""
        for each in sorted((self.renewed & self.files().keys()) - self.foreign.keys()):
            chain, key = each.with_suffix(".crt"), each.with_suffix(".key")
            if each.suffix == ".pem":
                each.write_bytes(key.read_bytes() + chain.read_bytes())
            elif each.suffix == ".pfx":
                certificate = x509.load_pem_x509_certificate(chain.read_bytes())
                each.write_bytes(make_pfx(read_key(key), certificate, "the hook's"))

    def by_hand(self, path, settings):
        chain = self.folder / f"{settings.names[0]}.crt"
        keeps_key = chain.exists() and "--reuse-key" in settings.flags
        files = make_files(settings.names, keeps_key and read_key(chain.with_suffix(".key")))
        for extension in ("crt", "key"):
            chain.with_suffix(f".{extension}").write_bytes(files[extension])

    def new_path(self):
        return self.directory / f"lego-{self.chance.randrange(10**6)}.conf"

    def save(self):
        for path, each in self.settings.items():
            lines = [f"LEGO_SERVER=https://ca.test/ LEGO_PATH={self.folder.parent} EXEC_PATH=/none"]
            lines += [f"EMAIL={each.email}", f"DOMAINS='{' '.join(each.names)}'"]
            lines += [f"RELOAD_HOOK='{each.hook}'"]
            path.write_text("\n".join([*lines, f"LEGO_FLAGS='{' '.join(each.flags)}'"]))

    def files(self):
        return {path: path.read_bytes() for path in self.folder.glob("*") if path.suffix != ".json"}


class Schedule:
    """Runs every settings file, and checks what each run may not do."""

    def __init__(self, owner, lego_flags, monkeypatch, caplog):
        self.owner, self.caplog = owner, caplog
        self.orders = []
        self.earlier_names_renewed = 0
        self.days_ahead = 0
        clock = SimpleNamespace(time=lambda: time.time() + self.days_ahead * 86400)
        monkeypatch.setattr(renewal, "time", clock)
        stand_in = partial(StandIn, flags=lego_flags, orders=self.orders, ca=owner.authority)
        monkeypatch.setattr(renewal, "Lego", stand_in)
        monkeypatch.setattr(os, "fsync", lambda descriptor: None)

    def run(self, *, is_due):
        paths = sorted(self.owner.settings)
        self.owner.chance.shuffle(paths)
        confs = list(map(LegoConf, paths))
        config_index = ConfigIndex(confs)
        for conf in confs:
            self.days_ahead = 80 * is_due
            self.caplog.clear()
            self._run_one(conf, config_index, force=self.owner.chance.random() < 0.1)

    def _run_one(self, conf, config_index, *, force):
        owner, settings = self.owner, self.owner.settings[conf.path]
        before = owner.files()
        names_before = {each: names_in(each) for each in before if each.suffix == ".crt"}
        orders = len(self.orders)
        try:
            renewal.renew(conf, config_index, force=force)
        except FreensError as error:
            refusal = str(error)
        else:
            refusal = ""
        after = owner.files()
        written = {each for each in after if after[each] != before.get(each)}
        if refusal:
            assert re.search(KEPT_REFUSALS, refusal)
            assert (written, len(self.orders)) == (set(), orders)
            return

        if self.days_ahead or force:
            assert len(self.orders) == orders + 1
        others = {each.names[0] for each in owner.settings.values()} - {conf.stem}
        assert [each for each in written if each.stem in others] == []
        assert written.isdisjoint(owner.foreign)
        assert "--pfx" in settings.flags or ".pfx" not in {each.suffix for each in written}
        for each in (each for each in written if each.suffix == ".crt"):
            assert names_in(each) == set(settings.names)
            assert force or names_before.get(each, set()) <= {*settings.names, *settings.has_had}
        if "--reuse-key" in settings.flags and not force:
            assert [each for each in written if each.suffix == ".key" and each in before] == []
        if len(self.orders) > orders:
            self._check_earlier_names(settings, before, written, others)
            self._check_side_files(settings, written)
            settings.wrote = {each: after[each] for each in written if each.suffix == ".crt"}
        settings.has_had |= set(settings.names)
        owner.renewed |= written
        owner.foreign = {each: owner.foreign[each] for each in owner.foreign if each in after}

        self.days_ahead, orders = 0, len(self.orders)
        renewal.renew(conf, ConfigIndex([conf]), force=False)
        assert (len(self.orders), owner.files()) == (orders, after)

    def _check_earlier_names(self, settings, before, written, others):
        """The files of its last order are renewed, unless another settings file has a claim."""
        if others.isdisjoint(each.stem for each in settings.wrote) and all(
            before[each] == content for each, content in settings.wrote.items()
        ):
            due = {each for each in settings.wrote if names_in(each) <= set(settings.names)}
            assert due <= written
            self.earlier_names_renewed += any(each.stem != settings.names[0] for each in due)

    def _check_side_files(self, settings, written):
        """Each one beside a new certificate is written, declined or reported."""
        for chain in (each for each in written if each.suffix == ".crt"):
            if "--pem=false" not in settings.flags and chain.with_suffix(".pem").exists():
                pem = chain.with_suffix(".pem")
                assert pem in written or str(pem) in self.caplog.text
            if "--pfx" in settings.flags and not settings.hook:
                pfx = chain.with_suffix(".pfx")
                assert pfx in written or pfx in self.owner.foreign


def names_in(path):
    return pki.names_in(path) - {ADDED}


@pytest.mark.parametrize("seed", range(int(os.environ.get("SEEDS", 8))))
def test_no_sequence_of_deeds_does_harm_or_lets_a_file_lapse(tmp_path, monkeypatch, caplog, seed):
    owner = Owner(random.Random(seed), tmp_path)
    lego_flags = ["--pfx.format", "DES", "SHA256", *["--force-cert-domains"] * (seed % 2)]
    schedule = Schedule(owner, lego_flags, monkeypatch, caplog)
    schedule.run(is_due=False)
    for settings in owner.settings.values():
        settings.names = settings.names[::-1]
    for _ in range(25):
        owner.save()
        schedule.run(is_due=owner.chance.random() < 0.4)
        owner.act()
    assert schedule.earlier_names_renewed
