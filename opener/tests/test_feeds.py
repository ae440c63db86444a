"""A stream has the parcels that its head has not absorbed, and a feed that breaks a rule is refused.

`kinds` has one track: a slab that is absorbed, one with hashed sheets, a fence, and a slab that holds its sheet. The
rules that need a signature to break are tried on slabs that these tests write for the table of the vectors.
"""

import struct
from dataclasses import replace

import pytest

from opener.definition import Kind
from opener.feeds import SLAB, Feeds, Slab, masked, read_cell
from opener.heads import Head
from opener.keyring import Keyring
from opener.keys import CHUNKS, derive
from opener.table import Table
from opener.tracks import START, Fence, Subscription, Tip, Track
from opener.wire import Refused, decode, leb128, little
from signing import SECOND, STRANGER, blob, owners, sign, signature
from store import owner, stored, table, written_only
from test_refusals import END, ROTATION, certificate, changes, token
from test_restatements import RESTATED, STATED, restate, restated
from vectors import KEY, OWNER, ROOT, STREAM, WINDOW, directory, good

TRACK, OTHER = Track(0, 0), Track(0, 1)
ABSORBED, FENCED, LAST = ((TRACK, number, SLAB) for number in (1, 2, 3))
SHEET = (TRACK, 2, "sheet")


def places(place):
    """The ids of the two streams are random, so their parcels are on either of the two sheets or on both."""
    if place != SHEET:
        return [place]
    filled = {(TRACK, 2, stream[0] >> 7) for stream, head in table("kinds").heads.items() if head.subscriptions}
    assert filled
    return sorted(filled)


@pytest.fixture
def kept():
    written_only("feeds")
    return stored("kinds")


def fed(kept):
    """The rows that `kinds` has in this store's feeds."""
    opened = table("kinds")
    feeds = Feeds(opened.keyring, kept.tracks, kept.slabs)
    return repr([list(feeds.rows(head)) for head in opened.heads.values()])


def refused(kept, why):
    opened = Table(owner("kinds"), kept)
    with pytest.raises(Refused, match=why):
        [list(opened.rows(stream)) for stream in opened.directory.streams]


def test_what_the_written_store_has(kept):
    """`test_store.py` compares the rows with the plaintext."""
    opened, fence = table("kinds"), table("kinds").directory.fence
    assert (kept.tracks, kept.slabs.keys()) == ({TRACK: 3}, {ABSORBED, FENCED, LAST, *places(SHEET)})
    absorbed, fenced, last = (Slab.parse(kept.slabs[place]) for place in (ABSORBED, FENCED, LAST))
    assert [each.absorbed for head in opened.heads.values() for each in head.subscriptions] == [{0: 1}] * 2
    assert fence.tips == {TRACK: fenced.tip}
    assert absorbed.entries <= fenced.entries < fence.entries <= last.entries
    assert (len(absorbed.sheets), len(fenced.sheets), type(last.sheets)) == (1, 2, bytes)
    read = [(slab, parcel.rows) for head in opened.heads.values() for slab, parcel in opened.feeds.parcels(head)]
    assert [sum(rows for slab, rows in read if slab == each) for each in (absorbed, fenced, last)] == [0, 60, 1]


def test_the_feed_of_a_writer_with_a_certificate():
    written_only("feeds")
    opened = table("heart")
    ((subscription, head),) = ((each, head) for head in opened.heads.values() for each in head.subscriptions)
    assert opened.directory.holders[subscription.writer].key
    assert (subscription.absorbed, len(list(opened.feeds.rows(head)))) == ({}, 9)


@pytest.mark.parametrize("place", [ABSORBED, FENCED, LAST, SHEET], ids=lambda place: str(place[1:]))
def test_a_change_to_any_byte(kept, place):
    """Only the last slab's signature counts."""
    for at in places(place):
        original = kept.slabs[at]
        spare = original[-64:] if at in (ABSORBED, FENCED) else b""
        for changed in changes(original.removesuffix(spare)):
            with pytest.raises(Refused):
                fed(replace(kept, slabs=kept.slabs | {at: changed + spare}))


@pytest.mark.parametrize("place", [FENCED, LAST, SHEET], ids=lambda place: str(place[1:]))
def test_a_lost_slab_or_sheet(kept, place):
    for lost in places(place):
        refused(replace(kept, slabs={at: body for at, body in kept.slabs.items() if at != lost}), "is missing")


def test_an_absorbed_slab_is_not_needed(kept):
    del kept.slabs[ABSORBED]
    assert fed(kept) == fed(stored("kinds"))


@pytest.mark.parametrize("tracks", [{}, {TRACK: 1}])
def test_a_stored_track_that_ends_before_its_fence(kept, tracks):
    refused(replace(kept, tracks=tracks), "ends before its fence")


@pytest.mark.parametrize(("a", "b"), [(ABSORBED, FENCED), (FENCED, LAST)])
def test_swapped_slabs(kept, a, b):
    kept.slabs[a], kept.slabs[b] = kept.slabs[b], kept.slabs[a]
    refused(kept, "stands in")


def test_another_sheet_in_the_place_of_one(kept):
    signed = [Slab.parse(kept.slabs[LAST]).sheets, *(kept.slabs[at] for at in places(SHEET))]
    for at in places(SHEET):
        for other in set(signed) - {kept.slabs[at]}:
            refused(replace(kept, slabs=kept.slabs | {at: other}), "a sheet is not genuine")


def test_a_slab_on_another_track(kept):
    kept.tracks[OTHER], kept.slabs[OTHER, 1, SLAB] = 1, kept.slabs[ABSORBED]
    refused(kept, "stands in")


def test_a_slab_of_another_table(kept):
    kept.tracks[OTHER], kept.slabs[OTHER, 5, SLAB] = 5, good("signed-slab")[0]
    refused(kept, "before a fence")


def test_unsigned_slabs(kept):
    """The last vouches for the others, and the fence for a track that ends at it."""
    for place in ABSORBED, FENCED:
        kept.slabs[place] = kept.slabs[place][:-64] + bytes(64)
    assert fed(kept) == fed(stored("kinds"))
    assert fed(replace(kept, tracks={TRACK: 2})) == fed(replace(stored("kinds"), tracks={TRACK: 2}))
    body, digest = kept.slabs[LAST][:-64], Slab.parse(kept.slabs[LAST]).tip.hash
    for forged in bytes(64), signature(STRANGER, "signed slab", digest):
        kept.slabs[LAST] = body + forged
        refused(kept, "signature of a signed slab")


SALT, TIME = b"\x0b" * 16, WINDOW * 3600 * 10**6


def each(items):
    return leb128(len(items)) + b"".join(items)


def numbers(values):
    return each([leb128(value) for value in values])


def parcel(stream=STREAM, version=1, time=TIME, rows=1, cells=1):
    cell = masked(KEY.leaf(0, CHUNKS, WINDOW), SALT, b"\0" + little(time, 8))
    return stream + leb128(2 * WINDOW) + bytes([0, version, rows]) + blob(blob(cell) * cells)


def sheet(*parcels):
    return b"\1" + b"".join(parcels)


def fence(*tips):
    return b"\x1c" + each([bytes([track.writer, track.index, tip.number]) + tip.hash for track, tip in tips])


class Feed:
    """One writer's feed, after these entries."""

    def __init__(self, *entries, writer=0, by=OWNER):
        self.directory, self.writer, self.by = directory(), writer, by
        self.tracks, self.slabs, self.tips = {}, {}, {}
        for facts in entries:
            sign(self.directory, facts)

    def write(self, index=0, sheets=None, known=(), entries=None, by=None, columns=(0,), windows=(WINDOW,), rows=1):
        """`sheets` is one to hold, or a list to hash."""
        track, entries = Track(self.writer, index), entries or self.directory.length
        before, sheets = self.tips.get(index, START), sheet(parcel()) if sheets is None else sheets
        number = self.tracks[track] = before.number + 1
        body = bytes([1, entries]) + self.directory.hashes.get(entries, bytes(32))
        body += bytes([self.writer, index, before.number]) + before.hash + b"\1\0" + SALT + numbers(known)
        body += numbers(columns) + numbers([2 * window for window in windows]) + leb128(rows)
        if isinstance(sheets, bytes):
            body += b"\0" + blob(sheets)
        else:
            body += b"\1" + each([derive(None, "sheet", one, version=2) if one else bytes(32) for one in sheets])
            self.slabs |= {(track, number, at): one for at, one in enumerate(sheets) if one}
        tip = self.tips[index] = Tip(number, derive(None, "slab", body, version=2))
        self.slabs[track, number, SLAB] = body + signature(by or self.by, "signed slab", tip.hash)
        return tip

    def read(self, *absorbed, reached=None):
        """The number of rows for a head of version 1 that has absorbed these tips, by index."""
        progress = {index: tip.number for index, tip in enumerate(absorbed) if tip.number}
        digest = derive(None, "absorbed", b"".join(tip.hash for tip in absorbed if tip.number), version=2)
        head = Head(STREAM, 1, [], {}, 0, [Subscription(self.writer, progress, digest, reached or {})])
        rows = list(Feeds(Keyring(self.directory, {0: ROOT}), self.tracks, self.slabs).rows(head))
        assert all(row == {"time": TIME} for row in rows)
        return len(rows)

    def refuses(self, why, *absorbed, reached=None):
        with pytest.raises(Refused, match=why):
            self.read(*absorbed, reached=reached)


def test_only_slabs_beyond_those_absorbed_count():
    feed = Feed()
    assert feed.read() == 0
    first, second, third, other = feed.write(), feed.write(), feed.write(), feed.write(2)
    counts = [feed.read(), feed.read(first), feed.read(second, START, other), feed.read(third, START, other)]
    assert counts == [4, 3, 1, 0]
    del feed.slabs[TRACK, 1, SLAB], feed.slabs[TRACK, 2, SLAB]
    assert feed.read(second) == 2
    feed.refuses("a slab is missing", first)


def test_a_head_that_has_absorbed_another_slab():
    feed = Feed()
    first, _ = feed.write(), feed.write()
    feed.refuses("absorbed other slabs", Tip(1, b"\1" * 32))
    del feed.slabs[TRACK, 1, SLAB]
    feed.refuses("absorbed other slabs", Tip(1, b"\1" * 32))
    assert feed.read(first) == 1


def test_a_signed_slab_of_a_fork():
    feed, fork = Feed(), Feed()
    feed.write(), feed.write(), fork.write(sheets=sheet(parcel(version=0)))
    feed.slabs |= fork.slabs
    feed.refuses("does not follow")


def test_a_track_that_ends_before_what_a_head_or_another_track_has_seen():
    feed = Feed()
    feed.write(), feed.write(1)
    assert feed.read(reached={0: 1, 1: 1}) == 2
    feed.refuses("ends before a known slab", reached={0: 2})
    feed.refuses("ends before a known slab", reached={2: 1})
    feed.refuses("ends before a known slab", Tip(2, b"\1" * 32))
    last = feed.write(1, known=[2, 1])
    feed.refuses("ends before a known slab")
    feed.refuses("ends before a known slab", START, last)
    feed.write()
    assert feed.read() == 4


def test_a_parcel_that_is_newer_than_its_head():
    feed = Feed()
    tip = feed.write(sheets=sheet(parcel(version=2)))
    feed.refuses("newer than its head")
    sign(feed.directory, ROTATION[:-1] + b"\1\0" + fence((TRACK, tip)))  # It rotates no stream.
    feed.refuses("newer than its head")
    sign(feed.directory, ROTATION + fence((TRACK, tip)))
    assert feed.read() == 1
    feed.write(sheets=sheet(parcel(version=2)))
    feed.refuses("newer than its head")


def test_a_fence():
    feed = Feed()
    tip = feed.write(by=STRANGER)
    feed.refuses("signature")
    sign(feed.directory, fence((TRACK, tip)))
    assert feed.read() == 1
    feed.write(entries=1)
    feed.refuses("before a fence")
    feed.write()
    assert feed.read() == 3
    feed.write(1, entries=1)
    feed.refuses("before a fence")


@pytest.mark.parametrize("later", [False, True])
def test_another_slab_at_a_fence(later):
    feed = Feed()
    tip = feed.write()
    sign(feed.directory, fence((TRACK, Tip(1, b"\1" * 32))))
    if later:
        feed.write()
        del feed.slabs[TRACK, 1, SLAB]
    feed.refuses("another slab at its fence", tip)


def test_a_fenced_track_that_is_lost():
    Feed(fence((OTHER, Tip(1, b"\1" * 32)))).refuses("ends before its fence")


@pytest.mark.parametrize("facts", [END, ROTATION])
def test_a_fence_without_tips(facts):
    feed = Feed(certificate(True))
    tip = feed.write()
    sign(feed.directory, fence((TRACK, tip)))
    sign(feed.directory, facts)
    feed.refuses("before a fence")
    sign(feed.directory, fence((TRACK, tip)))
    assert feed.read() == 1


def test_the_end_of_a_restatement_is_a_fence():
    assert restated(restate() + owners() + STATED + RESTATED).fence == Fence(2, {})


def test_a_revoked_writer_keeps_its_slabs_and_adds_none():
    feed = Feed(certificate(True), writer=1, by=SECOND)
    tip = feed.write()
    sign(feed.directory, END + fence((Track(1, 0), tip)))
    assert feed.read() == 1
    feed.write(entries=2)
    feed.refuses("before a fence")
    feed.write()
    feed.refuses("no certificate")


def test_a_writer_of_some_streams():
    feed = Feed(certificate(False), writer=1, by=SECOND)
    feed.write()
    sign(feed.directory, token(1))
    assert feed.read() == 1
    feed.write(by=OWNER)
    feed.refuses("signature")


def test_hashed_sheets():
    """The stream's id begins with 0x5151."""
    feed, other = Feed(), b"\xff" * 16
    feed.write(sheets=[b"", sheet(parcel()), b"", sheet(parcel(other))], rows=2)
    feed.write(sheets=[b"", sheet(parcel(other))])
    assert feed.read() == 1


@pytest.mark.parametrize(
    ("slab", "why"),
    [
        ({"entries": 2}, "another directory"),
        ({"index": 64}, "out of range"),
        ({"known": [1, 0]}, "progress is too long"),
        ({"known": [1] * 65}, "progress is too long"),
        ({"columns": [2]}, "columns are out of order"),
        ({"columns": [0, 3, 2]}, "columns are out of order"),
        ({"columns": [0, 2]}, "other columns"),
        *[({"columns": [0, n], "sheets": sheet(parcel(cells=2))}, "no field") for n in (1, 5, 9)],
        ({"windows": [WINDOW, WINDOW]}, "windows are out of order"),
        ({"windows": [WINDOW + 1]}, "other windows"),
        ({"rows": 2}, "another number of rows"),
        ({"sheets": bytes(2**21)}, "too large"),
        *[({"sheets": [b""] * n}, "that many sheets") for n in (0, 3, 8192)],
        ({"sheets": [b"", sheet(parcel())]}, "another's parcel"),
        ({"sheets": [sheet(parcel()), sheet()]}, "is empty"),
        ({"sheets": sheet(parcel(), parcel()), "rows": 2}, "parcels are out of order"),
        *[({"sheets": sheet(parcel(rows=n)), "rows": n}, "too few or too many") for n in (0, 64)],
        ({"sheets": sheet(parcel(time=TIME - 1))}, "outside its parcel's window"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_signed_slab_that_is_malformed(slab, why):
    feed = Feed()
    tip = feed.write(**slab)
    feed.tracks[TRACK], feed.slabs[TRACK, 1, SLAB] = 1, feed.slabs[Track(0, slab.get("index", 0)), tip.number, SLAB]
    feed.refuses(why)


@pytest.mark.parametrize(
    ("kind", "cell", "why"),
    [
        (Kind.BIGINT, b"\2" + bytes(8), "spare bits"),
        (Kind.FLOAT8, b"\1" + struct.pack("<d", -0.0), "a NULL has a value"),
        (Kind.BIGINT, bytes(9 + 32), "trailing bytes"),
        (Kind.BOOLEAN, b"\0" + little(2, 8), "out of range"),
        (Kind.TEXT, b"\0" + little(-1, 8) + bytes(32), "cut short"),
        (Kind.TEXT, b"\0" + little(33, 8) + bytes(48), "cut short"),
        (Kind.TEXT, b"\0" + little(32, 8) + bytes(64), "trailing bytes"),
        (Kind.TEXT, b"\0" + little(1, 8) + b"ab" + bytes(30), "padding"),
        (Kind.TEXT, b"\0" + little(1, 8) + b"\xff" + bytes(31), "not UTF-8"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_cell_that_is_malformed(kind, cell, why):
    with pytest.raises(Refused, match=why):
        decode(cell, lambda r: read_cell(r, kind, rows=1))


@pytest.mark.parametrize(
    ("facts", "why"),
    [
        (fence((OTHER, Tip(1, bytes(32))), (TRACK, Tip(1, bytes(32)))), "out of order"),
        (fence((TRACK, Tip(0, b"\1" * 32))), "a hash and no slab"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_fence_that_is_malformed(facts, why):
    with pytest.raises(Refused, match=why):
        sign(directory(), facts)


def test_only_an_owner_signs_a_fence():
    with pytest.raises(Refused, match="only an owner"):
        sign(Feed(certificate(True)).directory, fence(), SECOND, writer=1)


@pytest.mark.parametrize(("options", "why"), [(b"\x08", "out of range"), (b"\2\0", "needless")])
def test_options_of_a_head_that_are_malformed(options, why):
    with pytest.raises(Refused, match=why):
        decode(STREAM + bytes(32 + 5) + options, Head.read)
