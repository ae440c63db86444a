"""A table's definition, and the tags that it gives a meaning to."""

import re
from dataclasses import dataclass, replace
from enum import IntEnum
from itertools import pairwise

from .wire import Reader, Refused, ascending, require

Kind = IntEnum("Kind", "TIME FLOAT8 FLOAT4 SMALLINT INTEGER BIGINT NUMERIC BOOLEAN TEXT JSONB", start=0)
Role = IntEnum("Role", "TIME TAG FIELD", start=0)
FLOATS = {Kind.FLOAT8, Kind.FLOAT4}
TEXTS = {Kind.NUMERIC, Kind.TEXT, Kind.JSONB}
Value = int | float | str | None


@dataclass(frozen=True)
class Column:
    name: str
    kind: Kind
    role: Role
    sql_type: str
    id: int
    since: int
    statistic: str = ""
    """Set for a derived column, which has its declaration as its name and the kind of its values."""
    bins: int = 0
    lacks: tuple[range, ...] = ()
    is_dropped: bool = False

    @property
    def has_chunks(self) -> bool:
        return self.role != Role.TAG and not self.statistic and not self.is_dropped

    @property
    def has_digests(self) -> bool:
        is_number = self.role == Role.FIELD and Kind.FLOAT8 <= self.kind <= Kind.NUMERIC
        return self.role == Role.TIME or (is_number and not self.is_dropped)

    @property
    def has_course(self) -> bool:
        return self.statistic in ("time_weight", "duration_in")

    @property
    def has_extremes(self) -> bool:
        return self.has_digests and (self.statistic in ("", "filter") or self.has_course)


def _derived(r: Reader, columns: list[Column], declarations: dict[int, str]) -> Column:
    clear, number = r.text(), r.u()
    text = clear or declarations.get(number, "")
    if of_floats := re.match(r"(sketch|time_weight|duration_in)\(", text):
        return Column(text, Kind.FLOAT8, Role.FIELD, "", number, r.u(), of_floats[1], 0, tuple(r.ranges()))
    if match := re.fullmatch(r'(filter|histogram|trend)\((?:"((?:[^"]|"")+)"|([^,]+))(?:, (.*))?\)', text):
        bins = len((match[4] or "").split()) if match[1] == "histogram" else 0
        for field in columns:
            if field.name == (match[3] or match[2].replace('""', '"')):
                return Column(text, field.kind, Role.FIELD, "", number, r.u(), match[1], bins, tuple(r.ranges()))
    raise Refused("a declaration names no field")


@dataclass(frozen=True)
class Definition:
    window_seconds: int
    chunk_bytes: int
    columns: list[Column]
    downsampled: dict[range, int]

    @classmethod
    def read(cls, r: Reader, declarations: dict[int, str]) -> "Definition":
        """`declarations` are those that were sealed, by column id."""
        window_seconds, _epoch, chunk_bytes, _schema = r.u(), r.u(), r.u(), r.u()
        columns = r.each(lambda: Column(r.text(), Kind(r.byte(len(Kind))), Role(r.byte(3)), r.text(), r.u(), r.u()))
        columns += r.each(lambda: _derived(r, columns, declarations))
        ranges = r.ranges()
        require(all(ranges) and all(a.stop <= b.start for a, b in pairwise(ranges)), "ranges are out of order")
        downsampled = {times: r.u() for times in ranges}
        _retention, _append_only, _heartbeat = r.text(), r.u(), r.u()
        if r.left():
            dropped = r.each(r.u)
            _former_names, _keys = r.each(lambda: (r.text(), r.u())), r.each(lambda: (r.each(r.text), r.flag()))
            require(not r.left() or r.flag(), "a definition goes on after its end")
            columns = [replace(column, is_dropped=column.id in dropped) for column in columns]
            require(not any(c.is_dropped and c.role == Role.TIME for c in columns), "the time is dropped")
        return cls(window_seconds, chunk_bytes, columns, downsampled)

    def read_tags(self, r: Reader) -> dict[str, Value]:
        tags = {column.id: column for column in self.columns if column.role == Role.TAG}

        def tag() -> tuple[Column, Value]:
            if (column := tags.get(r.u())) is None:
                raise Refused("a column is no tag")
            return column, r.text() if column.kind in TEXTS else r.flag() if column.kind == Kind.BOOLEAN else r.s()

        found = r.each(tag)
        require(ascending(column.id for column, _ in found), "tags are out of order")
        return {column.name: value for column, value in found if not column.is_dropped}
