"""Identities, the keys that derive from them, and what those keys seal and sign."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache

from blake3 import blake3
from cryptography.exceptions import InvalidSignature, InvalidTag
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.kdf.scrypt import Scrypt
from cryptography.hazmat.primitives.serialization import load_pem_private_key

from .wire import Reader, Refused, T, little, require, utf8

CHUNKS, EXTREMES, FIRST_PART = range(3)
HEIGHT = 40
_FIRST_LINE = "timecrypt identity, format 1\n"
_PEM = r"(-----BEGIN PRIVATE KEY-----\n[\w+/=\n]+-----END PRIVATE KEY-----\n)"


def derive(key: bytes | None, label: str, *inputs: bytes, size: int = 32, version: int = 1) -> bytes:
    hasher = blake3() if key is None else blake3(key=key)
    for item in (f"{version} {label}".encode(), *inputs):
        hasher.update(bytes([len(item)]) if len(item) < 255 else b"\xff" + little(len(item), 8))
        hasher.update(item)
    return hasher.digest(size)


def rounded(length: int) -> int:
    e = max(length, 2).bit_length() - 1
    return length + -length % (1 << max(4, e - e.bit_length()))


def unseal(
    key: bytes,
    sealed: bytes,
    associated: bytes,
    item: Callable[[Reader], T],
    size: Callable[[int], int] | None = rounded,
) -> T:
    """Opens a sealed item, and checks its padding. `size` gives the padded length, and None allows any."""
    require(sealed[:1] == b"\1", "unknown version")
    try:
        r = Reader(AESGCM(key).decrypt(bytes(12), sealed[1:], associated))
    except InvalidTag as error:
        raise Refused("a sealed value does not open") from error
    value = item(r)
    require(r.data[r.at :] == bytes(size(r.at) - r.at if size else r.left()), "the padding is wrong")
    return value


def verify(key: bytes, label: str, signed: bytes) -> bytes:
    """Checks the signature that ends `signed`, and returns the hash that it signs."""
    digest = derive(None, label, signed[:-64])
    try:
        Ed25519PublicKey.from_public_bytes(key[:32]).verify(signed[-64:], digest)
    except InvalidSignature as error:
        raise Refused(f"the signature of a {label} is wrong") from error
    return digest


@dataclass(frozen=True)
class Identity:
    public: bytes
    secret: bytes

    @classmethod
    def parse(cls, text: str, passphrase: bytes = b"") -> "Identity":
        if locked := re.fullmatch(_FIRST_LINE + r"scrypt 17 ((?:[0-9a-f]{2})+) ((?:[0-9a-f]{2})+)\n", text):
            key = Scrypt(bytes.fromhex(locked[1]), 32, n=2**17, r=8, p=1).derive(passphrase)
            text = unseal(key, bytes.fromhex(locked[2]), b"", lambda r: utf8(r.take(r.left())), size=None)
        plain = re.fullmatch(_FIRST_LINE + _PEM * 2, text)
        try:
            ed, x = (load_pem_private_key(pem.encode(), None) for pem in (plain.groups() if plain else ()))
        except ValueError as error:
            raise Refused("not an identity") from error
        if not (isinstance(ed, Ed25519PrivateKey) and isinstance(x, X25519PrivateKey)):
            raise Refused("an identity has other kinds of key")
        public = ed.public_key().public_bytes_raw() + x.public_key().public_bytes_raw()
        return cls(public, derive(None, "owner secret", ed.private_bytes_raw(), x.private_bytes_raw()))

    def table_id(self, name: str, salt: bytes) -> bytes:
        return derive(None, "table id", self.public, name.encode(), salt)

    def stream_id(self, table: bytes, tags: bytes) -> bytes:
        return derive(derive(self.secret, "stream id key", table), "stream id", tags, size=16)

    def pool_id(self, table: bytes, resolution: str, by: bytes, tags: bytes) -> bytes:
        key = derive(self.secret, "stream id key", table)
        return derive(key, "pool id", resolution.encode(), by, tags, size=16, version=2)

    def root(self, table: bytes, generation: int, salt: bytes) -> bytes:
        return derive(self.secret, "root", table, little(generation, 4), salt)


def entry_key(root: bytes, salt: bytes) -> bytes:
    return derive(derive(root, "directory key"), "entry key", salt)


def declaration_key(root: bytes, salt: bytes) -> bytes:
    return derive(root, "statistic key", salt, version=2)


def cover(windows: range) -> list[tuple[int, int]]:
    """The height and prefix of the fewest tree nodes that have exactly these windows."""
    nodes, at, stop = [], windows.start + 2 ** (HEIGHT - 1), windows.stop + 2 ** (HEIGHT - 1)
    while at < stop:
        height = max(h for h in range(HEIGHT + 1) if at % 2**h == 0 and at + 2**h <= stop)
        nodes.append((height, at >> height))
        at += 2**height
    return nodes


@lru_cache(maxsize=4096)
def descend(tree: bytes, height: int, prefix: int) -> bytes:
    if height == HEIGHT:
        return tree
    children = derive(descend(tree, height + 1, prefix >> 1), "children", size=64)
    return children[32:] if prefix & 1 else children[:32]


@dataclass(frozen=True)
class StreamKey:
    key: bytes
    salts: dict[int, bytes]
    """By column id. The columns that format 1 made have none."""

    @classmethod
    def of(cls, root: bytes, stream: bytes, salts: dict[int, bytes]) -> "StreamKey":
        return cls(derive(root, "stream key", stream), salts)

    def envelopes(self, resolution: str) -> "StreamKey":
        return StreamKey(derive(self.key, "envelope key", resolution.encode()), self.salts)

    def _of_column(self, label: str, column: int, purpose: int) -> bytes:
        salt = [self.salts[column]] if column in self.salts else []
        return derive(self.key, label, little(column, 2), bytes([purpose]), *salt)

    def integrity(self, column: int, purpose: int) -> bytes:
        return self._of_column("integrity key", column, purpose)

    def tree(self, column: int, purpose: int) -> bytes:
        return self._of_column("tree", column, purpose)

    def range(self, column: int, purpose: int, windows: range) -> bytes:
        result = bytes(32)
        for node in cover(windows):
            result = derive(descend(self.tree(column, purpose), *node), "range", result)
        return result

    def leaf(self, column: int, purpose: int, window: int, width: int = 1) -> bytes:
        if width > 1:
            return self.range(column, purpose, range(window, window + width))
        return descend(self.tree(column, purpose), 0, window + 2 ** (HEIGHT - 1))
