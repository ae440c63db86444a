"""Nodes, the links between them, and runs of records."""

from dataclasses import dataclass

from .keys import StreamKey, derive
from .wire import Reader, little, require


@dataclass(frozen=True, order=True)
class Node:
    chain: int
    seq: int
    window: int
    nonce: bytes

    @classmethod
    def read(cls, r: Reader, chain: int | None = None) -> "Node":
        """Reads a node, or only a position if its chain is given."""
        node = cls(r.fixed(8, signed=True) if chain is None else chain, r.u(), r.s(), r.take(12))
        require(1 <= node.seq < 2**62 and -(2**39) <= node.window < 2**39, "a position is out of range")
        return node

    def __bytes__(self) -> bytes:
        return little(self.chain, 8) + little(self.seq, 8) + little(self.window, 8) + self.nonce


@dataclass(frozen=True)
class Link:
    node: Node
    previous: Node
    restarts: bool
    mac: bytes
    stored: bytes
    """`V link`, which is the associated data of the record's cells."""

    @classmethod
    def read(cls, r: Reader) -> "Link":
        start = r.at
        node, flags, gap = Node.read(r), r.byte(below=4), r.u()
        previous = Node(node.chain, node.seq - 1, node.window - gap, r.take(12) if flags & 2 else node.nonce)
        require(previous.window >= -(2**39), "a position is out of range")
        require(bool(flags & 2) == (previous.nonce != node.nonce), "a link repeats its nonce")
        return cls(node, previous, bool(flags & 1), r.take(16), b"\1" + r.data[start : r.at])

    def verify(self, key: StreamKey) -> None:
        mac = derive(key.link(), "link", bytes(self.node), bytes(self.previous), bytes([self.restarts]), size=16)
        require(mac == self.mac, "a link's MAC is wrong")


@dataclass(frozen=True)
class Run:
    first: Link
    last: Node

    @classmethod
    def read(cls, r: Reader) -> "Run":
        first = Link.read(r)
        last = r.option(lambda: Node.read(r, first.node.chain))
        require(not last or (last.seq > first.node.seq and last.window >= first.node.window), "a run goes backwards")
        return cls(first, last or first.node)
