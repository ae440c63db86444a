"""One identity at one store."""

from __future__ import annotations

import json
import os
import warnings
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from datetime import date, datetime, timedelta, tzinfo
from typing import TYPE_CHECKING, Any, Literal, TypeAlias, TypeVar

from . import _native
from ._errors import Note, UsageError, in_python

# The command starts faster without pyarrow.
if TYPE_CHECKING:
    import pyarrow as pa

Time: TypeAlias = str | datetime | date
"""A time, or text like "2025-01-31", "2025-01-31T08:00Z" or "now-6h"."""
Length: TypeAlias = str | timedelta
"""A length of time, or text like "10s", "1h" or "1mo"."""
Names: TypeAlias = str | Iterable[str]
Tag: TypeAlias = str | int | bool | None
Where: TypeAlias = Mapping[str, Tag | Iterable[Tag]]
"""For some tags, the value that a stream must have, or several of which any will do."""

_T = TypeVar("_T")


@dataclass(frozen=True)
class Written:
    """What a write did."""

    rows: int
    """Rows that were added."""
    skipped: int
    """Rows that were stored already."""
    deleted: int
    """Stored rows that were replaced."""


def _text(value: object) -> str:
    if isinstance(value, date):
        return value.isoformat()
    if isinstance(value, timedelta):
        millis = value / timedelta(milliseconds=1)
        units = (("d", 86_400_000), ("s", 1000), ("ms", 1))
        return next((f"{int(millis // size)}{unit}" for unit, size in units if millis % size == 0), f"{millis}ms")
    return "" if value is None else str(value)


def _each(values: object) -> list[object]:
    return list(values) if isinstance(values, Iterable) and not isinstance(values, str) else [values]


def _words(flags: Mapping[str, object], *names: str) -> list[str]:
    """The command's words. Each is passed as it is, so no text of the user's becomes a flag."""
    words = []
    for flag, given in flags.items():
        if isinstance(given, Mapping):
            if empty := [key for key, values in given.items() if not _each(values)]:
                raise UsageError(f'{flag}= has no value for "{empty[0]}"')
            words += [f"--{flag}={key}={_text(value)}" for key, values in given.items() for value in _each(values)]
        elif isinstance(given, bool):
            words += [f"--{flag}"] * given
        elif given is not None:
            words += [f"--{flag}={_text(value)}" for value in _each(given)]
    return [*words, "--", *names]


def _noted(outcome: tuple[_T, list[str]]) -> _T:
    value, notes = outcome
    for note in notes:
        warnings.warn(in_python(note), Note, stacklevel=3)
    return value


def connect(
    store: str | None = None, home: str | os.PathLike[str] | None = None, *, passphrase: str | None = None
) -> Database:
    """Opens the identity in `home` for the `store`, which it connects to when it first needs to.

    They default to TIMECRYPT_HOME and TIMECRYPT_STORE, as for the command. `timecrypt keygen` makes an identity.
    """
    store = os.environ.get("TIMECRYPT_STORE", "") if store is None else store
    return Database(_native.Connection(store, home and os.path.expanduser(home), passphrase))


class Database:
    """Made by `connect`. Threads can share one. Every result is verified, or the call raises."""

    def __init__(self, connection: _native.Connection) -> None:
        self._connection = connection

    @property
    def public_key(self) -> str:
        """What others need to grant this identity a view, or to trust its tables."""
        return self._connection.public_key()

    def trust(self, owner: str) -> None:
        """Accepts the tables of the owner with this public key. Get it from them, never from the store."""
        _noted(self._connection.trust(owner))

    def tables(self) -> list[str]:
        """The tables that this identity has any keys for."""
        return _noted(self._connection.tables())

    def write(
        self,
        table: str,
        frame: object,
        *,
        time: Names | None = None,
        tags: Names = (),
        timezone: str | tzinfo | None = None,
        existing: Literal["skip", "append", "replace"] = "skip",
        window: Length | None = None,
        erasable: bool = False,
        statistics: Names = (),
        types: Mapping[str, str] | None = None,
        rename: Mapping[str, str] | None = None,
        skip: Names = (),
        nulls: Iterable[object] = (),
        decimal: Literal["point", "comma"] | None = None,
        date_order: Literal["dmy", "mdy", "ymd"] | None = None,
        time_unit: Literal["s", "ms", "us", "ns", "excel"] | None = None,
        time_format: str | None = None,
        repeated_hour: Literal["earlier", "later"] | None = None,
    ) -> Written:
        """Stores all rows of `frame` or none, and makes the table if it is new.

        `frame` is from pandas, Polars or Arrow, or an iterable of such frames, which need not fit memory together.
        Times without a zone are in `timezone`, or else in UTC. Rows that are stored already are skipped, and one
        with a stored time and other values fails the write, unless `existing` says otherwise. The other arguments
        are the flags of `timecrypt import`.
        """
        from ._frames import batches

        if existing not in ("skip", "append", "replace"):
            raise UsageError('existing= must be "skip", "append" or "replace"')
        flags = {
            "time": time and ",".join(map(str, _each(time))),
            "tag": tags,
            "timezone": timezone,
            "append": existing == "append",
            "replace": existing == "replace",
            "window": window,
            "erasable": erasable,
            "statistic": statistics,
            "type": types,
            "rename": rename,
            "skip": skip,
            "null": nulls,
            "decimal": decimal,
            "date-order": date_order,
            "time-unit": time_unit,
            "time-format": time_format,
            "repeated-hour": repeated_hour,
        }
        return Written(*_noted(self._connection.write(_words(flags, table, "-"), batches(frame))))

    def query(
        self,
        table: str,
        *,
        fields: Names = (),
        stats: Names = (),
        every: Length | None = None,
        by: Names = (),
        start: Time | None = None,
        end: Time | None = None,
        where: Where | None = None,
        filter: str | None = None,
        timezone: str | tzinfo | None = None,
        max_age: Length | None = None,
    ) -> pa.Table:
        """Statistics from `start` up to `end`, with the columns of `timecrypt query --format csv`.

        `filter` is a condition on fields, such as "bpm > 100". The schema's metadata has `as_of`: when the writers
        last vouched for the streams.
        """
        import pyarrow as pa

        flags = {"field": fields, "stat": stats, "every": every, "by": by, "filter": filter}
        rows = {"from": start, "to": end, "where": where, "timezone": timezone, "max-age": max_age}
        answer = _noted(self._connection.query(_words(flags | rows, table)))
        as_of = answer.as_of()
        return pa.Table.from_batches(answer.batches(), answer.schema()).replace_schema_metadata(
            as_of and {"as_of": as_of}
        )

    def read(
        self,
        table: str,
        *,
        fields: Names = (),
        start: Time | None = None,
        end: Time | None = None,
        where: Where | None = None,
        filter: str | None = None,
        timezone: str | tzinfo | None = None,
        max_age: Length | None = None,
    ) -> pa.RecordBatchReader:
        """The rows from `start` up to `end` in time order, as they are verified, in bounded memory.

        `filter` is a condition on fields. Each batch is genuine. That none is missing is known once the reader
        ends without raising.
        """
        import pyarrow as pa

        flags = {"field": fields, "from": start, "to": end, "where": where, "timezone": timezone, "max-age": max_age}
        rows = _noted(self._connection.read(_words(flags | {"filter": filter}, table)))
        return pa.RecordBatchReader.from_batches(rows.schema(), _Batches(rows))

    def create_view(self, policy: Mapping[str, Any]) -> None:
        """Creates a view from a policy, which has the keys of `timecrypt view create`."""
        text = json.dumps(policy, default=lambda value: list(value) if isinstance(value, Iterable) else _text(value))
        _noted(self._connection.create_view(text))

    def grant(self, view: str, public_key: str, *, role: str | None = None, confirm: bool = False) -> list[str]:
        """Gives a view's keys to a reader, and its `role` on the store access to the ciphertext.

        A grant that would reveal more than it says raises, unless `confirm` is set. The result says what the
        keys open.
        """
        return self._connection.run(["view", "grant", *_words({"role": role, "confirm": confirm}, view, public_key)])[1]

    def revoke(self, view: str, public_key: str, *, role: str | None = None) -> list[str]:
        """Takes a view from a reader, for what is written from now on. The result says what the reader keeps."""
        return self._connection.run(["view", "revoke", *_words({"role": role}, view, public_key)])[1]

    def audit(self, table: str, *, checkpoint: str | os.PathLike[str] | None = None) -> dict[str, Any]:
        """Checks all that the store keeps of a table, and gives the report of `timecrypt audit --format json`.

        Faults raise `NotVerified`, which lists them.
        """
        words = _words({"checkpoint": checkpoint and os.fspath(checkpoint)}, table)
        return dict(json.loads(_noted(self._connection.audit(words))))


class _Batches(Iterator["pa.RecordBatch"]):
    """After an exception a generator would just end, and a second read would pass for complete."""

    def __init__(self, rows: _native.Rows) -> None:
        self._rows = rows
        self._is_broken = False

    def __next__(self) -> pa.RecordBatch:
        if self._is_broken:
            raise UsageError("the read has broken off", (), "Call read() again.")
        self._is_broken = True
        batch = self._rows.next_batch()
        self._is_broken = False
        if batch is None:
            raise StopIteration
        return batch
