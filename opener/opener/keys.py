"""Derivations, trees of keys, and what keys seal and sign."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache, reduce

from blake3 import blake3
from cryptography.exceptions import InvalidSignature, InvalidTag
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from .wire import Reader, Refused, T, little, require

CHUNKS, EXTREMES, FIRST_PART = range(3)
HEIGHT = 40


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


def verify(keys: list[bytes], label: str, signed: bytes, version: int = 1) -> bytes:
    """Checks that one of the keys made the signature that ends `signed`, and returns the hash that it signs."""
    digest = derive(None, label, signed[:-64], version=version)
    for key in keys:
        with suppress(InvalidSignature):
            Ed25519PublicKey.from_public_bytes(key[:32]).verify(signed[-64:], digest)
            return digest
    raise Refused(f"the signature of a {label} is wrong")


def table_id(creator: bytes, name: str, salt: bytes) -> bytes:
    return derive(None, "table id", creator, name.encode(), salt)


def mix(key: bytes, pepper: bytes) -> bytes:
    return derive(key, "peppered", pepper, version=2)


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
def _descend(node: bytes, levels: int, prefix: int) -> bytes:
    if not levels:
        return node
    children = derive(_descend(node, levels - 1, prefix >> 1), "children", size=64)
    return children[32:] if prefix & 1 else children[:32]


@dataclass(frozen=True)
class Tree:
    """Keys or peppers of windows."""

    nodes: dict[tuple[int, int], bytes]
    """By height and prefix."""

    @classmethod
    def of(cls, root: bytes) -> "Tree":
        return cls({(HEIGHT, 0): root})

    @classmethod
    def read(cls, r: Reader) -> "Tree":
        nodes = dict(r.each(lambda: ((r.byte(below=HEIGHT + 1), r.u()), r.take(32))))
        require(all(prefix >> HEIGHT - height == 0 for height, prefix in nodes), "a node is outside its tree")
        return cls(nodes)

    def leaf(self, window: int) -> bytes:
        return self._node(0, window + 2 ** (HEIGHT - 1))

    def range(self, windows: range) -> bytes:
        result = bytes(32)
        for node in cover(windows):
            result = derive(self._node(*node), "range", result)
        return result

    def _node(self, height: int, prefix: int) -> bytes:
        for (top, above), node in self.nodes.items():
            if top >= height and prefix >> top - height == above:
                return _descend(node, top - height, prefix)
        raise Refused("the tree lacks that window")


@dataclass(frozen=True)
class StreamKey:
    key: bytes
    salts: dict[int, bytes]
    """By column id. The columns that format 1 made have none."""
    peppers: Sequence[Tree]
    """None, or the table's and then the stream's."""

    @classmethod
    def of(cls, root: bytes, stream: bytes, salts: dict[int, bytes], peppers: Sequence[Tree] = ()) -> "StreamKey":
        return cls(derive(root, "stream key", stream), salts, peppers)

    def envelopes(self, resolution: str) -> "StreamKey":
        return replace(self, key=derive(self.key, "envelope key", resolution.encode()))

    def _of_column(self, label: str, column: int, purpose: int) -> bytes:
        salt = [self.salts[column]] if column in self.salts else []
        return derive(self.key, label, little(column, 2), bytes([purpose]), *salt)

    def integrity(self, column: int, purpose: int) -> bytes:
        return self._of_column("integrity key", column, purpose)

    def _trees(self, column: int, purpose: int) -> list[Tree]:
        return [Tree.of(self._of_column("tree", column, purpose)), *self.peppers]

    def range(self, column: int, purpose: int, windows: range) -> bytes:
        return reduce(mix, (tree.range(windows) for tree in self._trees(column, purpose)))

    def leaf(self, column: int, purpose: int, window: int, width: int = 1) -> bytes:
        if width > 1:
            return self.range(column, purpose, range(window, window + width))
        return reduce(mix, (tree.leaf(window) for tree in self._trees(column, purpose)))
