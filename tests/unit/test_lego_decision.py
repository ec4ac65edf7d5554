"""`lego-renew`'s decision, through seeded sequences of edits. A few lines stand in for lego."""

import datetime
import random
import time

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import pkcs12

from certbot_dns_freens.certificate import parse_certificate
from certbot_dns_freens.freens import FreensError
from lego_exec.renew import install
from lego_exec.renew.conf import LegoConf
from lego_exec.renew.decision import Need, decide
from lego_exec.renew.stored import StoredCertificate

from ..lab import pki

NAMES = ["a.test", "b.test", "c.test"]
FLAGS = ["--reuse-key", "--pem", "--pem=false", "--pfx", "--pfx.pass=x", "-k ec384", "--no-bundle"]
PEM, PKCS8 = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8


def play_lego(stored, order, lego_flags):
    """Write what lego would: `renew` keeps the old names, unless it can be told not to."""
    install.prepare_work_folder(stored, order)
    conf = stored.conf
    names = set(conf.domains)
    if order.starts_from_old_files and "--force-cert-domains" not in lego_flags:
        names |= pki.names_in(install.work_file(stored, ".crt"))
    key = ec.generate_private_key(ec.SECP384R1() if order.key_type == "ec384" else ec.SECP256R1())
    if order.starts_from_old_files and conf.switch("--reuse-key"):
        key = serialization.load_pem_private_key(
            install.work_file(stored, ".key").read_bytes(), None
        )
    subject = x509.Name.from_rfc4514_string("CN=lab")
    now = datetime.datetime.now(datetime.timezone.utc)
    dates = now, now + datetime.timedelta(days=90)
    serial = x509.random_serial_number()
    builder = x509.CertificateBuilder(subject, subject, key.public_key(), serial, *dates)
    alternatives = x509.SubjectAlternativeName(list(map(x509.DNSName, names)))
    certificate = builder.add_extension(alternatives, False).sign(key, hashes.SHA256())
    files = {"crt": certificate.public_bytes(PEM)}
    files["key"] = key.private_bytes(PEM, PKCS8, serialization.NoEncryption())
    files["pem"] = files["crt"] + files["key"]
    locking = serialization.PrivateFormat.PKCS12.encryption_builder().kdf_rounds(1)
    locking = locking.build(conf.pfx_password.encode())
    files["pfx"] = pkcs12.serialize_key_and_certificates(None, key, certificate, None, locking)
    for extension in ["crt", "key", *order.formats]:
        install.work_file(stored, f".{extension}").write_bytes(files[extension])
    account = conf.directory / "accounts/ca.test" / conf.email
    account.mkdir(parents=True, exist_ok=True)
    (account / "account.json").write_text("{}")


def run(path, lego_flags, now, force=False):
    """Do as `lego-renew` does. Return whether it ordered, or None if it refused."""
    stored = StoredCertificate(LegoConf(path))
    try:
        order = decide(stored, lego_flags, now, force=force)
    except FreensError:
        return None
    stored.save_record()
    if order.need is Need.ARI_CHECK:
        return False
    play_lego(stored, order, lego_flags)
    install.commit(stored, install.verify(stored, order))  # which raises if the order was wasted
    install.install(stored.conf.directory)
    return True


class Owner:
    """Edits settings files and the folder at random, and remembers what is whose."""

    def __init__(self, chance, directory):
        self.chance = chance
        self.directory = directory
        self.folder = directory / "lego/certificates"
        self.settings = {directory / "lego.conf": {"DOMAINS": NAMES[:2], "LEGO_FLAGS": []}}
        self.issuers = {}  # the settings file that each certificate belongs to, by its bytes
        self.foreign = {}
        (directory / "lego").mkdir()

    def edit(self):
        """Make one change, and return the file to run."""
        chance = self.chance
        path = chance.choice(sorted(self.settings))
        settings = self.settings[path]
        other = self.directory / f"lego-{chance.randrange(10**6)}.conf"
        step = chance.choice(
            ["names", "names", "flags", "flags", "email", "copy", "rename", "export"]
        )
        if step == "names":
            settings["DOMAINS"] = chance.sample(NAMES, chance.randint(1, 3))
        elif step == "flags":
            settings["LEGO_FLAGS"] = chance.sample(FLAGS, chance.randint(0, 3))
        elif step == "email":
            settings["EMAIL"] = [chance.choice(["a@a.test", "b@a.test"])]
        elif step == "copy" and len(self.settings) < 3:
            self.settings[other] = dict(settings)
        elif step == "rename":
            self.settings[other] = self.settings.pop(path)
            path = path.rename(other) if path.exists() else other
        elif step == "export":
            self.export()
        self.save()
        return path

    def export(self):
        for certificate in self.folder.glob(f"{self.chance.choice(NAMES)}.crt"):
            path = certificate.with_suffix(self.chance.choice([".pem", ".pfx"]))
            self.foreign[path] = certificate.read_bytes()
            path.write_bytes(self.foreign[path])

    def save(self):
        for path, settings in self.settings.items():
            lines = [f"EMAIL=a@a.test LEGO_SERVER=https://ca.test/ LEGO_PATH={self.folder.parent}"]
            lines += [f'{name}="{" ".join(words)}"' for name, words in settings.items()]
            path.write_text("\n".join(lines))

    def inherit(self, path, files):
        """A renamed file cannot be told from a copy, so the first with all the names counts."""
        conf = LegoConf(path)
        content = files.get(conf.file(conf.stem, ".crt"))
        is_orphan = content in self.issuers and not self.issuers[content].exists()
        if is_orphan and set(parse_certificate(content).names) <= set(conf.names):
            self.issuers[content] = path

    def files(self):
        return {path: path.read_bytes() for path in self.folder.glob("*")}


@pytest.mark.parametrize("seed", range(8))
def test_no_sequence_of_edits_does_harm_or_wastes_an_order(tmp_path, seed):
    chance = random.Random(seed)
    lego_flags = ["--pfx.format", *(["--force-cert-domains"] if seed % 2 else [])]
    owner = Owner(chance, tmp_path)
    orders = 0
    for _ in range(40):
        path = owner.edit()
        settings = owner.settings[path]
        before = owner.files()
        names_before = {each: pki.names_in(each) for each in before if each.suffix == ".crt"}
        force = chance.random() < 0.1
        is_due = chance.random() < 0.2
        has_ordered = run(path, lego_flags, time.time() + is_due * 80 * 86400, force)
        after = owner.files()
        assert {each: after[each] for each in owner.foreign} == owner.foreign
        if has_ordered is not None:
            owner.inherit(path, before)
        if not has_ordered:
            assert after == before
            continue

        orders += 1
        assert run(path, lego_flags, time.time()) is False
        written = [each for each in after if after[each] != before.get(each)]
        for each in (each for each in written if each.suffix == ".crt"):
            assert pki.names_in(each) == set(settings["DOMAINS"])
            if not force and names_before.get(each, set()) - pki.names_in(each):
                assert owner.issuers[before[each]] == path
            owner.issuers[after[each]] = path
        if "--reuse-key" in settings["LEGO_FLAGS"] and not force:
            assert [each for each in written if each.suffix == ".key" and each in before] == []
    assert orders > 3
