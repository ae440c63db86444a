"""The file of test vectors, and the keys that its lines take for granted."""

from pathlib import Path
from typing import NamedTuple

from opener.directory import Directory
from opener.identity import Identity
from opener.keyring import Keyring
from opener.keys import StreamKey, table_id

VECTORS = Path(__file__).parents[2] / "client/lib/vectors.txt"


class Vector(NamedTuple):
    verdict: str
    name: str
    what: str
    value: bytes

    def __str__(self) -> str:
        return f"{self.name}: {self.what}"


def parse(line: str) -> Vector:
    verdict, name, what, value = line.split("|", 3)
    data = value[5:].replace("\\n", "\n").encode() if value.startswith("text:") else bytes.fromhex(value)
    return Vector(verdict, name, what, data)


ALL = [parse(line) for line in VECTORS.read_text().splitlines() if not line.startswith("#")]


def good(name: str) -> list[bytes]:
    return [vector.value for vector in ALL if vector.name == name and vector.verdict != "invalid"]


IDENTITY = Identity.parse(good("identity")[0].decode())
(OWNER,) = IDENTITY.pairs.values()
TABLE = table_id(OWNER.public, "t", b"\3" * 32)
(STREAM,) = good("stream id")
ROOT = OWNER.root(TABLE, 0, bytes(16))
KEY = StreamKey.of(ROOT, STREAM, {2: b"\x0a" * 16})
WINDOW = 472222


def directory(entry: bytes = good("entry")[0]) -> Directory:
    return Directory.verify(OWNER.public, TABLE, [entry])


def keyring(entry: bytes = good("entry")[0]) -> Keyring:
    """The entry sends no root, and its tags are sealed under the one that format 1 would derive."""
    return Keyring(directory(entry), {0: ROOT})
