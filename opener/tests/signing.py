"""Makes steps, deeds and entries for the table of the vectors, signed by whichever pair a test names."""

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from opener.directory import Directory
from opener.identity import Pair
from opener.keys import derive
from opener.wire import leb128
from vectors import OWNER, TABLE

SECOND, THIRD, RECOVERY, STRANGER = (Pair(bytes([n]) * 32, bytes([n]) * 32) for n in range(2, 6))
ORIGIN = b"\1" + OWNER.public


def blob(data: bytes) -> bytes:
    return leb128(len(data)) + data


def signature(by: Pair, label: str, data: bytes, version: int = 2) -> bytes:
    return Ed25519PrivateKey.from_private_bytes(by.ed).sign(derive(None, label, data, version=version))


def step(lineage: bytes, to: Pair, by: Pair, names: Pair | None = None, escrow: bytes = b"", recovers=False) -> bytes:
    lineage += to.public + bytes([recovers, bool(names)]) + (names.public if names else b"") + blob(escrow)
    return lineage + signature(by, "lineage", lineage) + signature(to, "lineage", lineage)


def deeds(*each: tuple[bytes, Pair]) -> bytes:
    data = b"\1"
    for deed, by in each:
        data += deed + signature(by, "deed", TABLE + data + deed)
    return data


def becomes(owner: int, lineage: bytes) -> bytes:
    return bytes([0, owner, 0]) + blob(lineage)


def adds(owner: int, other: Pair) -> bytes:
    return bytes([1, owner]) + other.public


def removes(owner: int, other: int) -> bytes:
    return bytes([2, owner, other])


def owners(*each: tuple[bytes, Pair]) -> bytes:
    return b"\x12" + blob(deeds(*each))


def entry(previous: bytes, facts: bytes, by: Pair = OWNER, writer: int = 0, version: int = 1) -> bytes:
    body = bytes([version]) + previous + bytes([writer, 0]) + facts
    return body + signature(by, "directory entry", body, version=1)


def sign(to: Directory, facts: bytes, by: Pair = OWNER, writer: int = 0) -> bytes:
    signed = entry(to.hashes[to.length], facts, by, writer)
    to.append(signed)
    return signed
