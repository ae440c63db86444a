"""`clinic` has had two erasures: all of p3, and then p2 before 2 March. What is left opens, and nothing else does."""

from dataclasses import replace

import pytest

from opener.directory import Directory
from opener.erasure import THE_TABLE, ErasureKey, Subject
from opener.keys import CHUNKS
from opener.table import Table
from opener.wire import Refused
from receipt import verify_receipt
from store import erasure_key, folder, microseconds, owner, plaintext, stored, table

BOUND = microseconds("2025-03-02") // (3600 * 10**6)


def stream_of(patient):
    (stream,) = (stream for stream, tags in table("clinic").tags.items() if tags == {"patient": patient})
    return stream


def before_erasure(era):
    """The store still has the entries from before each erasure."""
    entries, now = stored("clinic").directory, table("clinic").directory
    starts = [position for position, entry in enumerate(entries) if entry[:1] == b"\2"]
    directory = Directory.verify(now.creator, now.table, entries[: starts[era]])
    assert directory.erasable.era == era - 1
    return directory


def test_what_is_left_equals_the_plaintext():
    """`test_store.py` compares the totals and extremes of all these heads, and of the pools among them."""
    opened = table("clinic")
    assert (opened.directory.erasable.since, opened.directory.erasable.era) == (0, 2)
    rows = [row for stream in opened.tags for row in opened.rows(stream)]
    assert sorted(rows, key=lambda row: (row["time"], row["patient"])) == plaintext("clinic")
    assert {row["patient"] for row in rows} == {"p1", "p2", "p4"}
    assert sorted(len(pool.streams) for pool in opened.directory.pools.values()) == [1, 1, 1, 3]
    assert any(each.branch.level for pool in opened.directory.pools for each in opened.statistics(pool))


def test_no_pepper_for_the_erased_windows():
    opened, p2 = table("clinic"), stream_of("p2")
    nodes = opened.keyring.peppers(p2).tree.nodes
    assert min(prefix << height for height, prefix in nodes) == BOUND + 2**39
    key = opened.keyring.stream_key(p2, opened.directory.generation)
    assert key.leaf(0, CHUNKS, BOUND)
    for window in range(BOUND - 24, BOUND):
        with pytest.raises(Refused, match="lacks that window"):
            key.range(0, CHUNKS, range(window, BOUND + 1))
        with pytest.raises(Refused, match="lacks that window"):
            key.leaf(0, CHUNKS, window)
        assert opened.keyring.stream_key(stream_of("p1"), opened.directory.generation).leaf(0, CHUNKS, window)
    with pytest.raises(Refused, match="era is erased"):
        replace(erasure_key("clinic"), kept={}).peppers(opened.directory.subject(p2))


def test_no_pepper_for_the_erased_stream_or_the_pools_that_had_erased_rows():
    now, key = table("clinic").directory, erasure_key("clinic")
    (p3,) = before_erasure(1).streams - now.streams
    erased = [Subject(p3, 0)]
    for era, stream in (1, p3), (2, stream_of("p2")):
        then = before_erasure(era)
        erased += [then.subject(pool) for pool in then.pools if stream in then.pools[pool].streams]
    assert len(set(erased)) == 5
    for subject in erased:
        with pytest.raises(Refused, match="era is erased"):
            key.peppers(subject)


@pytest.mark.parametrize(
    ("change", "why"),
    [
        (lambda key: None, "needs its erasure key"),
        (lambda key: replace(key, seed=bytes(32)), "another table's"),
        (lambda key: replace(key, era=3), "era is erased"),
        (lambda key: replace(key, kept=dict.fromkeys(key.kept, key.kept[THE_TABLE])), "does not open"),
    ],
)
def test_another_erasure_key(change, why):
    with pytest.raises(Refused, match=why):
        Table(owner("clinic"), stored("clinic"), change(erasure_key("clinic")))


def test_a_damaged_erasure_key():
    file = (folder() / "clients/owner/erasure" / table("clinic").directory.table.hex()).read_bytes()
    with pytest.raises(Refused, match="checksum"):
        ErasureKey.parse(file[:9] + bytes([file[9] ^ 1]) + file[10:])


def test_the_receipt_of_the_first_erasure():
    then = before_erasure(2)
    signer, lines = verify_receipt((folder() / "clients/receipt").read_text())
    assert signer in then.signers(0, then.length)
    assert lines[:2] == [f'table {then.table.hex()} "clinic"', f"erasure 1 {then.hashes[then.length].hex()}"]
    assert lines[3:6] == ['where {"patient":["p3"]}', "streams 1", "rows 36"]
