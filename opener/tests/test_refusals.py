"""What a store may change without a key, and what a writer may sign without the right, is refused."""

import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from dump import bytea
from opener.directory import Directory
from opener.heads import verify_head
from opener.keys import derive
from opener.links import Link
from opener.table import Table
from opener.wire import Refused, decode
from release import OWNERS, STORE, cells, identity, stored, table
from vectors import STREAM, TABLE, directory, good


def open_all(owner, kept):
    opened = Table(owner, kept)
    rows = [list(opened.rows(stream)) for stream in opened.directory.streams]
    return rows, [list(opened.statistics(stream)) for stream in opened.spans]


def changes(data):
    for at in range(len(data)):
        yield data[:at] + bytes([data[at] ^ 1 << at % 8]) + data[at + 1 :]
    yield data[:-1]
    yield data + b"\0"


def slots(kept, part):
    """Each value of that part of a table, as a container and its index."""
    if part in ("directory", "heads"):
        return [(getattr(kept, part), index) for index in range(len(getattr(kept, part)))]
    rows = kept.chunks if part in ("links", "chunks") else kept.digests
    rows |= {place: list(row) for place, row in rows.items()}
    if part == "links":
        return [(row, 0) for row in rows.values()]
    lists = [row[part != "digests"] for row in rows.values()]
    return [(cells, column) for cells in lists for column in cells]


@pytest.mark.parametrize("part", ["directory", "heads", "links", "chunks", "digests", "extremes"])
def test_a_change_to_any_byte(part):
    owner, kept = identity(OWNERS["tc_meter"]), stored("tc_meter")
    assert slots(kept, part)
    for container, index in slots(kept, part):
        original = container[index]
        for container[index] in changes(original):
            with pytest.raises(Refused):
                open_all(owner, kept)
        container[index] = original
    assert open_all(owner, kept) == open_all(owner, stored("tc_meter"))


def test_a_change_to_any_byte_of_a_sum():
    opened, (row,) = table("tc_ledger"), STORE["tc_ledger.rollup_1"]
    stream, column, digest = bytea(row["stream"]), opened.definition.columns[1], cells("tc_ledger", row)[1]
    assert opened.open_sum(stream, column, digest)[0].count == 12
    for changed in changes(digest):
        with pytest.raises(Refused):
            opened.open_sum(stream, column, changed)


@pytest.mark.parametrize(
    ("schema", "part"),
    [("tc_ledger", "chunks"), ("tc_ledger", "digests"), ("tc_aged", "digests"), ("tc_heart", "digests")],
)
def test_a_record_that_is_lost_or_stands_in_for_another(schema, part):
    kept = stored(schema)
    rows = getattr(kept, part)
    places = list(rows)
    assert len(places) > 1
    for index, place in enumerate(places):
        original = rows.pop(place)
        with pytest.raises(Refused, match="missing"):
            open_all(identity("owner"), kept)
        rows[place] = rows[places[index - 1]]
        with pytest.raises(Refused):
            open_all(identity("owner"), kept)
        rows[place] = original


@pytest.mark.parametrize(
    ("change", "why"),
    [
        (lambda kept: kept.heads.pop(), "has no head"),
        (lambda kept: kept.heads.append(kept.heads[0]), "two heads"),
        (lambda kept: kept.directory.pop(), "another directory"),
        (lambda kept: kept.directory.pop(2), "does not follow"),
        (lambda kept: kept.directory.clear(), "no definition"),
    ],
)
def test_a_directory_and_heads_that_do_not_match(change, why):
    kept = stored("tc_kinds")
    change(kept)
    with pytest.raises(Refused, match=why):
        Table(identity("owner"), kept)


@pytest.mark.parametrize(("lost", "why"), [(0, "starts elsewhere"), (2, "does not follow"), (-1, "ends elsewhere")])
def test_links_that_do_not_tile_their_span(lost, why):
    ((span,),) = table("tc_ledger").spans.values()
    links = [decode(link, Link.read, versioned=True) for _, (link, _) in sorted(stored("tc_ledger").chunks.items())]
    span.check_tiled_by(links)
    del links[lost]
    with pytest.raises(Refused, match=why):
        span.check_tiled_by(links)


def test_another_identity():
    with pytest.raises(Refused, match="does not follow"):
        Table(identity("doctor"), stored("tc_ledger"))


OWNER_KEY, WRITER_KEY = (Ed25519PrivateKey.from_private_bytes(byte * 32) for byte in (b"\1", b"\2"))
RESET, END, ROTATION = b"\x0b\1", b"\7\1", b"\x08" + bytes(16) + b"\0\0"
VIEW = b"\3" + bytes(16) + b"\0" + b"\1v" + bytes(6)


def certificate(table_wide):
    return b"\3" + bytes(16) + b"\1" + WRITER_KEY.public_key().public_bytes_raw() + bytes([*[0] * 32, table_wide, 1, 0])


def token(holder):
    return bytes([9, holder, 1]) + STREAM + bytes(32)


def sign(to, facts, writer=0):
    body = b"\1" + to.hashes[-1] + bytes([writer, 0]) + facts
    to.append(body + (WRITER_KEY if writer else OWNER_KEY).sign(derive(None, "directory entry", body)))


@pytest.mark.parametrize(
    ("owners", "writers", "why"),
    [
        ([VIEW], RESET, "no certificate"),
        ([certificate(True), END], RESET, "no certificate"),
        ([certificate(False)], RESET, "does not cover"),
        ([certificate(True)], RESET, "only the owner may sign"),
        ([certificate(True), VIEW], token(2), "only the owner may give"),
    ],
)
def test_an_entry_that_its_writer_may_not_sign(owners, writers, why):
    signed = directory()
    for facts in owners:
        sign(signed, facts)
    with pytest.raises(Refused, match=why):
        sign(signed, writers, writer=1)


def test_a_head_from_before_a_rotation():
    signed = directory()
    sign(signed, ROTATION)
    with pytest.raises(Refused, match="older than its stream's keys"):
        verify_head(good("signed-head")[0], signed)


def test_only_a_first_entry_succeeds_a_table():
    succeeds, signed = b"\x0c\2ab", Directory(directory().owner, TABLE)
    sign(signed, succeeds)
    with pytest.raises(Refused, match="only the first entry"):
        sign(signed, succeeds)
