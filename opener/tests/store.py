"""The store in OPENER_FOLDER, as the opener's input, and the plaintext that was written to it."""

import os
import struct
from datetime import UTC, date, datetime, timedelta
from functools import cache
from pathlib import Path

import pytest

from dump import bytea, elements, relations
from opener.definition import FLOATS, TEXTS, Column, Kind, Value
from opener.erasure import ErasureKey
from opener.identity import Identity
from opener.table import Part, Stored, Table
from opener.tracks import TRACKS, Track

METERS = ["doctor", "former", "nurse"]
TABLES = ["aged", "cardiogram", "clinic", "dose", "heart", "kinds", "ledger", *METERS]
"""The owner's tables by their names, and the tables `meter` by the homes of their owners."""
GATEWAYS = "timecrypt.gateways"
"""It has no plaintext twin."""
LATER = ("clinic", "dose", GATEWAYS)
"""Those that need more than the first format."""


def folder() -> Path:
    if not os.environ.get("OPENER_FOLDER"):
        pytest.fail("Set OPENER_FOLDER to a folder that the suite `upgrades` left in target/tmp/.", pytrace=False)
    return Path(os.environ["OPENER_FOLDER"])


@cache
def dumped(file: str = "store") -> dict[str, list[dict]]:
    return relations(folder() / f"{file}.sql.gz")


@cache
def owner(name: str) -> Identity:
    return Identity.parse((folder() / "clients" / (name if name in METERS else "owner") / "identity").read_text())


def upgraded() -> bool:
    return (folder() / "clients/owner/identity").read_text().startswith("timecrypt identity, format 1")


def written_only(what: str) -> None:
    if upgraded():
        pytest.skip(f"the upgraded store has no {what}")


@cache
def catalog(name: str) -> dict:
    if name in LATER:
        written_only(f"table `{name}`")
    wanted = "meter" if name in METERS else name, owner(name).lineage.keys[0]
    (row,) = (row for row in dumped()["catalog"] if (row["name"], bytea(row["owner_key"])) == wanted)
    return row


def relation(name: str, which: str) -> list[dict]:
    """The rows of one of a table's relations. The dump's catalog lacks the schema, which is named after the table."""
    schema = "tc_" + catalog(name)["name"].replace(".", "_")
    if f"{schema}_{bytea(catalog(name)['id'])[:6].hex()}.directory" in dumped():
        schema += "_" + bytea(catalog(name)["id"])[:6].hex()
    return dumped().get(f"{schema}.{which}", [])


def erasure_key(name: str) -> ErasureKey | None:
    path = folder() / "clients/owner/erasure" / bytea(catalog(name)["id"]).hex()
    return ErasureKey.parse(path.read_bytes()) if path.exists() else None


def cells(name: str, row: dict) -> dict[int, bytes]:
    columns = ["rows", *elements(catalog(name)["columns"])]
    return {number: bytea(row[column]) for number, column in enumerate(columns) if row.get(column)}


def stored(name: str) -> Stored:
    def place(row: dict) -> tuple[bytes, int, int, int]:
        level, seq = (row["level"], row["last_seq"]) if "children" in row else (0, row["seq"])
        return bytea(row["stream"]), int(row["chain"]), int(level), int(seq)

    def array(text: str | None) -> dict[int, bytes]:
        return {column: bytea(cell) for column, cell in enumerate(elements(text)) if cell}

    def track(row: dict) -> Track:
        return Track(*divmod(int(row["track"]), TRACKS))

    records, nodes = relation(name, "digests"), relation(name, "nodes")
    entries = {int(row["position"]): bytea(row["entry"]) for row in relation(name, "directory")}
    return Stored(
        catalog(name)["name"],
        bytea(catalog(name)["owner_key"]),
        bytea(catalog(name)["salt"]),
        [entries.get(position, b"") for position in range(max(entries) + 1)],
        [bytea(row["head"]) for row in relation(name, "heads")],
        {place(row): bytea(row["children"]) for row in nodes},
        {place(row): Part(bytea(row["link"]), cells(name, row)) for row in relation(name, "chunks")},
        {place(row): Part(bytea(row["digests_proof"]), cells(name, row)) for row in records}
        | {place(row): Part(bytea(row["digests_proof"]), array(row["digests"])) for row in nodes},
        {place(row): Part(bytea(row["extremes_proof"]), array(row["extremes"])) for row in records + nodes},
        {track(row): int(row["number"]) for row in relation(name, "tracks")},
        {(track(row), int(row["number"]), int(row["sheet"])): bytea(row["body"]) for row in relation(name, "slabs")},
    )


@cache
def table(name: str) -> Table:
    return Table(owner(name), stored(name), erasure_key(name))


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


@cache
def plaintext(name: str) -> list[dict[str, Value]]:
    columns = [c for c in table(name).definition.columns if not c.statistic and not c.is_dropped]
    rows = dumped("plain")["public." + catalog(name)["name"].replace("cardiogram", "ecg")]
    if name in METERS:  # The three tables share one plaintext, in which their rows take turns.
        rows = rows[METERS.index(name) :: len(METERS)]
    return [{column.name: value(column, row[column.name]) for column in columns} for row in rows]
