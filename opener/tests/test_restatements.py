"""A reader begins at the last restatement, and takes it only whole."""

import pytest

from opener.directory import Directory
from opener.heads import verify_head
from opener.table import Table
from opener.wire import Refused
from signing import SECOND, STRANGER, THIRD, adds, blob, entry, owners, sign
from store import erasure_key, owner, stored, table, written_only
from vectors import OWNER, TABLE, directory, good

PREVIOUS, RESTATED = directory().hashes[1], b"\x14"
STATED = b"\x0e\2\0" + blob(directory().definition)
WRITER = b"\3" + bytes(16) + b"\1" + SECOND.public + b"\1\1\0"
ERASABLE = b"\x15" + bytes(2 + 32 + 1 + 17)


def restate(position=1, last=PREVIOUS):
    return bytes([19, position, 1]) + last + bytes(2 + 16 + 1)


def restated(facts, by=OWNER):
    return Directory.verify(OWNER.public, TABLE, [b"", entry(PREVIOUS, facts, by, version=2)])


@pytest.mark.parametrize(("name", "start"), [("clinic", 13), ("heart", 12)])
def test_earlier_entries_are_not_needed(name, start):
    written_only("restatements")
    kept = stored(name)
    kept.directory[:start] = [b""] * start
    opened = Table(owner(name), kept, erasure_key(name))
    assert (opened.directory.start, opened.tags, opened.heads) == (start, table(name).tags, table(name).heads)


@pytest.mark.parametrize("name", ["clinic", "heart"])
def test_a_stored_directory_that_ends_within_a_restatement(name):
    written_only("restatements")
    kept = stored(name)
    del kept.directory[table(name).directory.start + 1 :]
    with pytest.raises(Refused, match="ends within a restatement"):
        Table(owner(name), kept, erasure_key(name))


@pytest.mark.parametrize(
    ("facts", "by", "why"),
    [
        (restate() + owners() + STATED, OWNER, "ends within a restatement"),
        (restate() + owners() + RESTATED, OWNER, "no definition"),
        (restate() + owners() + STATED + RESTATED, STRANGER, "signature of a directory entry"),
        (restate() + owners((adds(0, THIRD), THIRD)) + STATED + RESTATED, THIRD, "signature of a deed"),
        (restate() + STATED + RESTATED, OWNER, "names no owners"),
        (owners() + STATED + RESTATED, OWNER, "no restatement begins"),
        (restate(position=2) + owners() + STATED + RESTATED, OWNER, "no restatement begins"),
        (restate(last=TABLE) + owners() + STATED + RESTATED, OWNER, "other hashes"),
        (restate() + owners() + STATED + WRITER + ERASABLE + RESTATED, OWNER, "too late"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_restatement_that_is_refused(facts, by, why):
    with pytest.raises(Refused, match=why):
        restated(facts, by)


def test_a_writer_signs_only_after_it():
    signed = Directory(OWNER.public, TABLE, start=1)
    signed.append(entry(PREVIOUS, restate() + owners() + STATED + b"\x17\4" + WRITER, version=2))
    with pytest.raises(Refused, match="within a restatement"):
        sign(signed, b"", SECOND, writer=5)
    sign(signed, RESTATED)
    sign(signed, b"", SECOND, writer=5)


def test_a_head_from_before_it():
    signed = restated(restate() + owners() + STATED + b"\1\1" + b"\x51" * 16 + bytes(17) + RESTATED)
    with pytest.raises(Refused, match="older than its stream's keys"):
        verify_head(good("signed-head")[0], signed)


@pytest.mark.parametrize(
    ("facts", "why"),
    [
        *[(bytes([fact]), "belongs in a restatement") for fact in (20, 22, 23, 24, 25)],
        (restate(), "begins an entry"),
        (b"\x0b\1" + owners(), "begins an entry"),
        (ERASABLE, "too late"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_fact_out_of_its_place(facts, why):
    with pytest.raises(Refused, match=why):
        sign(directory(), facts)
