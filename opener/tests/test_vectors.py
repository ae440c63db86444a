"""Each vector is derived again, decoded to what its line says, refused, or of a format that is named as left out."""

import math
from functools import partial

import pytest
from blake3 import blake3
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

from log import merkle_root, piece_leaf, row_leaf
from opener.cells import Extremes, cell_key, read_chunk, read_extremes
from opener.definition import Definition, Kind
from opener.digests import Totals, from_text, read_digest, totals
from opener.heads import Head, Span, verify_head
from opener.keys import CHUNKS, Identity, derive, entry_key, unseal
from opener.links import Link, Node
from opener.wire import Reader, Refused, decode
from vectors import ALL, KEY, OWNER, ROOT, STREAM, TABLE, WINDOW, directory, good

LEFT_OUT = {
    "caches": {"summary"},
    "messages": {"piece", "reply", "request"},
    "sharing": {"keys", "group", "public-key"},
    "the log and the history": {"leaves", "checkpoint"},
    "images": {"manifest", "page", "batch"},
    "public-key columns": {
        "share-token",
        "update-token",
        "ciphertext",
        "ciphertext-text",
        "column-key",
        "encryption-key",
    },
    "homes": {"home-log"},
    "what users type": {"policy", "cohort", "retention", "declaration", "buckets", "time", "address"},
}

SUMMED = [column for column in directory().definition.columns if column.has_digests]
RANGE = range(WINDOW - 1, WINDOW + 7)


def node(seq: int) -> Node:
    return Node(5, seq, WINDOW - 2 + seq, b"\6" * 12)


def pair_key() -> bytes:
    secret = X25519PrivateKey.from_private_bytes(b"\x40" * 32)
    return derive(None, "pair key", secret.exchange(secret.public_key()), OWNER.public, OWNER.public, b"\7" * 32)


def expand(number: int, value: int) -> int:
    seed = value & ~1
    aes = Cipher(algorithms.AES(b"timecrypt1 dpf %d" % number), modes.ECB()).encryptor()
    return int.from_bytes(aes.update(seed.to_bytes(16, "little")), "little") ^ seed


def point_keys() -> list[bytes]:
    """For point 200 of 256, which takes one level and lies in the right leaf."""
    roots = int.from_bytes(b"\1" * 16, "little") & ~1, int.from_bytes(b"\2" * 16, "little") | 1
    left = expand(0, roots[0]) ^ expand(0, roots[1])
    right = (expand(1, roots[0]) ^ expand(1, roots[1]) ^ 1) & 1
    last = expand(2, expand(1, roots[0])) ^ expand(2, expand(1, roots[1]) ^ (left & ~1 | right)) ^ 1 << 200 - 128
    rest = left.to_bytes(16, "little") + bytes([right]) + last.to_bytes(16, "little")
    return [root.to_bytes(16, "little") + rest for root in roots]


def outputs(key: bytes) -> bytes:
    root, left, right, last = decode(key, lambda r: (r.fixed(16), r.fixed(16), r.flag(), r.fixed(16)))
    leaves = [expand(side, root) ^ (root & 1) * fix for side, fix in enumerate([left, left & ~1 | right])]
    return b"".join((expand(2, leaf) ^ (leaf & 1) * last).to_bytes(16, "little") for leaf in leaves)


DERIVED = {
    "public keys": lambda: [OWNER.public],
    "owner's secret": lambda: [OWNER.secret],
    "table id": lambda: [TABLE],
    "stream id": lambda: [STREAM],
    "key of new streams' tags": lambda: [entry_key(ROOT, b"\4" * 16)],
    "holder's key": lambda: [derive(ROOT, "holder key", b"\4" * 16)],
    "stream key": lambda: [KEY.key],
    "stream key of envelopes": lambda: [KEY.envelopes("1d").key],
    "integrity key": lambda: [KEY.integrity(2, 2)],
    "leaf": lambda: [KEY.leaf(2, 2, WINDOW)],
    "leaf before 1970": lambda: [KEY.leaf(2, 2, -1)],
    "key of a range": lambda: [KEY.range(2, 2, RANGE)],
    "pair key": lambda: [pair_key()],
    "hash of an entry": lambda: [directory().hashes[1]],
    "leaf of a row": lambda: [row_leaf("chunks", STREAM, good("link")[0], {2: b"\x08" * 300})],
    "leaf of a piece": lambda: [piece_leaf([b"\1" * 32, b"\2" * 32])],
    "Merkle root": lambda: [merkle_root([b"\1" * 32, b"\2" * 32, b"\3" * 32])],
    "root of an image": lambda: [blake3(good("manifest")[0], derive_key_context="timecrypt 1 manifest").digest()],
    "point key": point_keys,
    "its outputs": lambda: [outputs(key) for key in good("point key")],
}


def link(data: bytes):
    found = decode(data, Link.read, versioned=True)
    found.verify(KEY)
    return found.previous, found.node


def digest(data: bytes):
    (group,) = decode(data, read_digest, versioned=True)
    return group.stream, group.column, [(run.first.node, run.last) for run, _ in group.runs]


def digest_text(data: bytes):
    return digest(from_text(data.decode()))


def sealed_digest(data: bytes):
    (group,) = decode(data, read_digest, versioned=True)
    first, second = group.decrypt(KEY, lambda run: 1)
    return totals(SUMMED[1], first + second)


def lanes(data: bytes):
    r = Reader(data)
    column = SUMMED[r.byte()]
    return totals(column, [r.fixed(16) for _ in range(r.left() // 16)])


def sealed_chunk(data: bytes):
    key = cell_key(KEY.leaf(2, CHUNKS, WINDOW), node(2), 2)
    return unseal(key, data, good("link")[0], partial(read_chunk, kind=Kind.BIGINT))


def entry(data: bytes):
    found = directory(data)
    return found.streams, [(column.name, column.kind, column.id) for column in found.definition.columns]


def facts(data: bytes):
    found = directory()
    found.apply(Reader(data), writer=0)
    return found.resolutions, len(found.roots), [(h.key, h.table_wide, h.until, h.streams) for h in found.holders]


def definition(data: bytes):
    found = decode(data, Definition.read)
    return found.window_seconds, found.downsampled


ONE = STREAM, 2, [(node(2), node(2))]
HEAD = Head(STREAM, [Span(2, WINDOW, node(3), 0, 1, 0)])
COLUMNS = [
    ("time", Kind.TIME, 0),
    ("host", Kind.TEXT, 1),
    ("n", Kind.BIGINT, 2),
    ("x", Kind.FLOAT8, 3),
    ("d", Kind.NUMERIC, 4),
    ("histogram(x, edges 1 2)", Kind.FLOAT8, 5),
    ("trend(x)", Kind.FLOAT8, 6),
    ("filter(n, n > 0)", Kind.BIGINT, 7),
]

# Each format's decoder, and what its valid vectors hold, in their order.
COVERED = {
    "link": (link, [(node(1), node(2))]),
    "digest": (digest, [ONE, (STREAM, 2, [(node(2), node(3)), (node(6), node(6))])]),
    "digest-text": (digest_text, [ONE]),
    "sealed-digest": (sealed_digest, [Totals(3, 0, 0, 11, 49)]),
    "lanes": (
        lanes,
        [
            *[Totals(1, 0, 0)] * 3,
            Totals(1, 0, 0, counters=[0] * 16),
            Totals(0, 0, 0, counters=[0] * 3),
            Totals(0, 0, 0, trend=(0, 0, 0)),
            Totals(1, 0, 0),
        ],
    ),
    "chunk": (
        lambda data: decode(data[1:], partial(read_chunk, kind=Kind(data[0]))),
        [
            [7, 9, 11],
            [7, None, -1, 3],
            [i * i % 7 for i in range(48)],
            [(i % 2) << 40 for i in range(48)],
            [61.5, 0.25],
            [math.sqrt(i) for i in range(3)],
            [math.sqrt(i) for i in range(48)],
            ["é", ""],
            ["-1.50", "NaN"],
        ],
    ),
    "extremes": (
        lambda data: decode(data[1:], partial(read_extremes, kind=Kind(data[0]))),
        [
            Extremes(1, 3, [7, 11, 7, 11]),
            Extremes(1, 4, [-1, 7, 7, 3]),
            Extremes(1, 2, [0.25, 61.5, 61.5, 0.25]),
            Extremes(1, 3, [0.0, math.sqrt(2), 0.0, math.sqrt(2)]),
            Extremes(1, 2, ["-1.50", "NaN", "-1.50", "NaN"]),
        ],
    ),
    "sealed-chunk": (sealed_chunk, [[7, 9, 11]]),
    "head": (lambda data: decode(data, Head.read, versioned=True), [HEAD, HEAD]),
    "signed-head": (lambda data: verify_head(data, directory()), [HEAD]),
    "entry": (entry, [({STREAM: {"host": "a"}}, COLUMNS)]),
    "facts": (facts, [(["1d"], 2, [(b"", False, math.inf, {STREAM}), (b"\x09" * 64, True, 2, set())])]),
    "definition": (definition, [(3600, {range(-62135596800000000, 1697328000000000): 24})]),
    "tags": (lambda data: decode(data, directory().definition.read_tags), [{"host": "a"}]),
    "identity": (lambda data: Identity.parse(data.decode()).public, good("public keys")),
}


def test_no_vector_is_passed_over():
    assert {vector.verdict for vector in ALL} == {"derived", "valid", "invalid"}
    assert {vector.name for vector in ALL if vector.verdict == "derived"} == DERIVED.keys()
    others = {vector.name for vector in ALL if vector.verdict != "derived"} - COVERED.keys()
    assert others == set().union(*LEFT_OUT.values())


@pytest.mark.parametrize("name", DERIVED)
def test_derived(name):
    assert DERIVED[name]() == good(name)


@pytest.mark.parametrize("name", COVERED)
def test_valid(name):
    decoder, expected = COVERED[name]
    assert [decoder(data) for data in good(name)] == expected


@pytest.mark.parametrize("vector", [v for v in ALL if v.verdict == "invalid" and v.name in COVERED], ids=str)
def test_invalid(vector):
    with pytest.raises(Refused):
        COVERED[vector.name][0](vector.value)
