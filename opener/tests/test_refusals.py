"""What a store may change, even with a reader's keys, and what a writer may sign without the right, is refused."""

from dataclasses import replace

import pytest
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from opener.cells import cell_key, summary_key
from opener.digests import P, read_digest
from opener.directory import Directory
from opener.heads import verify_head
from opener.keys import CHUNKS, EXTREMES, FIRST_PART, derive
from opener.links import Link
from opener.table import Stored, Table
from opener.trees import Proof, hash_of
from opener.wire import Reader, Refused, decode
from signing import SECOND, sign
from store import owner, stored, table
from vectors import IDENTITY, OWNER, STREAM, TABLE, directory, good


def open_all(name, kept):
    opened = Table(owner(name), kept)
    rows = [list(opened.rows(stream)) for stream in opened.directory.streams]
    return rows, [list(opened.statistics(stream)) for stream in opened.heads]


def changes(data):
    for at in range(len(data)):
        yield data[:at] + bytes([data[at] ^ 1 << at % 8]) + data[at + 1 :]
    yield data[:-1]
    yield data + b"\0"


def slots(kept, part):
    """Each value of that part of a table, as a container and its index."""
    if part in ("directory", "heads"):
        return [(getattr(kept, part), index) for index in range(len(getattr(kept, part)))]
    if part == "children":
        return [(kept.children, place) for place in kept.children]
    if part == "proofs":
        return [
            (vars(each), "proof") for parts in (kept.chunks, kept.digests, kept.extremes) for each in parts.values()
        ]
    return [(each.cells, column) for each in getattr(kept, part).values() for column in each.cells]


@pytest.mark.parametrize("part", ["directory", "heads", "children", "proofs", "chunks", "digests", "extremes"])
def test_a_change_to_any_byte(part):
    kept = stored("doctor")
    assert slots(kept, part)
    for container, index in slots(kept, part):
        original = container[index]
        for container[index] in changes(original):
            with pytest.raises(Refused):
                open_all("doctor", kept)
        container[index] = original
    assert open_all("doctor", kept) == open_all("doctor", stored("doctor"))


@pytest.mark.parametrize(
    ("name", "part"), [("heart", "chunks"), ("heart", "children"), ("ledger", "digests"), ("aged", "extremes")]
)
def test_a_row_that_is_lost_or_stands_in_for_another(name, part):
    kept = stored(name)
    rows = getattr(kept, part)
    places = list(rows)
    assert len(places) > 1
    for index, place in enumerate(places):
        original = rows.pop(place)
        with pytest.raises(Refused, match="missing"):
            open_all(name, kept)
        rows[place] = rows[places[index - 1]]
        with pytest.raises(Refused, match="not genuine"):
            open_all(name, kept)
        rows[place] = original


def forged_digest(key, digest):
    """Counts one more row, and has the right tag."""
    (group,) = decode(digest, read_digest, version=1)
    ((count, tag),) = group.parts
    weight = int.from_bytes(derive(key.integrity(0, FIRST_PART), "weights", size=16), "little")
    forged = replace(group, parts=[[(count + 1) % P, (tag + weight) % P]])
    assert forged.decrypt(key) == [[group.decrypt(key)[0][0] + 1]]
    return b"\1\1" + bytes(forged)


def resealed(key, sealed, associated):
    """Has another time: the fourth byte of a chunk or of extremes is part of the first."""
    plain = bytearray(AESGCM(key).decrypt(bytes(12), sealed[1:], associated))
    plain[3] ^= 2
    return b"\1" + AESGCM(key).encrypt(bytes(12), bytes(plain), associated)


@pytest.mark.parametrize(
    ("name", "part", "of_node"),
    [
        ("ledger", "chunks", False),
        ("heart", "chunks", False),
        *[("ledger", part, of_node) for part in ("digests", "extremes") for of_node in (False, True)],
    ],
)
def test_a_cell_that_is_forged_under_its_key(name, part, of_node):
    """The cell is that of the time, in the first record or the root. In `heart` it is in the tail."""
    kept, form = stored(name), 1 if name == "heart" else 0
    spans = [(head.stream, s) for head in table(name).heads.values() for s in head.spans if s.form == form]
    ((stream, span),) = spans
    key, level, seq = table(name).keyring.stream_key(stream, span.generation), 0, span.first_seq
    if of_node:
        level, seq = span.root.level, span.last.seq
    target = getattr(kept, part)[stream, span.last.chain, level, seq]
    original, context = target.cells[0], decode(target.proof, Proof.read, version=2).context
    if part == "digests":
        target.cells[0] = forged_digest(key, original)
    elif of_node:
        windows = range(span.first_window, span.last.window + 1)
        target.cells[0] = resealed(summary_key(key.range(0, EXTREMES, windows), context), original, b"")
    else:
        link = Link.read(Reader(context))
        leaf = key.leaf(0, CHUNKS if part == "chunks" else EXTREMES, link.name.window)
        target.cells[0] = resealed(cell_key(leaf, link.name, 0), original, link.stored)
    with pytest.raises(Refused, match="a cell is not genuine"):
        open_all(name, kept)
    target.proof = target.proof.replace(hash_of("cell", original), hash_of("cell", target.cells[0]))
    assert decode(target.proof, Proof.read, version=2).cell(target.cells, 0)
    with pytest.raises(Refused, match="a proof is not genuine"):
        open_all(name, kept)


@pytest.mark.parametrize(
    ("change", "why"),
    [
        (lambda kept: kept.heads.pop(), "has no head"),
        (lambda kept: kept.heads.append(kept.heads[0]), "two heads"),
        (lambda kept: kept.directory.pop(), "another directory|not of format 2"),
        (lambda kept: kept.directory.pop(2), "does not follow"),
        (lambda kept: kept.directory.clear(), "no definition"),
    ],
)
def test_a_directory_and_heads_that_do_not_match(change, why):
    kept = stored("kinds")
    change(kept)
    with pytest.raises(Refused, match=why):
        Table(owner("kinds"), kept)


def test_another_identity():
    with pytest.raises(Refused, match="no root"):
        Table(owner("doctor"), stored("ledger"))


def test_another_creator_in_the_catalog():
    with pytest.raises(Refused, match="does not follow"):
        Table(owner("doctor"), replace(stored("ledger"), owner_key=owner("doctor").lineage.keys[0]))


RESET, END, ROTATION = b"\x0b\1", b"\7\1", b"\x08" + bytes(16) + b"\0\0"
POOLS = b"\x0d\0021d\0\0\0"
VIEW = b"\3" + bytes(16) + b"\0" + b"\1v" + bytes(6)


def certificate(table_wide):
    return b"\3" + bytes(16) + b"\1" + SECOND.public + bytes([table_wide, 1, 0])


def token(holder):
    return bytes([9, holder, 1]) + STREAM + bytes(32)


@pytest.mark.parametrize(
    ("owners", "writers", "why"),
    [
        ([VIEW], RESET, "no certificate"),
        ([certificate(True), END], RESET, "no certificate"),
        ([certificate(False)], RESET, "does not cover"),
        ([certificate(True)], RESET, "only an owner may sign"),
        ([certificate(True), VIEW], token(2), "only an owner may give"),
        ([certificate(True), POOLS], b"\x10\0" + bytes(16) + b"\1" + STREAM, "only an owner may pool"),
    ],
)
def test_an_entry_that_its_writer_may_not_sign(owners, writers, why):
    signed = directory()
    for facts in owners:
        sign(signed, facts)
    with pytest.raises(Refused, match=why):
        sign(signed, writers, SECOND, writer=1)


def test_a_head_from_before_a_rotation():
    signed = directory()
    sign(signed, ROTATION)
    with pytest.raises(Refused, match="older than its stream's keys"):
        verify_head(good("signed-head")[0], signed)


def test_a_table_of_another_format():
    signed = directory()
    later = sign(signed, b"\x0e\3")
    kept = Stored("t", OWNER.public, b"\3" * 32, [good("entry")[0], later], good("signed-head"), {}, {}, {}, {})
    with pytest.raises(Refused, match="not of format 2"):
        Table(IDENTITY, kept)


def test_only_a_first_entry_succeeds_a_table():
    succeeds, signed = b"\x0c\2ab", Directory(OWNER.public, TABLE)
    sign(signed, succeeds)
    with pytest.raises(Refused, match="only the first entry"):
        sign(signed, succeeds)
