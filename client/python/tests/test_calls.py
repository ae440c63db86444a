"""Sharing, exceptions, signals, threads and memory."""

import os
import pickle
import signal
import socket
import subprocess
import sys
import threading

import pandas as pd
import pytest

import timecrypt


def minutes(start="2025-03-01", rows=600):
    return pd.DataFrame({"time": pd.date_range(start, periods=rows, freq="1min", tz="UTC"), "bpm": 60.0, "spo2": 97.0})


def test_a_reader_gets_its_view_and_no_more(db, name, reader_home):
    reader = timecrypt.connect(home=reader_home)
    db.write(name, minutes())
    db.create_view({"name": name, "table": name, "fields": ("bpm",), "to": pd.Timestamp("2025-03-02", tz="UTC")})
    assert "opens the points of bpm" in db.grant(name, reader.public_key)[0]
    assert reader.tables() == [name]
    assert reader.query(name, stats="count", end="2025-03-02").to_pylist() == [{"bpm_count": 600}]
    with pytest.warns(timecrypt.Note, match="clipped"):
        assert reader.read(name).schema.names == ["time", "bpm"]
    with pytest.raises(timecrypt.NotGranted) as raised:
        reader.query(name, fields="spo2")
    assert raised.value.status == 4
    assert str(pickle.loads(pickle.dumps(raised.value))) == str(raised.value)

    assert "from now on" in db.revoke(name, reader.public_key)[0]
    db.write(name, minutes("2025-03-01 12:00"))
    with pytest.raises(timecrypt.NotGranted):
        reader.read(name, start="2025-03-01 12:00", end="2025-03-02").read_all()


def test_a_changed_ciphertext_raises_however_it_is_read(db, name, sql):
    db.write(name, minutes(rows=100_000), window="1h")
    assert db.audit(name)["fault_count"] == 0
    sql.execute(f"UPDATE tc_{name}.chunks SET bpm = spo2 WHERE time = '2025-05-01 01:00Z'")
    db = timecrypt.connect()
    rows = db.read(name)
    with pytest.raises(timecrypt.NotVerified) as raised:
        rows.read_all()
    assert raised.value.status == 3
    with pytest.raises(timecrypt.UsageError, match="broken off"):
        rows.read_all()
    with pytest.raises(timecrypt.NotVerified):
        db.write(name + "_copy", db.read(name))
    with pytest.raises(timecrypt.NotVerified):
        db.query(name, stats="count", filter="bpm > 1")
    with pytest.raises(timecrypt.NotVerified, match="2025-05-01"):
        db.audit(name)


def test_wrong_arguments_are_named_as_python_has_them(db, name, tmp_path):
    db.write(name, minutes())
    for arguments, message in [
        ({"start": "2025-03-02", "end": "2025-03-01"}, "start= is after end="),
        ({"timezone": "Mars"}, "timezone="),
        ({"by": "--from"}, 'no tag "--from"'),
        ({"where": {"ward": []}}, "no value"),
    ]:
        with pytest.raises(timecrypt.UsageError, match=message):
            db.query(name, **arguments)
    with pytest.raises(timecrypt.Failed, match="identity"):
        timecrypt.connect(home=tmp_path)


def test_an_exception_of_the_frames_comes_through_and_nothing_is_stored(db, name):
    def frames():
        yield minutes()
        raise LookupError("mine")

    with pytest.raises(LookupError, match="mine"):
        db.write(name, frames())
    with pytest.raises(timecrypt.Failed, match=name):
        db.query(name)


def test_ctrl_c_from_another_thread_stops_a_wait_for_a_silent_store():
    """That thread can run only if the call has released the GIL."""
    with socket.create_server(("127.0.0.1", 0)) as silent:
        accepted = []

        def interrupt():
            accepted.append(silent.accept()[0])
            os.kill(os.getpid(), signal.SIGINT)

        threading.Thread(target=interrupt, daemon=True).start()
        with pytest.raises(KeyboardInterrupt):
            timecrypt.connect(f"postgresql://nobody@127.0.0.1:{silent.getsockname()[1]}/none").query("t")
        accepted[0].close()


def test_ctrl_c_stops_a_write_that_is_being_stored(db, name):
    def frames():
        yield pd.DataFrame({"time": pd.date_range("2025-01-01", periods=300_000, freq="1s"), "n": 1.0})
        threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()

    db.write(name, minutes(rows=1), window="1s")
    with pytest.raises(KeyboardInterrupt):
        db.write(name, frames())
    assert db.read(name).read_all().num_rows == 1


def test_threads_share_a_database(db, name):
    db.write(name, minutes().assign(host="first"), tags="host")
    threads = [threading.Thread(target=db.write, args=(name, minutes().assign(host=f"h{n}"))) for n in range(4)]
    [thread.start() for thread in threads]
    [thread.join() for thread in threads]
    assert db.query(name, fields="bpm", stats="count", by="host")["bpm_count"].to_pylist() == [600] * 5


STREAMING = """
import sys, numpy, pyarrow, timecrypt
rows = numpy.arange(1 << 20)
def frames(count):
    for start in range(count):
        yield {"time": pyarrow.array((rows + (start << 20)) * 1000, pyarrow.timestamp("us")), "n": rows % 7}
db, count = timecrypt.connect(), int(sys.argv[2])
db.write(sys.argv[1], frames(count), window="1m")
assert sum(batch.num_rows for batch in db.read(sys.argv[1])) == count << 20
print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
"""


def test_memory_does_not_grow_with_the_rows(name):
    """The rows that the second has more take 400 MB."""
    fewer, more = (
        int(subprocess.check_output([sys.executable, "-c", STREAMING, f"{name}_{n}", n])) for n in ("8", "32")
    )
    assert more - fewer < 100_000
