"""Feeds: the slabs of a writer's small commits, and the parcels in them that a head has not absorbed."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

from .cells import read_bits, read_double
from .definition import FLOATS, TEXTS, Kind, Role, Value
from .directory import Directory
from .heads import Head
from .keyring import Keyring
from .keys import CHUNKS, derive, verify
from .tracks import START, TRACKS, Progress, Subscription, Tip, Track, read_progress
from .trees import NONE
from .wire import Reader, Refused, ascending, decode, require, utf8

Tracks = dict[Track, int]
"""The number of each one's last slab."""
Slabs = dict[tuple[Track, int, int], bytes]
"""By the track, the number and the sheet."""
SLAB = -1
"""In place of a sheet, for the slab itself."""


@dataclass(frozen=True)
class Parcel:
    stream: bytes
    window: int
    generation: int
    version: int
    rows: int
    cells: list[bytes]
    """One for each of the slab's columns."""

    @classmethod
    def read(cls, r: Reader) -> "Parcel":
        parcel = cls(r.take(16), r.s(), r.u(), r.u(), r.u(), decode(r.blob(), lambda r: r.rest(r.blob)))
        require(1 <= parcel.rows <= 63, "a parcel has too few or too many rows")
        require(-(2**39) <= parcel.window < 2**39, "a window is out of range")
        return parcel


def read_sheet(r: Reader) -> list[Parcel]:
    parcels = r.rest(lambda: Parcel.read(r))
    require(ascending((parcel.stream, parcel.window) for parcel in parcels), "parcels are out of order")
    return parcels


def sheet_of(stream: bytes, sheets: int) -> int:
    return int.from_bytes(stream[:2], "big") * sheets >> 16


@dataclass(frozen=True)
class Slab:
    tip: Tip
    """Its own number and hash."""
    entries: int
    directory_hash: bytes
    track: Track
    before: Tip
    salt: bytes
    known: Progress
    columns: list[int]
    windows: list[int]
    rows: int
    sheets: bytes | list[bytes]
    """The one that it holds, or the hash of each."""
    signature: bytes

    @classmethod
    def parse(cls, signed: bytes) -> "Slab":
        """Does not check the signature."""
        body, signature = signed[:-64], signed[-64:]
        require(len(body) <= 2**21, "a slab is too large")
        r = Reader(body)
        r.version()
        entries, directory_hash, track, before = r.u(), r.take(32), Track.read(r), Tip.read(r)
        _since, _time, salt, known = r.u(), r.s(), r.take(16), read_progress(r)
        columns, windows, rows = r.each(r.u), r.each(r.s), r.u()
        sheets: bytes | list[bytes] = r.each(lambda: r.take(32)) if r.flag() else r.blob()
        require(not r.left(), "trailing bytes")
        require(columns[:1] == [0] and ascending(columns), "a slab's columns are out of order")
        require(ascending(windows), "a slab's windows are out of order")
        if isinstance(sheets, list):
            require(len(sheets).bit_count() == 1 and len(sheets) <= 4096, "a slab cannot have that many sheets")
        tip = Tip(before.number + 1, derive(None, "slab", body, version=2))
        return cls(tip, entries, directory_hash, track, before, salt, known, columns, windows, rows, sheets, signature)

    def verify(self, directory: Directory) -> None:
        require(directory.hashes.get(self.entries) == self.directory_hash, "a slab is of another directory")
        keys = directory.keys(self.track.writer, self.entries)
        verify(keys, "signed slab", self.tip.hash + self.signature, version=2)

    def parcels(self, stored: Slabs) -> list[Parcel]:
        """Those of all its sheets. They are genuine if the slab is."""
        if isinstance(self.sheets, bytes):
            parcels = decode(self.sheets, read_sheet, version=1)
        else:
            parcels = []
            for number, genuine in enumerate(self.sheets):
                if genuine == NONE:
                    continue
                place = self.track, self.tip.number, number
                require(place in stored, "a sheet is missing")
                require(derive(None, "sheet", stored[place], version=2) == genuine, "a sheet is not genuine")
                found = decode(stored[place], read_sheet, version=1)
                homes = {sheet_of(parcel.stream, len(self.sheets)) for parcel in found}
                require(homes == {number}, "a sheet is empty or has another's parcel")
                parcels += found
        require(all(len(parcel.cells) == len(self.columns) for parcel in parcels), "a parcel has other columns")
        require(sorted({parcel.window for parcel in parcels}) == self.windows, "a slab has other windows")
        require(sum(parcel.rows for parcel in parcels) == self.rows, "a slab has another number of rows")
        return parcels


def masked(leaf: bytes, salt: bytes, cell: bytes) -> bytes:
    """Puts a cell's pad on, or takes it off."""
    return bytes(a ^ b for a, b in zip(cell, derive(leaf, "parcel", salt, size=len(cell), version=2), strict=True))


def read_cell(r: Reader, kind: Kind, rows: int) -> list[Value]:
    """Values are as in a chunk."""
    nulls, words = read_bits(r, rows, 1), [r.take(8) for _ in range(rows)]
    require(not any(any(word) for null, word in zip(nulls, words, strict=True) if null), "a NULL has a value")

    def value(word: Reader) -> Value:
        if kind in FLOATS:
            return read_double(word)
        number = word.fixed(8, signed=True)
        require(kind != Kind.BOOLEAN or number in (0, 1), "a boolean is out of range")
        return utf8(r.take(number)) if kind in TEXTS else number

    start = r.at
    values = [None if null else value(Reader(word)) for null, word in zip(nulls, words, strict=True)]
    if kind in TEXTS:
        length = r.at - start
        require(not any(r.take((1 << (max(length, 32) - 1).bit_length()) - length)), "the padding is wrong")
    return values


def open_parcel(keyring: Keyring, slab: Slab, parcel: Parcel) -> list[dict[str, Value]]:
    """Its rows, with the columns that the slab has and the table has not dropped."""
    key, opened = keyring.stream_key(parcel.stream, parcel.generation), {}
    columns = {c.id: c for c in keyring.definition.columns if c.role != Role.TAG and not c.statistic}
    size = keyring.definition.window_seconds * 10**6
    for number, cell in zip(slab.columns, parcel.cells, strict=True):
        if (column := columns.get(number)) is None:
            raise Refused("a slab has a column that is no field")
        if column.is_dropped:
            continue
        plain = masked(key.leaf(number, CHUNKS, parcel.window), slab.salt, cell)
        values = opened[column.name] = decode(plain, partial(read_cell, kind=column.kind, rows=parcel.rows))
        if column.role == Role.TIME:
            inside = all(isinstance(time, int) and time // size == parcel.window for time in values)
            require(inside, "a row is outside its parcel's window")
    return [dict(zip(opened, row, strict=True)) for row in zip(*opened.values(), strict=True)]


class Feeds:
    """Verifies a feed each time that it is read for a head."""

    def __init__(self, keyring: Keyring, tracks: Tracks, slabs: Slabs) -> None:
        self.keyring, self.directory, self.tracks, self.slabs = keyring, keyring.directory, tracks, slabs

    def rows(self, head: Head) -> Iterator[dict[str, Value]]:
        for slab, parcel in self.parcels(head):
            yield from open_parcel(self.keyring, slab, parcel)

    def parcels(self, head: Head) -> Iterator[tuple[Slab, Parcel]]:
        """The genuine parcels of a head's stream that it has not absorbed."""
        for subscription in head.subscriptions:
            for slab in self.unabsorbed(subscription):
                for parcel in slab.parcels(self.slabs):
                    if parcel.stream != head.stream:
                        continue
                    rotated = self.directory.rotated.get(head.stream, 0) > slab.entries
                    require(parcel.version <= head.version or rotated, "a parcel is newer than its head")
                    yield slab, parcel

    def unabsorbed(self, subscription: Subscription) -> list[Slab]:
        """The genuine slabs beyond `absorbed`, by track and number."""
        tracks = [Track(subscription.writer, index) for index in range(TRACKS)]
        slabs, hashes, known = [], b"", [subscription.absorbed, subscription.reached]
        for track in tracks:
            if last := self._last(track):
                known.append(last.known)
        for track in tracks:
            end, absorbed = self.tracks.get(track, 0), subscription.absorbed.get(track.index, 0)
            require(all(each.get(track.index, 0) <= end for each in known), "a track ends before a known slab")
            if (tip := self._tip(track, absorbed)) is None:
                raise Refused("a slab is missing")
            if absorbed:
                hashes += tip.hash
            for number in range(absorbed + 1, end + 1):
                slab = self._slab(track, number)
                require(slab.before == tip, "a slab does not follow the one before")
                slabs.append(slab)
                tip = slab.tip
        require(derive(None, "absorbed", hashes, version=2) == subscription.hash, "a head has absorbed other slabs")
        return slabs

    def _last(self, track: Track) -> Slab | None:
        """The last slab of a track that has begun. Its signature or the fence vouches for it."""
        fence, end = self.directory.fence, self.tracks.get(track, 0)
        fenced = fence.tips.get(track, START)
        require(end >= fenced.number, "a track ends before its fence")
        if not end:
            return None
        last = self._slab(track, end)
        # The slab at the fence can be gone along with the next, and then the head has absorbed both.
        require(self._tip(track, fenced.number) in (fenced, None), "a track has another slab at its fence")
        if last.entries < fence.entries:
            require(last.tip == fenced, "a slab from before a fence lies beyond it")
        else:
            last.verify(self.directory)
        return last

    def _tip(self, track: Track, number: int) -> Tip | None:
        """From the slab with that number or else from the next, if the store has either."""
        if not number:
            return START
        if (track, number, SLAB) in self.slabs:
            return self._slab(track, number).tip
        return self._slab(track, number + 1).before if (track, number + 1, SLAB) in self.slabs else None

    def _slab(self, track: Track, number: int) -> Slab:
        require((track, number, SLAB) in self.slabs, "a slab is missing")
        slab = Slab.parse(self.slabs[track, number, SLAB])
        require((slab.track, slab.tip.number) == (track, number), "a slab stands in for another")
        return slab
