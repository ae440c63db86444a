"""A home's identity: its lineage, its pairs of secret keys, and the grants that they open."""

import re
from dataclasses import dataclass, field

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives import hpke
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey
from cryptography.hazmat.primitives.kdf.scrypt import Scrypt
from cryptography.hazmat.primitives.serialization import load_pem_private_key

from .keys import derive, unseal
from .owners import Lineage
from .wire import Refused, decode, little, require, utf8

HPKE = hpke.Suite(hpke.KEM.X25519, hpke.KDF.HKDF_SHA256, hpke.AEAD.CHACHA20_POLY1305)
_HEX = "((?:[0-9a-f]{2})+)"
_PAIR = r"(-----BEGIN PRIVATE KEY-----\n[\w+/=\n]+-----END PRIVATE KEY-----\n)" * 2


@dataclass(frozen=True)
class Pair:
    ed: bytes = field(repr=False)
    x: bytes = field(repr=False)

    @classmethod
    def parse(cls, pems: tuple[str, str]) -> "Pair":
        try:
            ed, x = (load_pem_private_key(pem.encode(), None) for pem in pems)
        except ValueError as error:
            raise Refused("not a private key") from error
        if not (isinstance(ed, Ed25519PrivateKey) and isinstance(x, X25519PrivateKey)):
            raise Refused("an identity has other kinds of key")
        return cls(ed.private_bytes_raw(), x.private_bytes_raw())

    @property
    def public(self) -> bytes:
        ed, x = Ed25519PrivateKey.from_private_bytes(self.ed), X25519PrivateKey.from_private_bytes(self.x)
        return ed.public_key().public_bytes_raw() + x.public_key().public_bytes_raw()

    @property
    def secret(self) -> bytes:
        return derive(None, "owner secret", self.ed, self.x)

    def root(self, table: bytes, generation: int, salt: bytes) -> bytes:
        """A root as format 1 derived it."""
        return derive(self.secret, "root", table, little(generation, 4), salt)

    def open(self, grant: bytes, context: bytes) -> bytes:
        info = derive(None, "grant", self.public, context)
        try:
            return HPKE.decrypt(grant, X25519PrivateKey.from_private_bytes(self.x), info)
        except InvalidTag as error:
            raise Refused("a grant does not open") from error


def read_pairs(text: str) -> list[Pair]:
    return [Pair.parse(pems) for pems in re.findall(_PAIR, text)]


@dataclass(frozen=True)
class Identity:
    lineage: Lineage
    pairs: dict[bytes, Pair]
    """By public key."""

    @classmethod
    def parse(cls, text: str, passphrase: bytes = b"") -> "Identity":
        if locked := re.fullmatch(f"timecrypt identity, format [12]\nscrypt 17 {_HEX} {_HEX}\n", text):
            key = Scrypt(bytes.fromhex(locked[1]), 32, n=2**17, r=8, p=1).derive(passphrase)
            text = unseal(key, bytes.fromhex(locked[2]), b"", lambda r: utf8(r.take(r.left())), size=None)
        plain = re.fullmatch(f"timecrypt identity, format (?:1\n{_PAIR}|2\nlineage {_HEX}\n(?:{_PAIR})+)", text)
        if not plain:
            raise Refused("not an identity")
        pairs = {pair.public: pair for pair in read_pairs(text)}
        present = next(iter(pairs))
        lineage = decode(bytes.fromhex(plain[3]), Lineage.read, version=1) if plain[3] else Lineage.of(present)
        require(present == lineage.keys[-1] and pairs.keys() <= set(lineage.keys), "a lineage is of other keys")
        return cls(lineage, pairs)
