"""A table's directory: the chain of signed entries, and the state that their facts build. It needs no secret."""

from dataclasses import dataclass, field

from .erasure import Subject
from .keys import derive, verify
from .owners import Owners
from .tracks import Fence
from .wire import Reader, ascending, require


@dataclass
class Holder:
    """A view, or with a key a writer's certificate. `since` and `until` are lengths of the directory."""

    since: int
    key: bytes = b""
    table_wide: bool = False
    until: float = float("inf")
    streams: set[bytes] = field(default_factory=set)


@dataclass(frozen=True)
class Resolution:
    name: str
    by: list[int] | None
    """For a resolution of pools, the ids of the tags in which a pool's streams agree."""


@dataclass(frozen=True)
class Pool:
    resolution: Resolution
    streams: set[bytes]


@dataclass(frozen=True)
class Listing:
    """New streams, with their sealed tags."""

    streams: list[bytes]
    salt: bytes
    sealed: bytes
    generation: int
    previous: bytes


@dataclass(frozen=True)
class Erasable:
    since: int
    era: int
    check: bytes


def read_widths(r: Reader) -> dict[int, int]:
    widths = r.each(lambda: (r.u(), r.byte()))
    require(ascending(column for column, _ in widths), "widths are out of order")
    return dict(widths)


def _streams(r: Reader) -> list[bytes]:
    return r.each(lambda: r.take(16))


def _keys(r: Reader) -> list[bytes]:
    return r.each(lambda: r.take(64))


def _view(r: Reader, kind: int) -> None:
    require(kind in (0, 2), "no such kind of view")
    _shown = r.each(r.u) if kind == 2 else None
    _view = r.text(), r.option(lambda: r.each(r.u)), r.s(), r.s(), r.option(r.u), r.byte()


class Directory:
    def __init__(self, creator: bytes, table: bytes, start: int = 0) -> None:
        """`start` is the position of the first entry to be appended."""
        self.creator, self.table, self.start = creator, table, start
        self.length = start
        self.hashes = {} if start else {0: table}
        """By the directory's length, the hash of its last entry."""
        self.owners = {start: Owners.verify(b"\1", table, creator)}
        """Likewise."""
        self.restating = False
        self.format, self.generation, self.numbered = 1, 0, 0
        self.definition = b""
        self.erasable: Erasable | None = None
        self.subjects: dict[bytes, Subject] = {}
        """Of all that has a past."""
        self.derived: list[tuple[int, bytes]] = []
        """The generation and the salt of each root from format 1."""
        self.grants: list[tuple[int, bytes, bytes]] = []
        """The table's generation, the recipient and the grant, for holder 0."""
        self.listings: list[Listing] = []
        self.streams: set[bytes] = set()
        self.envelopes: dict[bytes, tuple[bytes, str]] = {}
        """The stream and the resolution that each id of envelopes is for."""
        self.resolutions: list[Resolution] = []
        self.pools: dict[bytes, Pool] = {}
        self.salts: dict[int, bytes] = {}
        self.declarations: dict[int, tuple[int, bytes]] = {}
        """By column id, each sealed one after its generation."""
        self.widths: dict[int, int] = {}
        self.holders: dict[int, Holder] = {}
        self.keyed: dict[bytes, int] = {}
        """For each stream and pool, the directory's length when it last got new keys or was restated."""
        self.rotated: dict[bytes, int] = {}
        """For each stream that has been rotated, the directory's length at the last time."""
        self.fence = Fence()
        """The latest."""

    @classmethod
    def verify(cls, creator: bytes, table: bytes, entries: list[bytes]) -> "Directory":
        """Reads from the last restatement on. `entries` are by position, and empty where they are gone."""
        start = max((position for position, entry in enumerate(entries) if entry[:1] == b"\2"), default=0)
        directory = cls(creator, table, start)
        for entry in entries[start:]:
            directory.append(entry)
        require(not directory.restating, "the directory ends within a restatement")
        require(directory.definition, "the table has no definition")
        return directory

    def append(self, entry: bytes) -> None:
        r, owners = Reader(entry[:-64]), self.owners[self.length]
        restates = self.length not in self.hashes
        r.version(2 if restates else 1)
        previous, writer, _time = r.take(32), r.u(), r.s()
        if restates:
            self._restate(r, previous)
        require(previous == self.hashes[self.length], "an entry does not follow the one before")
        require(writer == 0 or not self.restating, "only an owner may sign within a restatement")
        if writer == 0 and r.skip(18):
            before, owners = owners, Owners.verify(r.blob(), self.table, self.creator)
            require(owners.follow(before), "deeds do not follow those before")
        else:
            require(not restates, "a restatement names no owners")
        self.owners[self.length + 1] = owners
        digest = verify(self.signers(writer, self.length + (writer == 0)), "directory entry", entry)
        self.apply(r, writer)
        self.length += 1
        self.hashes[self.length] = digest

    def signers(self, writer: int, entries: int, stream: bytes = b"") -> list[bytes]:
        """The keys of a writer that may sign for a stream, or for the whole table, after so many entries."""
        keys = self.keys(writer, entries)
        require(self.covers(writer, stream), "the certificate does not cover that")
        return keys

    def keys(self, writer: int, entries: int) -> list[bytes]:
        """The keys of a writer after so many entries, whatever it may sign for."""
        if writer == 0:
            return [lineage.keys[-1] for lineage in self.owners[entries].present]
        holder = self._holder(writer)
        require(holder.key and holder.since <= entries < holder.until, "the writer has no certificate")
        return [holder.key]

    def covers(self, writer: int, stream: bytes) -> bool:
        return writer == 0 or self._holder(writer).table_wide or stream in self._holder(writer).streams

    def subject(self, stream: bytes) -> Subject:
        """Of a stream or a pool. One without a past was listed in the present era."""
        return self.subjects.get(stream, Subject(stream, self.erasable.era if self.erasable else 0))

    def apply(self, r: Reader, writer: int) -> None:
        """Takes in the facts of an entry whose signature has been checked, after 19 and 18."""
        known, restating = set(self.streams), self.restating
        while r.left():
            fact = r.byte(below=29)
            require(writer == 0 or fact in (1, 9, 16, 17), "only an owner may sign that fact")
            require(fact not in (18, 19), "that fact begins an entry")
            require(restating or fact not in (20, 22, 23, 24, 25), "that fact belongs in a restatement")
            if fact == 9:
                holder, streams, _hash = self._holder(r.u()), _streams(r), r.take(32)
                require(writer == 0 or (not holder.key and known.isdisjoint(streams)), "only an owner may give that")
                holder.streams.update(streams)
            elif fact == 16:
                resolution, pool, streams = r.u(), r.take(16), _streams(r)
                require(writer == 0 or known.isdisjoint(streams), "only an owner may pool that")
                self._pool(resolution, pool, streams)
            elif fact == 21:
                require(
                    (restating or not self.length) and not (self.streams or self.holders), "too late to be erasable"
                )
                self.erasable, _before, _tokens = Erasable(r.u(), r.u(), r.take(32)), r.u(), Subject.read(r)
            else:
                self._apply_fact(fact, r)
        if not self.length and self.format == 1:
            self.derived.append((0, bytes(16)))
        pairs = [(stream, each.name) for stream in self.streams for each in self.resolutions if each.by is None]
        self.envelopes = {derive(None, "envelope id", s, name.encode(), size=16): (s, name) for s, name in pairs}

    def _apply_fact(self, fact: int, r: Reader) -> None:
        length = self.length + 1
        if fact in (7, 8, 20):
            self.fence = Fence(length)
        match fact:
            case 0:
                self.definition = r.blob()
            case 1:
                listing = Listing(_streams(r), r.take(16), r.blob(), self.generation, self.hashes[self.length])
                self.listings.append(listing)
                self.streams.update(listing.streams)
                self.keyed |= dict.fromkeys(listing.streams, length)
            case 2 | 13:
                every, zone, _grace, by = r.text(), r.text(), r.u(), r.each(r.u) if fact == 13 else None
                self.resolutions.append(Resolution(f"{every} in {zone}" if zone else every, by))
            case 3:
                _salt, kind = r.take(16), r.byte()
                self.numbered += 1
                if kind == 1:
                    self.holders[self.numbered], _lifetime = Holder(length, r.take(64), r.flag()), r.u()
                else:
                    self.holders[self.numbered] = Holder(length)
                    _view(r, kind)
                _filter = r.blob()
            case 4:
                require(not self._holder(r.u()).key, "a grant is not of a view")
                _granted, _grantee = r.flag(), r.text() if r.flag() else r.take(64)
            case 5 | 27:
                _members, _keeper = (r.text(), r.u(), _keys(r)), r.take(64 if fact == 27 else 0)
            case 6:
                _expiry = self._holder(r.u()), r.s()
            case 7:
                self._holder(r.u()).until = length
            case 8:
                self.generation += 1
                salt, _holders = r.take(16), r.each(lambda: self._holder(r.u()))
                if self.format == 1:
                    self.derived.append((self.generation, salt))
                moved = r.option(lambda: _streams(r))
                streams = set(self.streams if moved is None else moved)
                pools = {pool for pool in self.pools if self.pools[pool].streams & streams}
                self.keyed |= dict.fromkeys(streams | pools, length)
                self.rotated |= dict.fromkeys(streams, length)
            case 10:
                holder, recipient, grant = r.u(), r.take(64), r.blob()
                if holder:
                    self._holder(holder)
                else:
                    self.grants.append((self.generation, recipient, grant))
            case 11:
                recoveries = self.owners[max(self.owners)].lineages[0].recoveries
                require(r.u() >> 32 <= recoveries, "a reset claims more recoveries than the creator has")
            case 12:
                require(length == 1, "only the first entry names a table that went before")
                _salt = r.blob()
            case 14:
                self.format = r.u()
            case 15:
                column, salt, sealed = r.u(), r.take(16), r.blob()
                self.salts[column] = salt
                if sealed:
                    self.declarations[column] = self.generation, sealed
            case 17:
                self.widths = read_widths(r)
            case 20:
                self.restating = False
            case 22:
                r.each(lambda: self._past(r))
            case 23:
                self.numbered = max(self.numbered, r.u())
            case 24:
                _former = r.option(lambda: _view(r, r.byte())), r.each(r.u), _keys(r), _streams(r)
            case 25:
                _admitted = r.u(), _keys(r)
            case 26:
                _pruned = r.u(), r.u(), r.take(32)
            case 28:
                self.fence = Fence.read(r, length)

    def _restate(self, r: Reader, previous: bytes) -> None:
        require(r.skip(19) and r.u() == self.start, "no restatement begins at that position")
        hashes, _salts, _events, _salt = r.each(lambda: r.take(32)), r.each(lambda: r.take(16)), r.u(), r.take(16)
        require(hashes[-1:] == [previous] and len(hashes) <= min(self.start, 1024), "a restatement has other hashes")
        self.hashes[self.start], self.generation, self.restating = previous, r.u(), True

    def _past(self, r: Reader) -> None:
        own, era, alias = r.take(16), r.u(), r.option(lambda: r.take(16))
        _before, _creator, _floors, _resolutions = r.u(), r.u(), r.each(lambda: (r.u(), r.u())), r.each(r.u)
        self.subjects[own] = Subject(alias or own, era)

    def _pool(self, resolution: int, pool: bytes, streams: list[bytes]) -> None:
        require(resolution < len(self.resolutions) and self.resolutions[resolution].by is not None, "no such pools")
        require(self.streams >= set(streams), "a pool has an unknown stream")
        self.pools.setdefault(pool, Pool(self.resolutions[resolution], set())).streams.update(streams)
        self.keyed.setdefault(pool, self.length + 1)

    def _holder(self, number: int) -> Holder:
        require(number in self.holders, "no such holder")
        return self.holders[number]
