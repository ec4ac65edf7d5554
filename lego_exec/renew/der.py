"""Two facts that the standard library cannot read. The single file has no `cryptography`."""

from __future__ import annotations

import hashlib
import hmac
import re
import ssl
from pathlib import Path

RSA = bytes.fromhex("2a864886f70d010101")
CURVES = {bytes.fromhex("2a8648ce3d030107"): "ec256", bytes.fromhex("2b81040022"): "ec384"}
HASHES = {20: "sha1", 32: "sha256"}  # by the size of their digests
HASH_BLOCK_BYTES = 64
MAC_KEY_PURPOSE = b"\3"


def key_type_of(path: Path) -> str:
    """Return lego's name for the key type of a sound certificate, or "" if it has none."""
    pem = re.search(f"{ssl.PEM_HEADER}.*?{ssl.PEM_FOOTER}", path.read_text("latin-1"), re.DOTALL)
    if pem is None:
        return ""
    [certificate] = _contents(ssl.PEM_cert_to_DER_cert(pem[0]))
    algorithm, public_key = _contents(_contents(_contents(certificate)[0])[6])  # RFC 5280, 4.1
    identifier, *parameters = _contents(algorithm)
    if identifier != RSA:
        return CURVES.get(b"".join(parameters), "")
    modulus = _contents(_contents(public_key[1:])[0])[0]
    return f"rsa{int.from_bytes(modulus, 'big').bit_length()}"


def pfx_opens_with(path: Path, password: str) -> bool:
    """Tell whether a PKCS #12 file is whole and has this password, by its MAC (RFC 7292, B.2)."""
    try:
        _, content, mac_data = _contents(_contents(path.read_bytes())[0])
        [data] = _contents(_contents(content)[1])
        digest_info, salt, *iterations = _contents(mac_data)
        digest = _contents(digest_info)[1]
        algorithm = HASHES[len(digest)]
    except (ValueError, LookupError):
        return False
    key = b"".join(map(_fill_blocks, [MAC_KEY_PURPOSE, salt, f"{password}\0".encode("utf-16-be")]))
    for _ in range(int.from_bytes(b"".join(iterations), "big") or 1):
        key = hashlib.new(algorithm, key).digest()
    return hmac.digest(key, data, algorithm) == digest


def _fill_blocks(data: bytes) -> bytes:
    size = len(data) + -len(data) % HASH_BLOCK_BYTES
    return (data * HASH_BLOCK_BYTES)[:size]


def _contents(data: bytes) -> list[bytes]:
    """Split a run of DER items, and return each without its tag and its length."""
    items = []
    while data:
        start, size = 2, data[1]
        if size > 127:  # the length is in the next so many bytes
            start += size - 128
            size = int.from_bytes(data[2:start], "big")
        items.append(data[start : start + size])
        data = data[start + size :]
    return items
