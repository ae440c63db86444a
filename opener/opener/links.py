"""The names of records, the links between them, and runs of records."""

from dataclasses import dataclass

from .wire import Reader, leb128, little, require


@dataclass(frozen=True, order=True)
class Name:
    chain: int
    seq: int
    window: int
    nonce: bytes

    @classmethod
    def read(cls, r: Reader, chain: int | None = None) -> "Name":
        """Reads a name, or only a position if its chain is given."""
        name = cls(r.fixed(8, signed=True) if chain is None else chain, r.u(), r.s(), r.take(12))
        require(1 <= name.seq < 2**62 and -(2**39) <= name.window < 2**39, "a position is out of range")
        return name

    def __bytes__(self) -> bytes:
        return little(self.chain, 8) + little(self.seq, 8) + little(self.window, 8) + self.nonce


@dataclass(frozen=True)
class Link:
    name: Name
    previous: Name
    restarts: bool
    mac: bytes
    stored: bytes
    """`V link`, which is the associated data of the record's cells."""

    @classmethod
    def read(cls, r: Reader) -> "Link":
        start = r.at
        name, flags, gap = Name.read(r), r.byte(below=4), r.u()
        previous = Name(name.chain, name.seq - 1, name.window - gap, r.take(12) if flags & 2 else name.nonce)
        require(previous.window >= -(2**39), "a position is out of range")
        require(bool(flags & 2) == (previous.nonce != name.nonce), "a link repeats its nonce")
        return cls(name, previous, bool(flags & 1), r.take(16), b"\1" + r.data[start : r.at])


@dataclass(frozen=True)
class Run:
    first: Link
    last: Name

    @classmethod
    def read(cls, r: Reader) -> "Run":
        first = Link.read(r)
        last = r.option(lambda: Name.read(r, first.name.chain))
        require(not last or (last.seq > first.name.seq and last.window >= first.name.window), "a run goes backwards")
        return cls(first, last or first.name)

    def __bytes__(self) -> bytes:
        last = self.last
        if last == self.first.name:
            return self.first.stored[1:] + b"\0"
        window = leb128(last.window << 1 ^ last.window >> 63)
        return self.first.stored[1:] + b"\1" + leb128(last.seq) + window + last.nonce
