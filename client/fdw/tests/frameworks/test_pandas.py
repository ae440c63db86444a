"""pandas through psycopg2."""

import os

import pandas as pd
import sqlalchemy as sa


def test_a_frame_is_written_replaced_appended_and_read():
    engine = sa.create_engine(sa.make_url(os.environ["DATABASE_URL"]).set(drivername="postgresql+psycopg2"))
    times = pd.date_range("2025-03-01", periods=1000, freq="min", tz="UTC", name="time")
    frame = pd.DataFrame({"room": ["hall", "attic"] * 500, "celsius": [n / 8 for n in range(1000)]}, index=times)
    frame.loc[times[3], "celsius"] = None
    frame[:5].to_sql("rooms", engine)
    frame[:600].to_sql("rooms", engine, if_exists="replace")
    frame[600:].to_sql("rooms", engine, if_exists="append", method="multi")

    found = pd.read_sql_table("rooms", engine, index_col="time").sort_index()
    pd.testing.assert_frame_equal(found, frame, check_freq=False, check_index_type=False)
    means = pd.read_sql("SELECT room, avg(celsius) FROM rooms GROUP BY 1 ORDER BY 1", engine, index_col="room")
    pd.testing.assert_series_equal(means["avg"], frame.groupby("room")["celsius"].mean(), check_names=False)
