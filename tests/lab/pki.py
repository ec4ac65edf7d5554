"""Create test certificates, such as the one for the lab's HTTPS servers, and their CA."""

import datetime

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

PEM = serialization.Encoding.PEM


def write_certificates(directory, names, lifetime=90, left=5):
    """Create a CA and a certificate for `names`, and return the paths of two PEM files.

    The first file holds the CA certificate. The second holds the server certificate and its private
    key. The certificates are valid for `lifetime` days in total, and expire in `left` days.
    """
    authority_key, key = (ec.generate_private_key(ec.SECP256R1()) for _ in range(2))
    now = datetime.datetime.now(datetime.timezone.utc)

    def sign(subject, subject_key, *extensions):
        builder = x509.CertificateBuilder(
            issuer_name=x509.Name.from_rfc4514_string("CN=Lab"),
            subject_name=x509.Name.from_rfc4514_string(f"CN={subject}"),
            public_key=subject_key.public_key(),
            serial_number=x509.random_serial_number(),
            not_valid_before=now - datetime.timedelta(days=lifetime - left),
            not_valid_after=now + datetime.timedelta(days=left),
        )
        for extension in [
            x509.SubjectKeyIdentifier.from_public_key(subject_key.public_key()),
            x509.AuthorityKeyIdentifier.from_issuer_public_key(authority_key.public_key()),
            *extensions,
        ]:
            builder = builder.add_extension(extension, isinstance(extension, x509.BasicConstraints))
        return builder.sign(authority_key, hashes.SHA256()).public_bytes(PEM)

    signs_certificates = x509.KeyUsage(*[False] * 5, True, *[False] * 3)
    authority, server = directory / "authority.pem", directory / "server.pem"
    authority.write_bytes(
        sign("Lab", authority_key, x509.BasicConstraints(True, None), signs_certificates)
    )
    server.write_bytes(
        sign(str(names[0]), key, x509.SubjectAlternativeName(map(_general_name, names)))
        + key.private_bytes(PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    )
    return authority, server


def _general_name(name):
    return x509.DNSName(name) if isinstance(name, str) else x509.IPAddress(name)


def names_in(path):
    certificate = x509.load_pem_x509_certificate(path.read_bytes())
    alternatives = certificate.extensions.get_extension_for_class(x509.SubjectAlternativeName)
    return set(alternatives.value.get_values_for_type(x509.DNSName))
