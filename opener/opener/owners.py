"""Lineages, which say what keys an identity has had, and deeds, which say who owns a table."""

from dataclasses import dataclass, field

from .keys import verify
from .wire import Reader, decode, require


@dataclass
class Lineage:
    data: bytes
    keys: list[bytes]
    """From the first to the present one."""
    recovery: bytes = b""
    recoveries: int = 0
    settled: bytes = b""
    """The bytes that not even a recovery may replace."""
    escrows: list[bytes] = field(default_factory=list)

    @classmethod
    def read(cls, r: Reader) -> "Lineage":
        lineage = cls(r.data, [r.take(64)])
        r.rest(lambda: lineage._step(r))
        lineage.settled = lineage.settled or r.data
        return lineage

    @classmethod
    def of(cls, key: bytes) -> "Lineage":
        return decode(b"\1" + key, cls.read, version=1)

    def follows(self, other: "Lineage") -> bool:
        return self.data.startswith(other.settled if self.recoveries > other.recoveries else other.data)

    def _step(self, r: Reader) -> None:
        key, by_recovery, named, escrow = r.take(64), r.flag(), r.option(lambda: r.take(64)), r.blob()
        require(self.recovery or not by_recovery, "a lineage has no recovery key")
        require(by_recovery or not (named and self.recovery), "only a recovery names another recovery key")
        require(key not in self.keys or (key == self.keys[-1] and named and not self.recovery), "a key is not new")
        require(bool(escrow) == bool(named or self.recovery), "an escrow and a recovery key go together")
        signed = r.data[: r.at]
        for signer in self.recovery if by_recovery else self.keys[-1], key:
            verify([signer], "lineage", signed + r.take(64), version=2)
        if named or by_recovery:
            self.settled = r.data[: r.at]
        self.keys.append(key)
        self.escrows.append(escrow)
        self.recovery, self.recoveries = named or self.recovery, self.recoveries + by_recovery


@dataclass
class Owners:
    deeds: bytes
    lineages: list[Lineage]
    """By the owners' numbers. The creator's is the first."""
    removed: set[int] = field(default_factory=set)

    @classmethod
    def verify(cls, deeds: bytes, table: bytes, creator: bytes) -> "Owners":
        owners = cls(deeds, [Lineage.of(creator)])
        decode(deeds, lambda r: r.rest(lambda: owners._deed(r, table)), version=1)
        return owners

    @property
    def present(self) -> list[Lineage]:
        return [lineage for number, lineage in enumerate(self.lineages) if number not in self.removed]

    def follow(self, other: "Owners") -> bool:
        new, old = self.lineages[0], other.lineages[0]
        return self.deeds.startswith(other.deeds) or (new.recoveries > old.recoveries and new.follows(old))

    def _deed(self, r: Reader, table: bytes) -> None:
        kind, owner = r.byte(below=3), r.u()
        require(owner < len(self.lineages), "no such owner")
        if kind == 0:
            old, shared = self.lineages[owner], r.u()
            require(shared <= len(old.data), "a deed shares more than there is")
            new = self.lineages[owner] = decode(old.data[:shared] + r.blob(), Lineage.read, version=1)
            only_added = owner and len(old.keys) == 1
            require(new.follows(old) or (only_added and old.keys[0] in new.keys), "a lineage does not follow")
            if owner == 0 and new.recoveries > old.recoveries:
                self.removed.discard(0)
        elif kind == 1:
            key = r.take(64)
            require(all(key not in lineage.keys for lineage in self.present), "that key is an owner's")
            self.lineages.append(Lineage.of(key))
        else:
            other = r.u()
            require(other != owner and other < len(self.lineages) and other not in self.removed, "no such other owner")
            self.removed.add(other)
        require(owner not in self.removed, "a removed owner signs a deed")
        verify(self.lineages[owner].keys[-1:], "deed", table + r.data[: r.at] + r.take(64), version=2)
