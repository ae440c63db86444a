"""The frozen store of a release opens to the plaintext that was written to it."""

import math
import re
from bisect import bisect_right
from datetime import datetime, timedelta
from fractions import Fraction
from functools import partial
from zoneinfo import ZoneInfo

import pytest

from dump import bytea
from log import merkle_root, piece_leaf, row_leaf
from opener.cells import Extremes, read_extremes
from opener.definition import FLOATS, Kind, Role
from opener.digests import Totals, read_digest
from opener.keys import EXTREMES, Identity, derive, unseal
from opener.links import Run
from opener.wire import Reader, Refused, decode
from release import OWNERS, RELEASE, STORE, catalog, cells, identity, plaintext, stored, table

every_table = pytest.mark.parametrize("schema", OWNERS)


def time_of(schema, row):
    return next(row[column.name] for column in table(schema).definition.columns if column.role == Role.TIME)


def rows_in(schema, stream, windows):
    """The plaintext of a stream within some windows, in the order of time."""
    tags, size = table(schema).directory.streams[stream], table(schema).definition.window_seconds * 10**6
    rows = [row for row in plaintext(schema) if time_of(schema, row) // size in windows]
    names = [column.name for column in table(schema).definition.columns if column.role == Role.TAG]
    return sorted((row for row in rows if all(row[n] == tags.get(n) for n in names)), key=partial(time_of, schema))


def points(schema, column, rows):
    """The times and values that a column or a declared statistic is about."""
    field = re.match(r"(?:\w+\()?(\w+)", column.name)[1]
    found = [(time_of(schema, row), row[field]) for row in rows if row[field] is not None]
    if column.statistic == "filter":
        assert column.name == "filter(bpm, bpm > 120)"
        return [(time, value) for time, value in found if value > 120]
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


def test_every_table_is_opened():
    assert sorted(catalog(schema)["id"] for schema in OWNERS) == sorted(row["id"] for row in STORE["catalog"])


@every_table
def test_salt_is_the_owners(schema):
    owner, name, salt = identity(OWNERS[schema]), catalog(schema)["name"], bytea(catalog(schema)["salt"])
    assert salt[16:] == derive(owner.secret, "table salt", name.encode(), salt[:16], size=16)


@every_table
def test_rows(schema):
    opened = [row for stream in table(schema).directory.streams for row in table(schema).rows(stream)]
    # All of `aged` is downsampled. repr() tells -0.0 from 0.0, and has NaN equal to itself.
    expected = [] if schema == "tc_aged" else plaintext(schema)

    def comparable(rows):
        return sorted(repr({name: int(v) if isinstance(v, bool) else v for name, v in row.items()}) for row in rows)

    assert comparable(opened) == comparable(expected)


@every_table
def test_digests_and_extremes(schema):
    opened, counted = table(schema), 0
    for stream in opened.directory.streams:
        for record in opened.statistics(stream):
            found = points(schema, record.column, rows_in(schema, stream, record.windows))
            assert record.totals == expected_totals(record.column, [found])
            assert repr(record.extremes) == repr(expected_extremes(record.column, found))
            counted += record.totals.count if record.column.role == Role.TIME else 0
    in_the_tail = 9 if schema == "tc_heart" else 0
    assert counted == len(plaintext(schema)) - in_the_tail


def test_envelopes():
    opened, zone = table("tc_heart"), ZoneInfo("Europe/Berlin")
    (envelopes,) = opened.spans.keys() - opened.directory.streams.keys()
    stream, resolution = opened.directory.envelopes[envelopes]
    assert resolution == "1d in Europe/Berlin"
    days = set()
    for record in opened.statistics(envelopes):
        start = datetime.fromtimestamp(record.windows.start * 3600, zone)
        windows = range(record.windows.start, int((start + timedelta(days=1)).timestamp()) // 3600)
        # This row came after its bucket had closed.
        rows = [row for row in rows_in("tc_heart", stream, windows) if row["bpm"] is not None]
        found = points("tc_heart", record.column, rows)
        assert record.totals == expected_totals(record.column, [found])
        assert record.extremes == expected_extremes(record.column, found)
        days.add(start.isoformat())
    assert days == {f"2025-03-0{day}T00:00:00+01:00" for day in (1, 2, 3)}


def windows_of(schema, stream, run):
    """The windows of each record of a run."""
    (span,) = (span for span in table(schema).spans[stream] if span.holds(run))
    for seq in range(run.first.node.seq, run.last.seq + 1):
        digest = table(schema).stored.digests[stream, run.last.chain, seq][0][0]
        window = decode(digest, read_digest, versioned=True)[0].runs[0][0].last.window
        yield range(window, window + span.width)


@pytest.mark.parametrize("schema", [schema for schema in OWNERS if f"{schema}.rollup_2" in STORE])
def test_sums_that_the_store_added(schema):
    opened, most = table(schema), 0
    columns = {column.id: column for column in opened.definition.columns}
    for row in STORE[f"{schema}.rollup_1"] + STORE[f"{schema}.rollup_2"]:
        if (stream := bytea(row["stream"])) in opened.directory.streams:
            for number, digest in cells(schema, row).items():
                sums, runs = opened.open_sum(stream, columns[number], digest)
                records = [rows_in(schema, stream, w) for run in runs for w in windows_of(schema, stream, run)]
                assert sums == expected_totals(columns[number], [points(schema, columns[number], r) for r in records])
                most = max(most, len(records))
    assert most > 1


def test_summaries():
    opened, rows = table("tc_heart"), STORE["tc_heart.summaries"]
    assert rows
    for row in rows:
        stream = bytea(row["stream"])
        r = Reader(bytea(row["summary"])[1:])
        width, start, run, end, salt, sealed = r.s(), r.at, Run.read(r), r.at, r.take(16), r.each(r.blob)
        bucket = range(first := run.last.window // width * width, first + width)
        (span,) = (span for span in opened.spans[stream] if span.holds(run))
        rows = [row for windows in windows_of("tc_heart", stream, run) for row in rows_in("tc_heart", stream, windows)]
        for column in filter(lambda column: column.has_extremes, opened.definition.columns):
            key = opened.directory.stream_key(stream, span.generation).range(column.id, EXTREMES, bucket)
            read = partial(read_extremes, kind=column.kind)
            extremes = unseal(derive(key, "summary", salt), sealed[column.id], r.data[start:end], read)
            assert extremes == expected_extremes(column, points("tc_heart", column, rows))


def hashes(row):
    leaves = bytea(row["leaves"])
    return [leaves[at : at + 32] for at in range(1, len(leaves), 32)]


@every_table
def test_the_log_has_every_record(schema):
    logged = set()
    for batch in STORE[f"{schema}.batches"]:
        *pieces, heads = hashes(batch)
        rows = [row for row in STORE[f"{schema}.pieces"] if row["nonce"] == batch["nonce"]]
        assert pieces == [piece_leaf(hashes(row)) for row in rows]
        root = derive(None, "batch root", merkle_root(pieces) if pieces else bytes(32), heads)
        assert root == bytea(batch["batch"])[-97:-65]
        logged.update(*map(hashes, rows))
    kept = stored(schema)
    leaves = {row_leaf("chunks", stream, link, chunks) for (stream, *_), (link, chunks) in kept.chunks.items()}
    for (stream, *_), (digests, extremes) in kept.digests.items():
        link = decode(digests[0], read_digest, versioned=True)[0].runs[0][0].first
        leaves.add(row_leaf("digests", stream, link.stored, digests, extremes))
    assert leaves
    assert leaves <= logged


def test_identity_under_a_passphrase():
    text = (RELEASE / "clients/gateway/identity").read_text()
    assert Identity.parse(text, (RELEASE / "clients/passphrase").read_bytes().rstrip(b"\n")) == identity("owner")
    with pytest.raises(Refused, match="does not open"):
        Identity.parse(text, b"another")
