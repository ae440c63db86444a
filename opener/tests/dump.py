"""Reads the dumps of a store and of its plaintext, which have one row of an INSERT on each line."""

import gzip
import re
from pathlib import Path

Row = dict[str, str | None]
LITERAL = re.compile(r"NULL|(E?)'((?:[^']|'')*)'")
CREATION = re.compile(r"SELECT timecrypt\.create_table\(")
INSERTION = re.compile(r"INSERT INTO (\S+) \((.*)\) OVERRIDING SYSTEM VALUE VALUES")


def literals(line: str) -> list[str | None]:
    def value(match: re.Match[str]) -> str | None:
        if match[2] is None:
            return None
        text = match[2].replace("''", "'")
        return text.replace("\\\\", "\\") if match[1] else text

    return [value(match) for match in LITERAL.finditer(line)]


def relations(path: Path) -> dict[str, list[Row]]:
    """The rows of each relation. Those of `catalog` are the quoted arguments of create_table()."""
    found: dict[str, list[Row]] = {"catalog": []}
    for line in gzip.decompress(path.read_bytes()).decode().splitlines():
        if CREATION.match(line):
            names = ["id", "name", "owner_key", "salt", "columns", "summed"]
            found["catalog"].append(dict(zip(names, literals(line), strict=True)))
        elif insertion := INSERTION.fullmatch(line):
            rows, names = found.setdefault(insertion[1], []), insertion[2].replace('"', "").split(", ")
        elif line.startswith("("):
            rows.append(dict(zip(names, literals(line), strict=True)))
    return found


def bytea(text: str | None) -> bytes:
    """A bytea, a digest or a uuid. NULL is empty."""
    return bytes.fromhex(re.sub(r"^\\+x|^digest:|-", "", text or ""))


def elements(text: str | None) -> list[str | None]:
    return [None if item == "NULL" else item.strip('"') for item in (text or "{}")[1:-1].split(",") if item]
