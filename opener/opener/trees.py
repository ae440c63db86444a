"""Branches and proofs: the hashes that bind each cell to a head."""

from dataclasses import dataclass
from hashlib import sha256
from itertools import pairwise

from .links import Link, Name
from .wire import Reader, ascending, decode, require

NONE = bytes(32)
"""The hash of a part that a branch lacks."""
Cells = dict[int, bytes]
"""By column id."""


def hash_of(what: str, data: bytes) -> bytes:
    return sha256({"cell": b"\2", "proof": b"\3", "children": b"\4"}[what] + data).digest()


@dataclass(frozen=True)
class Branch:
    level: int
    first_seq: int
    first_window: int
    last: Name
    below: bytes
    digests: bytes
    extremes: bytes

    @classmethod
    def read(cls, r: Reader, chain: int) -> "Branch":
        level, seq, window = r.byte(), r.u(), r.s()
        more, further = (r.u(), r.u()) if level else (0, 0)
        last = Name(chain, seq + more, window + further, r.take(12))
        require(seq >= 1 and last.seq < 2**62 and -(2**39) <= window <= last.window < 2**39, "a branch is out of range")
        return cls(level, seq, window, last, r.take(32), r.take(32), r.take(32))


def read_children(r: Reader, node: Branch) -> list[Branch]:
    children = r.rest(lambda: Branch.read(r, node.last.chain))
    require(len(children) >= 2 and all(child.level < node.level for child in children), "these are no children")
    for a, b in pairwise(children):
        require(a.last.seq + 1 == b.first_seq and a.last.window <= b.first_window, "children are out of order")
    ends = children[0].first_seq, children[0].first_window, children[-1].last
    require(ends == (node.first_seq, node.first_window, node.last), "children have other records than their node")
    return children


@dataclass(frozen=True)
class Proof:
    context: bytes
    hashes: dict[int, bytes]

    @classmethod
    def read(cls, r: Reader) -> "Proof":
        context, hashes = r.blob(), r.rest(lambda: (r.u(), r.take(32)))
        require(ascending(column for column, _ in hashes), "a proof's columns are out of order")
        return cls(context, dict(hashes))

    def cell(self, cells: Cells, column: int) -> bytes:
        require(column in cells, "a cell is missing")
        require(hash_of("cell", cells[column]) == self.hashes.get(column), "a cell is not genuine")
        return cells[column]

    def link(self, name: Name, then: int = 0) -> Link:
        """The link in the context, which must be that record's. `then` bytes follow it."""
        link, _ = decode(self.context, lambda r: (Link.read(r), r.take(then)))
        require(link.name == name, "a link is of another record")
        return link
