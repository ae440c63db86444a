"""Times one round of a DataFrame's way into a table and back, and prints the four times in seconds."""

import sys
import time
from collections.abc import Callable
from typing import TypeVar

import numpy as np
import pandas as pd
import polars
import psycopg
import sqlalchemy

import timecrypt

T = TypeVar("T")
plain, rows = sys.argv[1], int(sys.argv[2])
seconds = np.arange(rows) / 50
bpm = 80 + 20 * np.sin(seconds / 860) + 3 * np.sin(seconds) + np.random.default_rng(50).uniform(-1, 1, rows)
times = pd.date_range("2025-01-01", periods=rows, freq="20ms", tz="UTC", unit="us")
frame = pd.DataFrame({"time": times, "patient": "p1", "bpm": bpm.round(2)})


def timed(work: Callable[[], T]) -> T:
    start = time.perf_counter()
    result = work()
    print(time.perf_counter() - start)
    return result


def copy() -> None:
    """Polars writes CSV many times as fast as pandas does, so this is the peer's best case."""
    with psycopg.connect(plain) as connection, connection.cursor().copy("COPY heart FROM STDIN (FORMAT csv)") as out:
        for part in polars.from_pandas(frame).iter_slices(100_000):
            out.write(part.write_csv(include_header=False))


timed(lambda: timecrypt.connect().write("heart", frame, tags=["patient"]))
timed(copy)
engine = sqlalchemy.create_engine(plain.replace("postgresql:", "postgresql+psycopg:", 1))
ours = timed(lambda: timecrypt.connect().read("heart").read_pandas())
theirs = timed(lambda: pd.read_sql("SELECT * FROM heart ORDER BY time", engine))
pd.testing.assert_frame_equal(ours, theirs)
