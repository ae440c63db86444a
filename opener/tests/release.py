"""The frozen store of a release, as the opener's input, and the plaintext that was written to it."""

import struct
from datetime import UTC, date, datetime, timedelta
from functools import cache
from pathlib import Path

from dump import bytea, elements, relations
from opener.definition import FLOATS, TEXTS, Column, Kind, Value
from opener.keys import Identity
from opener.table import Stored, Table

RELEASE = Path(__file__).parents[2] / "client/cli/tests/upgrades/releases/0.1.0"
STORE = relations(RELEASE / "store.sql.gz")
PLAIN = relations(RELEASE / "plain.sql.gz")
METERS = ["tc_meter", "tc_meter_572dc763aeec", "tc_meter_d2e36eb50c06"]
OWNERS = {
    "tc_aged": "owner",
    "tc_cardiogram": "owner",
    "tc_heart": "owner",
    "tc_kinds": "owner",
    "tc_ledger": "owner",
    "tc_meter": "doctor",
    "tc_meter_572dc763aeec": "former",
    "tc_meter_d2e36eb50c06": "nurse",
}


def identity(home: str) -> Identity:
    return Identity.parse((RELEASE / "clients" / home / "identity").read_text())


def catalog(schema: str) -> dict:
    first = bytea(STORE[f"{schema}.directory"][0]["entry"])
    return next(row for row in STORE["catalog"] if bytea(row["id"]) == first[1:33])


def cells(schema: str, row: dict) -> dict[int, bytes]:
    names = ["rows", *elements(catalog(schema)["columns"])]
    return {column: bytea(row[name]) for column, name in enumerate(names) if row.get(name)}


def stored(schema: str) -> Stored:
    def rows(relation: str) -> list[dict]:
        return STORE.get(f"{schema}.{relation}", [])

    def place(row: dict) -> tuple[bytes, int, int]:
        return bytea(row["stream"]), int(row["chain"]), int(row["seq"])

    def extremes(row: dict) -> dict[int, bytes]:
        return {column: bytea(cell) for column, cell in enumerate(elements(row["extremes"])) if cell}

    return Stored(
        catalog(schema)["name"],
        bytea(catalog(schema)["salt"]),
        [bytea(row["entry"]) for row in sorted(rows("directory"), key=lambda row: int(row["position"]))],
        [bytea(row["head"]) for row in rows("heads")],
        {place(row): (bytea(row["link"]), cells(schema, row)) for row in rows("chunks")},
        {place(row): (cells(schema, row), extremes(row)) for row in rows("digests")},
    )


@cache
def table(schema: str) -> Table:
    return Table(identity(OWNERS[schema]), stored(schema))


def microseconds(text: str) -> int:
    time = datetime.fromisoformat(text)
    return (time.replace(tzinfo=time.tzinfo or UTC) - datetime(1970, 1, 1, tzinfo=UTC)) // timedelta(microseconds=1)


def value(column: Column, text: str | None) -> Value:
    if text and column.sql_type == "inet":
        return text.removesuffix("/32")  # The dump's cast to text adds the mask.
    if text is None or column.kind in TEXTS:
        return text
    if column.kind == Kind.TIME:
        return microseconds(text)
    if column.kind == Kind.BOOLEAN:
        return int(text == "true")
    if column.sql_type == "date":
        return (date.fromisoformat(text) - date(2000, 1, 1)).days
    if column.kind == Kind.FLOAT4:
        return struct.unpack("f", struct.pack("f", float(text)))[0]
    return float(text) if column.kind in FLOATS else int(text)


def plaintext(schema: str) -> list[dict[str, Value]]:
    name = catalog(schema)["name"].replace("cardiogram", "ecg")
    columns = [column for column in table(schema).definition.columns if not column.statistic]
    rows = PLAIN[f"public.{name}"]
    if name == "meter":  # The three tables share one plaintext, in which their rows take turns.
        rows = rows[METERS.index(schema) :: len(METERS)]
    return [{column.name: value(column, row[column.name]) for column in columns} for row in rows]
