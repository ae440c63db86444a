"""A table's directory: the chain of signed entries, and the state that their facts build."""

from dataclasses import dataclass, field

from .definition import Definition, Value
from .keys import Identity, StreamKey, declaration_key, derive, entry_key, unseal, verify
from .wire import Reader, Refused, ascending, decode, require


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


def read_widths(r: Reader) -> dict[int, int]:
    widths = r.each(lambda: (r.u(), r.byte()))
    require(ascending(column for column, _ in widths), "widths are out of order")
    return dict(widths)


def _streams(r: Reader) -> list[bytes]:
    return r.each(lambda: r.take(16))


class Directory:
    definition: Definition

    def __init__(self, owner: Identity, table: bytes) -> None:
        self.owner, self.table = owner, table
        self.hashes = [table]
        """The table's id, and then the hash of each entry."""
        self.format = 1
        self.roots = [owner.root(table, 0, bytes(16))]
        self.streams: dict[bytes, dict[str, Value]] = {}
        self.envelopes: dict[bytes, tuple[bytes, str]] = {}
        """The stream and the resolution that each id of envelopes is for."""
        self.resolutions: list[Resolution] = []
        self.pools: dict[bytes, Pool] = {}
        self.salts: dict[int, bytes] = {}
        self.declarations: dict[int, str] = {}
        self.widths: dict[int, int] = {}
        self.holders: list[Holder] = []
        self.keyed: dict[bytes, int] = {}
        """For each stream and pool, the directory's length when it last got new keys."""

    def append(self, entry: bytes) -> None:
        r = Reader(entry[:-64])
        r.version()
        require(r.take(32) == self.hashes[-1], "an entry does not follow the one before")
        writer, _time = r.u(), r.s()
        digest = verify(self.signer(writer, len(self.hashes) - 1), "directory entry", entry)
        self.apply(r, writer)
        self.hashes.append(digest)

    def signer(self, writer: int, entries: int, stream: bytes = b"") -> bytes:
        """The key of a writer that may sign for a stream, or for the whole table, after so many entries."""
        if writer == 0:
            return self.owner.public
        holder = self._holder(writer)
        require(holder.key and holder.since <= entries < holder.until, "the writer has no certificate")
        require(holder.table_wide or stream in holder.streams, "the certificate does not cover that")
        return holder.key

    def stream_key(self, stream: bytes, generation: int) -> StreamKey:
        require(generation < len(self.roots), "no such generation")
        source, resolution = self.envelopes.get(stream, (stream, ""))
        key = StreamKey.of(self.roots[generation], source, self.salts)
        return key.envelopes(resolution) if resolution else key

    def apply(self, r: Reader, writer: int) -> None:
        """Takes in the facts of an entry whose signature has been checked."""
        known = set(self.streams)
        while r.left():
            fact = r.byte(below=18)
            require(writer == 0 or fact in (1, 9, 16, 17), "only the owner may sign that fact")
            require(fact in (0, 12, 14, 15) or hasattr(self, "definition"), "the table has no definition")
            if fact == 9:
                holder, streams, _hash = self._holder(r.u()), _streams(r), r.take(32)
                require(writer == 0 or (not holder.key and known.isdisjoint(streams)), "only the owner may give that")
                holder.streams.update(streams)
            elif fact == 16:
                resolution, pool, streams = r.u(), r.take(16), _streams(r)
                require(writer == 0 or known.isdisjoint(streams), "only the owner may pool that")
                self._pool(resolution, pool, streams)
            else:
                self._apply_fact(fact, r)
        pairs = [(stream, each.name) for stream in self.streams for each in self.resolutions if each.by is None]
        self.envelopes = {derive(None, "envelope id", s, name.encode(), size=16): (s, name) for s, name in pairs}

    def _apply_fact(self, fact: int, r: Reader) -> None:
        length = len(self.hashes)
        match fact:
            case 0:
                self.definition = decode(r.blob(), lambda d: Definition.read(d, self.declarations))
            case 1:
                ids, key, sealed = _streams(r), entry_key(self.roots[-1], r.take(16)), r.blob()
                self.streams |= unseal(key, sealed, self.hashes[-1], lambda t: {s: self._tags(t, s) for s in ids})
                self.keyed |= dict.fromkeys(ids, length)
            case 2 | 13:
                every, zone, _grace, by = r.text(), r.text(), r.u(), r.each(r.u) if fact == 13 else None
                self.resolutions.append(Resolution(f"{every} in {zone}" if zone else every, by))
            case 3:
                _salt, kind = r.take(16), r.byte(below=3)
                if kind == 1:
                    self.holders.append(Holder(length, r.take(64), r.flag()))
                    _lifetime = r.u()
                else:
                    self.holders.append(Holder(length))
                    _shown = r.each(r.u) if kind == 2 else None
                    _view = r.text(), r.option(lambda: r.each(r.u)), r.s(), r.s(), r.option(r.u), r.byte()
                _filter = r.blob()
            case 4:
                require(not self._holder(r.u()).key, "a grant is not of a view")
                _granted, _grantee = r.flag(), r.text() if r.flag() else r.take(64)
            case 5:
                _members = r.text(), r.u(), r.each(lambda: r.take(64))
            case 6:
                _expiry = self._holder(r.u()), r.s()
            case 7:
                self._holder(r.u()).until = length
            case 8:
                self.roots.append(self.owner.root(self.table, len(self.roots), r.take(16)))
                _holders, moved = r.each(lambda: self._holder(r.u())), r.option(lambda: _streams(r))
                streams = set(self.streams if moved is None else moved)
                pools = {pool for pool in self.pools if self.pools[pool].streams & streams}
                self.keyed |= dict.fromkeys(streams | pools, length)
            case 10:
                _keys = self._holder(r.u()), r.take(64), r.blob()
            case 11:
                _serial = r.u()
            case 12:
                require(length == 1, "only the first entry names a table that went before")
                _salt = r.blob()
            case 14:
                self.format = r.u()
            case 15:
                column, salt, sealed = r.u(), r.take(16), r.blob()
                self.salts[column] = salt
                if sealed:
                    key = declaration_key(self.roots[-1], salt)
                    self.declarations[column] = unseal(key, sealed, b"", Reader.text, lambda n: n + -n % 256)
            case 17:
                self.widths = read_widths(r)

    def _pool(self, resolution: int, pool: bytes, streams: list[bytes]) -> None:
        require(resolution < len(self.resolutions) and self.resolutions[resolution].by is not None, "no such pools")
        require(self.streams.keys() >= set(streams), "a pool has an unknown stream")
        self.pools.setdefault(pool, Pool(self.resolutions[resolution], set())).streams.update(streams)
        self.keyed.setdefault(pool, len(self.hashes))

    def _holder(self, number: int) -> Holder:
        if not 1 <= number <= len(self.holders):
            raise Refused("no such holder")
        return self.holders[number - 1]

    def _tags(self, r: Reader, stream: bytes) -> dict[str, Value]:
        start, tags = r.at, self.definition.read_tags(r)
        require(self.owner.stream_id(self.table, r.data[start : r.at]) == stream, "a stream has other tags")
        return tags
