"""A table's directory: the chain of signed entries, and the state that their facts build."""

from dataclasses import dataclass, field

from .definition import Definition, Value
from .keys import Identity, StreamKey, derive, entry_key, unseal, verify
from .wire import Reader, Refused, decode, require


@dataclass
class Holder:
    """A view, or with a key a writer's certificate. `since` and `until` are lengths of the directory."""

    since: int
    key: bytes = b""
    table_wide: bool = False
    until: float = float("inf")
    streams: set[bytes] = field(default_factory=set)


def _streams(r: Reader) -> list[bytes]:
    return r.each(lambda: r.take(16))


class Directory:
    definition: Definition

    def __init__(self, owner: Identity, table: bytes) -> None:
        self.owner, self.table = owner, table
        self.hashes = [table]
        """The table's id, and then the hash of each entry."""
        self.roots = [owner.root(table, 0, bytes(16))]
        self.streams: dict[bytes, dict[str, Value]] = {}
        self.envelopes: dict[bytes, tuple[bytes, str]] = {}
        """The stream and the resolution that each id of envelopes is for."""
        self.resolutions: list[str] = []
        self.holders: list[Holder] = []
        self.keyed: dict[bytes, int] = {}
        """For each stream, the directory's length when it last got new keys."""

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
        key = StreamKey.of(self.roots[generation], source)
        return key.envelopes(resolution) if resolution else key

    def apply(self, r: Reader, writer: int) -> None:
        """Takes in the facts of an entry whose signature has been checked."""
        known = set(self.streams)
        while r.left():
            fact = r.byte(below=13)
            require(writer == 0 or fact in (1, 9), "only the owner may sign that fact")
            require(fact in (0, 12) or hasattr(self, "definition"), "the table has no definition")
            if fact == 9:
                holder, streams, _hash = self._holder(r.u()), _streams(r), r.take(32)
                require(writer == 0 or (not holder.key and known.isdisjoint(streams)), "only the owner may give that")
                holder.streams.update(streams)
            else:
                self._apply_fact(fact, r)
        pairs = [(stream, name) for stream in self.streams for name in self.resolutions]
        self.envelopes = {derive(None, "envelope id", s, name.encode(), size=16): (s, name) for s, name in pairs}

    def _apply_fact(self, fact: int, r: Reader) -> None:
        length = len(self.hashes)
        match fact:
            case 0:
                self.definition = decode(r.blob(), Definition.read)
            case 1:
                ids, key, sealed = _streams(r), entry_key(self.roots[-1], r.take(16)), r.blob()
                self.streams |= unseal(key, sealed, self.hashes[-1], lambda t: {s: self._tags(t, s) for s in ids})
                self.keyed |= dict.fromkeys(ids, length)
            case 2:
                every, zone, _grace = r.text(), r.text(), r.u()
                self.resolutions.append(f"{every} in {zone}" if zone else every)
            case 3:
                _salt, is_writer = r.take(16), r.flag()
                if is_writer:
                    self.holders.append(Holder(length, r.take(64), r.flag()))
                    _lifetime = r.u()
                else:
                    self.holders.append(Holder(length))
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
                self.keyed |= dict.fromkeys(self.streams if moved is None else moved, length)
            case 10:
                _keys = self._holder(r.u()), r.take(64), r.blob()
            case 11:
                _serial = r.u()
            case 12:
                require(length == 1, "only the first entry names a table that went before")
                _salt = r.blob()

    def _holder(self, number: int) -> Holder:
        if not 1 <= number <= len(self.holders):
            raise Refused("no such holder")
        return self.holders[number - 1]

    def _tags(self, r: Reader, stream: bytes) -> dict[str, Value]:
        start, tags = r.at, self.definition.read_tags(r)
        require(self.owner.stream_id(self.table, r.data[start : r.at]) == stream, "a stream has other tags")
        return tags
