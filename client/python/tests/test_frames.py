"""Frames go in and come back, and statistics equal those of a plaintext table."""

import datetime as dt
import decimal
import io
import zoneinfo

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import timecrypt

UTC = dt.timezone.utc
DAYS = pd.date_range("2025-03-01", periods=3, tz="UTC", unit="us")


def heart(rows=3000):
    random = np.random.default_rng(1)
    frame = pd.DataFrame(
        {
            "time": pd.date_range("2025-03-01", periods=rows, freq="7s", tz="UTC", unit="us"),
            "patient": random.choice(["p1", "p2", "--by=x,y"], rows),
            "bpm": random.normal(70, 9, rows).round(2),
            "steps": random.integers(0, 50, rows),
        }
    )
    frame.loc[::17, "bpm"] = np.nan
    return frame


def rows_of(table):
    return [tuple(row.values()) for row in table.to_pylist()]


FORMS = {
    "pandas": lambda frame: frame,
    "index": lambda frame: frame.set_index("time"),
    "unnamed index": lambda frame: frame.set_index("time").rename_axis(None),
    "two levels": lambda frame: frame.set_index(["patient", "time"]),
    "shuffled": lambda frame: frame.sample(frac=1, random_state=1),
    "categories": lambda frame: frame.astype({"patient": "category"}),
    "nanoseconds": lambda frame: frame.astype({"time": "datetime64[ns, UTC]"}),
    "another zone": lambda frame: frame.assign(time=frame.time.dt.tz_convert("Asia/Tokyo")),
    "no zone": lambda frame: frame.assign(time=frame.time.dt.tz_localize(None)),
    "text times": lambda frame: pd.read_csv(io.StringIO(frame.to_csv(index=False))),
    "epoch": lambda frame: frame.assign(time=frame.time.astype("int64") // 1000),
    "chunks": lambda frame: (frame[start : start + 700] for start in range(0, len(frame), 700)),
    "polars": pl.from_pandas,
    "lazy": lambda frame: pl.from_pandas(frame).lazy(),
    "arrow": pa.Table.from_pandas,
    "reader": lambda frame: pa.Table.from_pandas(frame).to_reader(500),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_a_frame_gives_the_same_rows(db, name, form):
    assert db.write(name, FORMS[form](heart()), tags=["patient"]) == timecrypt.Written(3000, 0, 0)
    pd.testing.assert_frame_equal(db.read(name).read_pandas(), heart())


def test_statistics_equal_those_of_a_plaintext_table(db, name, sql, cli):
    frame = heart()
    db.write(name, frame, time="time", tags="patient")
    sql.execute(f"CREATE TABLE {name} (time timestamptz, patient text, bpm float8, steps bigint)")
    with sql.cursor().copy(f"COPY {name} FROM STDIN (FORMAT csv)") as copy:
        copy.write(frame.to_csv(index=False, header=False))

    stats = ["count", "sum", "avg", "stddev", "min", "max"]
    patients, start = ["p1", "--by=x,y"], dt.datetime(2025, 3, 1, 0, 20, 3, tzinfo=UTC)
    answer = db.query(
        name, stats=stats, every=dt.timedelta(hours=1), by="patient", start=start, where={"patient": patients}
    )
    measures = ", ".join(f"{stat}({field})::float8" for field in ("bpm", "steps") for stat in stats)
    expected = sql.execute(
        f"""SELECT date_trunc('hour', time), patient, {measures} FROM {name}
            WHERE time >= %s AND patient = ANY(%s) GROUP BY 1, 2 ORDER BY 1, patient COLLATE "C" """,
        (start, patients),
    ).fetchall()
    assert len(expected) == answer.num_rows == 12
    for row, plain in zip(rows_of(answer), expected, strict=True):
        assert row[:2] == plain[:2]
        assert row[2:] == pytest.approx(plain[2:], rel=1e-9)
    assert answer.schema.field("steps_sum").type == pa.int64()
    assert b"as_of" in answer.schema.metadata
    printed = cli("query", name, "--stat", ",".join(stats), "--every=1h", "--by=patient", "--format=csv")
    assert printed.decode().splitlines()[0].split(",") == answer.column_names

    high = db.query(name, fields="bpm", stats="count", filter="bpm > 80")
    assert rows_of(high) == sql.execute(f"SELECT count(*) FROM {name} WHERE bpm > 80").fetchall()
    assert db.read(name, filter="bpm > 80").read_all().num_rows == high["bpm_count"][0].as_py()
    exact = sql.execute(f"SELECT percentile_cont('{{0.5,0.99}}'::float8[]) WITHIN GROUP (ORDER BY bpm) FROM {name}")
    assert rows_of(db.query(name, fields="bpm", stats=["median", "p99"]))[0] == pytest.approx(exact.fetchone()[0])
    assert db.query(name, every="1h", start="2030-01-01").num_rows == 0


KINDS = pa.table(
    {
        "time": DAYS,
        "site": pa.array([7, None, 7], pa.int32()),
        "f8": [float("inf"), -0.0, 5e-324],
        "f4": pa.array([0.1, None, 3.0], pa.float32()),
        "i2": pa.array([-32768, 0, None], pa.int16()),
        "i8": [-(2**63), 2**63 - 1, None],
        "ok": [True, None, False],
        "note": ["", None, "NA '=1"],
        "day": [dt.date(1, 1, 1), dt.date(2025, 9, 30), None],
        "packed": pa.array([dt.datetime(1969, 12, 31, 23, 59), None, dt.datetime(2025, 1, 1)]),
        "shipped": DAYS,
    }
)


def test_every_kind_comes_back_as_it_was(db, name):
    db.write(name, KINDS, time="time", tags="site")
    assert db.read(name).read_all().equals(KINDS)
    db.write(name + "_copy", db.read(name))
    assert db.read(name + "_copy").read_all().equals(db.read(name).read_all(), check_metadata=True)


def test_digits_that_no_number_of_arrow_holds_come_as_text(db, name):
    exact = [decimal.Decimal("0.10000000000000000001"), None, decimal.Decimal("-2.00000000000000000000")]
    db.write(name, {"time": DAYS, "exact": exact, "big": [2**63 - 1] * 3})
    assert db.read(name).read_all()["exact"].to_pylist() == [value and str(value) for value in exact]
    assert rows_of(db.query(name, stats="sum")) == [("-1.89999999999999999999", str(3 * (2**63 - 1)))]


@pytest.mark.parametrize("compression", ["none", "snappy", "gzip", "brotli", "zstd", "lz4"])
def test_the_command_reads_the_parquet_of_pyarrow(db, name, cli, tmp_path, compression):
    pq.write_table(KINDS, tmp_path / "in.parquet", compression=compression, row_group_size=2)
    cli("import", name, "in.parquet", "--tag=site")
    assert db.read(name).read_all().equals(KINDS)


def test_the_command_exchanges_files_with_pandas_and_polars(db, name, cli, tmp_path):
    frame = heart()
    frame.set_index("time").rename_axis(None).to_parquet(tmp_path / "pandas.parquet")
    frame.sample(frac=1, random_state=1).to_parquet(tmp_path / "shuffled.parquet")
    frame.to_feather(tmp_path / "pandas.arrow")
    pl.from_pandas(frame).write_parquet(tmp_path / "polars.parquet")
    pl.from_pandas(frame).write_ipc_stream(tmp_path / "polars.arrows", compression="zstd")
    for number, file in enumerate(sorted(tmp_path.iterdir())):
        cli("import", f"{name}_{number}", "-", "--tag=patient", input=file.read_bytes())
        pd.testing.assert_frame_equal(db.read(f"{name}_{number}").read_pandas(), frame, obj=file.name)
    assert b"mark of its end" in cli(
        "import", name, "-", input=(tmp_path / "polars.arrows").read_bytes()[:-8], status=1
    )
    parquet, arrow = (io.BytesIO(cli("export", f"{name}_0", "--format", format)) for format in ("parquet", "arrow"))
    pd.testing.assert_frame_equal(pd.read_parquet(parquet), frame)
    assert pl.read_ipc(arrow).equals(pl.from_pandas(frame))


def test_an_unnamed_index_keeps_what_it_holds(db, name):
    room = pd.DataFrame({"n": [1, 2, 3]}, index=pd.period_range("2025-03-01", periods=3))
    db.write(name, pd.concat({"hall": room, "roof": room}), rename={"column1": "room"}, tags="room")
    assert rows_of(db.read(name, where={"room": "roof"}).read_all()) == list(
        zip(DAYS, ["roof"] * 3, [1, 2, 3], strict=True)
    )


def test_local_times_pass_through_the_repeated_hour(db, name):
    true = pd.date_range("2024-10-26 23:00", periods=8, freq="30min", tz="UTC", unit="us")
    local = pd.DataFrame({"time": true.tz_convert("Europe/Brussels").tz_localize(None), "n": range(8)})
    with pytest.warns(timecrypt.Note, match="4 rows in a repeated hour"):
        db.write(name, [local[:3], local[3:]], timezone=zoneinfo.ZoneInfo("Europe/Brussels"))
    assert list(db.read(name).read_pandas().time) == list(true)
    with pytest.raises(timecrypt.Failed, match="repeated_hour="):
        db.write(name, local[:3], timezone="Europe/Brussels")


def test_two_series_without_tags_pass_through_the_repeated_hour(db, name):
    true = pd.date_range("2024-10-26 23:00", periods=8, freq="30min", tz="UTC", unit="us").repeat(2)
    local = true.tz_convert("Europe/Brussels").tz_localize(None)
    frame = pd.DataFrame({"time": local, "room": ["a", "b"] * 8, "n": range(16)})
    # One series lags behind the other, so together they go back more than once.
    lagging = frame.iloc[sorted(range(16), key=lambda n: n + 4 * (n % 2))]
    with pytest.warns(timecrypt.Note):
        db.write(name, lagging, timezone="Europe/Brussels")
    assert list(db.read(name).read_pandas().sort_values("n").time) == list(true)


def test_a_later_frame_is_fitted_to_the_table_or_refused(db, name):
    db.write(name, {"time": DAYS[:1], "n": [1]})
    assert db.write(name, {"time": DAYS, "n": [1.0, 2.0, None]}) == timecrypt.Written(2, 1, 0)
    with pytest.raises(timecrypt.Failed, match=r'row 2, column "n": "2.5" does not fit'):
        db.write(name, {"time": DAYS, "n": [1.0, 2.5, 3.0]})
    with pytest.raises(timecrypt.Failed, match='existing="replace"'):
        db.write(name, {"time": DAYS, "n": [5, 6, 7]})
    assert db.read(name).read_all()["n"].to_pylist() == [1, 2, None]
    assert db.write(name, {"time": DAYS, "n": [5, 6, -9]}, existing="replace", nulls=[-9.0]).deleted == 3
    assert db.read(name).read_all()["n"].to_pylist() == [5, 6, None]


@pytest.mark.parametrize(
    ("frame", "message"),
    [
        ("heart.csv", "cannot write a str"),
        ({"n": [1]}, "no column with times"),
        ({"time": [DAYS[0], None], "n": [1, 2]}, "row 2.*missing"),
        ({"time": DAYS, "n": [[1], [2], []]}, "skip="),
        ({"time": ["01/02/2025"], "n": [1]}, "date_order="),
        (pd.DataFrame({"time": DAYS, "n": [1, "Low", 2]}), '"n" has no one type'),
        ([{"time": DAYS, "n": [1, 2, 3]}, {"time": DAYS, "n": [1.5, 2, 3]}], "types of the first"),
        ([{"time": DAYS, "n": [1, 2, 3]}, {"time": DAYS, "m": [1, 2, 3]}], "the first had"),
        ([{"time": DAYS, "n": np.float32([1, 2, 3])}, {"time": DAYS, "n": [0.1, 2, 3]}], "double, and was float"),
        ([{"time": DAYS, "n": [True] * 3}, {"time": DAYS, "n": [1, 2, 5]}], "was bool"),
        ([{"time": DAYS, "n": [1, 2, 3]}, {"time": DAYS.tz_localize(None), "n": [1, 2, 3]}], "types of the first"),
    ],
)
def test_a_bad_frame_stores_nothing(db, name, frame, message):
    with pytest.raises(timecrypt.Error, match=message):
        db.write(name, frame)
    with pytest.raises(timecrypt.Failed, match=name):
        db.read(name)
