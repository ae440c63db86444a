"""The store opens to the plaintext that was written to it."""

import json
import math
import re
from bisect import bisect_right
from dataclasses import replace
from datetime import datetime, timedelta
from fractions import Fraction
from functools import partial
from itertools import chain, pairwise
from zoneinfo import ZoneInfo

import pytest

from dump import bytea
from log import merkle_root, piece_leaf, row_leaf
from opener.cells import Extremes, cell_key, read_chunk
from opener.definition import FLOATS, TEXTS, Kind, Role
from opener.digests import Totals, add, read_digest
from opener.identity import Identity
from opener.keys import CHUNKS, derive, rounded, unseal
from opener.links import Link
from opener.trees import Proof, hash_of
from opener.wire import Reader, Refused, decode
from store import (
    GATEWAYS,
    LATER,
    TABLES,
    catalog,
    cells,
    dumped,
    folder,
    owner,
    plaintext,
    relation,
    stored,
    table,
    upgraded,
)

every_table = pytest.mark.parametrize("name", TABLES)


def time_of(name, row):
    return next(row[column.name] for column in table(name).definition.columns if column.role == Role.TIME)


def rows_in(name, stream, windows):
    """The plaintext of a stream within some windows, in the order of time."""
    tags, size = table(name).tags[stream], table(name).definition.window_seconds * 10**6
    rows = [row for row in plaintext(name) if time_of(name, row) // size in windows]
    names = [c.name for c in table(name).definition.columns if c.role == Role.TAG and not c.is_dropped]
    return sorted((row for row in rows if all(row[n] == tags.get(n) for n in names)), key=partial(time_of, name))


def points(name, column, rows):
    """The times and values that a column or a declared statistic is about."""
    field = re.match(r"(?:\w+\()?(\w+)", column.name)[1]
    found = [(time_of(name, row), row[field]) for row in rows if row[field] is not None]
    if column.statistic == "filter":
        assert column.name == "filter(bpm, bpm > 120)"
        return [(time, value) for time, value in found if value > 120]
    if column.has_course:
        least = dict(sorted(found, reverse=True))
        return [(t, float(x > 120 if column.statistic == "duration_in" else x)) for t, x in sorted(least.items())]
    return found


def expected_totals(column, records):
    """What the points of these records add up to."""
    count = sum(map(len, records))
    if column.kind == Kind.TIME:
        return Totals(count, 0, 0)
    if column.statistic == "histogram":
        edges = [float(edge) for edge in re.findall(r"\d+", column.name)]
        bins = [bisect_right(edges, value) for record in records for _, value in record]
        return Totals(count, 0, 0, counters=[bins.count(i) for i in range(len(edges) + 1)])

    if column.statistic == "sketch":
        values, slots = [float(value) for record in records for _, value in record], [0] * (236 + 448)
        for mantissa, exponent in map(math.frexp, values):
            assert mantissa > 0
            step, (column_of_bin, offset) = 52 + exponent, divmod(int(mantissa * 2**53) - 2**52, 2**47)
            slots[117 + step] += 1
            slots[236 + step % 14 * 32 + column_of_bin] += 1 + (offset << 31)
        return Totals(count, 0, 0, sum(map(Fraction, values)), counters=slots)

    def fits(value):
        return column.kind not in FLOATS or abs(value) < 2.0 ** (126 - 62)

    left_out = sum(not all(fits(value) for _, value in record) for record in records)
    exact = [(time, Fraction(value)) for record in records for time, value in record if fits(value)]
    scales = [max((len(str(value).partition(".")[2]) for _, value in record), default=0) for record in records]
    trend = sum(t for t, _ in exact), sum(t * t for t, _ in exact), sum(t * x for t, x in exact)
    return Totals(
        count,
        0,
        left_out,
        sum(x for _, x in exact),
        sum(x * x for _, x in exact),
        [scales.count(n) for n in range(1, 17)] if column.kind == Kind.NUMERIC else [],
        trend if column.statistic == "trend" else None,
    )


def expected_extremes(column, found):
    def order(value):
        return Fraction(value) if isinstance(value, str) else (math.isnan(value), value)

    if not found or not column.has_extremes:
        return None
    values = [value for _, value in found]
    four = [min(values, key=order), max(values, key=order), values[0], values[-1]]
    return Extremes(found[0][0], found[-1][0], [] if column.kind == Kind.TIME else four)


def check_course(course, found):
    steps = [(x, y, later - time) for (time, x), (later, y) in pairwise(found)]
    falls = [x for x, y, _ in steps if y < x]
    held, linear = sum(x * length for x, _, length in steps), sum((x + y) / 2 * length for x, y, length in steps)
    assert course == pytest.approx((held, linear, len(falls), sum(falls), 0, 0))


def test_every_table_is_opened():
    names = [name for name in [*TABLES, GATEWAYS] if name not in LATER or not upgraded()]
    assert sorted(catalog(name)["id"] for name in names) == sorted(row["id"] for row in dumped()["catalog"])


def test_what_a_gateway_saved():
    saved = table(GATEWAYS)
    rows = sorted(
        (row for stream in saved.directory.streams for row in saved.rows(stream)), key=lambda row: row["time"]
    )
    bodies = {row["part"]: json.loads(row["body"]) for row in rows}
    assert Identity.parse(bodies["role clerk"]["account"][1]).lineage.keys
    notes = bodies["relation local.notes"]
    assert (notes["format"], notes["kind"], notes["policies"]["enabled"]) == (1, "ordinary", True)
    assert ["", "SELECT", "local.notes", "clerk", ""] in notes["privileges"]


@every_table
def test_salt_is_the_owners(name):
    salt, called = bytea(catalog(name)["salt"]), catalog(name)["name"].encode()
    secrets = [pair.secret for pair in owner(name).pairs.values()]
    assert salt[16:] in [derive(secret, "table salt", called, salt[:16], size=16) for secret in secrets]


@every_table
def test_rows(name):
    opened = [row for stream in table(name).directory.streams for row in table(name).rows(stream)]
    # All of `aged` is downsampled. repr() tells -0.0 from 0.0, and has NaN equal to itself.
    expected = [] if name == "aged" else plaintext(name)

    def comparable(rows):
        return sorted(repr({key: int(v) if isinstance(v, bool) else v for key, v in row.items()}) for row in rows)

    assert comparable(opened) == comparable(expected)


def rows_of(name, stream, record, span):
    """The plaintext of a record of a stream, of envelopes or of a pool."""
    directory, first = table(name).directory, record.first_window
    if stream in directory.streams:
        return rows_in(name, stream, range(first, first + span.width))
    start = datetime.fromtimestamp(first * 3600, ZoneInfo("UTC" if name == "clinic" else "Europe/Berlin"))
    windows = range(first, int((start + timedelta(days=1)).timestamp()) // 3600)
    sources = directory.pools[stream].streams if stream in directory.pools else [directory.envelopes[stream][0]]
    # The row without `bpm` came after its bucket had closed.
    rows = [row for source in sources for row in rows_in(name, source, windows) if row["bpm"] is not None]
    return sorted(rows, key=partial(time_of, name))


@every_table
def test_digests_and_extremes_of_records_and_nodes(name):
    opened, counted = table(name), 0
    for stream, head in opened.heads.items():
        found = list(opened.statistics(stream))
        assert [(each.branch, each.column) for each in found] == [
            (branch, column)
            for span in head.spans
            for branch in filter(span.holds, opened.branches(stream, span))
            for column in opened.definition.columns
            if column.has_digests and column.since <= span.schema
        ]
        for each in found:
            below = opened.records(stream, each.span, each.branch)
            records = [points(name, each.column, rows_of(name, stream, record, each.span)) for record in below]
            assert each.totals == expected_totals(each.column, records)
            extremes = each.extremes and replace(each.extremes, course=None)
            if each.column.has_course and each.extremes:
                check_course(each.extremes.course, list(chain(*records)))
            assert repr(extremes) == repr(expected_extremes(each.column, list(chain(*records))))
            if stream in opened.directory.streams and not each.branch.level and each.column.role == Role.TIME:
                counted += each.totals.count
    in_the_tail, in_feeds = ({"heart": 9}, {}) if upgraded() else ({"heart": 3}, {"heart": 9, "kinds": 61})
    assert sum(len(list(opened.feeds.rows(head))) for head in opened.heads.values()) == in_feeds.get(name, 0)
    assert counted == len(plaintext(name)) - in_the_tail.get(name, 0) - in_feeds.get(name, 0)


def sum_of(name, stream, chain_id, seqs, column):
    return add([table(name).stored.digests[stream, chain_id, 0, seq].cells[column] for seq in seqs])


@every_table
def test_a_nodes_digests_are_the_sums_of_its_records(name):
    opened = table(name)
    nodes = [(stream, each) for stream in opened.heads for each in opened.statistics(stream) if each.branch.level]
    assert nodes
    for stream, each in nodes:
        last, column = each.branch.last, each.column.id
        proof = decode(opened.stored.digests[stream, last.chain, each.branch.level, last.seq].proof, Proof.read, 2)
        total = sum_of(name, stream, last.chain, range(each.branch.first_seq, last.seq + 1), column)
        assert proof.hashes[column] == hash_of("cell", total)


@pytest.mark.parametrize("name", ["aged", "clinic", "heart", "kinds", "ledger"])
def test_sums_that_the_store_added(name):
    most = 0
    for row in relation(name, "rollup_1") + relation(name, "rollup_2"):
        for column, digest in cells(name, row).items():
            for group in decode(digest, read_digest, version=1):
                seqs = [seq for run, _ in group.runs for seq in range(run.first.name.seq, run.last.seq + 1)]
                assert sum_of(name, bytea(row["stream"]), int(row["chain"]), seqs, column)[2:] in digest
                most = max(most, len(seqs))
    assert most > 1


def test_envelopes():
    """Their totals are compared above. Format 1 gave a stream its own, and format 2 puts it in a pool."""
    opened, directory = table("heart"), table("heart").directory
    (envelopes,) = opened.heads.keys() - directory.streams
    (resolution,) = directory.resolutions
    assert resolution.name == "1d in Europe/Berlin"
    if upgraded():
        assert opened.tags[directory.envelopes[envelopes][0]] == {"patient": "p1"}
    else:
        (stream,) = directory.pools[envelopes].streams
        assert (opened.tags[stream], resolution.by) == ({"patient": "p1"}, [1])
        assert opened.heads[envelopes].pooled == opened.heads[stream].version
    starts = {each.branch.first_window * 3600 for each in opened.statistics(envelopes)}
    assert starts == {datetime.fromisoformat(f"2025-03-0{day}T00:00:00+01:00").timestamp() for day in (1, 2, 3)}


def padded(name, stream, column, rows, length):
    """The size of a chunk, if no width has grown since it was written."""
    opened = table(name)
    if fixed := opened.definition.chunk_bytes:
        return rounded(length) if fixed == 1 else length + -length % fixed
    if upgraded():
        return rounded(length)
    least = {Kind.TIME: 0, Kind.BOOLEAN: 2}.get(column.kind, 16)
    width = max(least, opened.heads[stream].widths.get(column.id, 0), opened.directory.widths.get(column.id, 0))
    size = rounded((48 if column.kind in TEXTS else 16) + 4 * min(rows - 1, 12) + math.ceil((rows - 1) * width / 8))
    return size if length <= size else 1 << (length - 1).bit_length()


def link_of(part):
    return Link.read(Reader(decode(part.proof, Proof.read, version=2).context))


@pytest.mark.parametrize("name", [name for name in TABLES if name != "aged"])
def test_sizes_of_chunks(name):
    opened = table(name)
    columns = {column.id: column for column in opened.definition.columns}
    assert opened.stored.chunks
    for (stream, chain_id, _, seq), part in opened.stored.chunks.items():
        (span,) = (
            s for s in opened.heads[stream].spans if s.last.chain == chain_id and s.first_seq <= seq <= s.last.seq
        )
        link, key = link_of(part), opened.keyring.stream_key(stream, span.generation)
        for number, sealed in part.cells.items():
            cell = cell_key(key.leaf(number, CHUNKS, link.name.window), link.name, number)
            r = Reader(unseal(cell, sealed, link.stored, lambda r: r.take(r.left()), size=None))
            rows = len(read_chunk(r, columns[number].kind))
            assert len(r.data) == padded(name, stream, columns[number], rows, r.at), (number, rows, r.at)


def hashes(row):
    leaves = bytea(row["leaves"])
    return [leaves[at : at + 32] for at in range(1, len(leaves), 32)]


@every_table
def test_the_log_has_every_record_of_its_batches(name):
    logged = set()
    for batch in relation(name, "batches"):
        *pieces, heads = hashes(batch)
        rows = [row for row in relation(name, "pieces") if row["nonce"] == batch["nonce"]]
        assert pieces == [piece_leaf(hashes(row)) for row in rows]
        root = derive(None, "batch root", merkle_root(pieces) if pieces else bytes(32), heads)
        assert root == bytea(batch["batch"])[-97:-65]
        logged.update(*map(hashes, rows))
    kept, nonces = stored(name), {bytea(batch["nonce"]) for batch in relation(name, "batches")}
    records = [("chunks", place, part, [part.cells]) for place, part in kept.chunks.items()]
    for place, part in kept.extremes.items():
        if place not in kept.children:
            records.append(("digests", place, part, [kept.digests[place].cells, part.cells]))
    leaves = {
        row_leaf(label, place[0], link_of(part).stored, *lists)
        for label, place, part, lists in records
        if kept.directory[0] or link_of(part).name.nonce in nonces  # Batches are pruned along with entries.
    }
    assert leaves
    assert leaves <= logged


def test_identity_under_a_passphrase():
    text = (folder() / "clients/gateway/identity").read_text()
    assert Identity.parse(text, (folder() / "clients/passphrase").read_bytes().rstrip(b"\n")) == owner("heart")
    with pytest.raises(Refused, match="does not open"):
        Identity.parse(text, b"another")
