"""Each vector is derived again, decoded to what its line says, refused, or of a format that is named as left out."""

import math
from dataclasses import replace
from functools import partial

import pytest
from blake3 import blake3
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

from log import merkle_root, piece_leaf, row_leaf
from opener.cells import Extremes, cell_key, read_chunk, read_extremes
from opener.definition import Definition, Kind
from opener.digests import Totals, from_text, read_digest, totals
from opener.directory import Pool, Resolution
from opener.erasure import THE_TABLE, ErasureKey, Subject
from opener.feeds import Slab, open_parcel
from opener.heads import Head, Span, verify_head
from opener.identity import Identity
from opener.keys import CHUNKS, declaration_key, derive, entry_key, unseal
from opener.links import Link, Name
from opener.owners import Lineage, Owners
from opener.tracks import Fence, Subscription, Tip, Track
from opener.trees import Branch, Proof, hash_of, read_children
from opener.wire import Reader, Refused, decode
from receipt import public_key, verify_receipt
from signing import SECOND
from vectors import ALL, KEY, OWNER, ROOT, STREAM, TABLE, WINDOW, directory, good, keyring

LEFT_OUT = {
    "messages": {"piece", "reply", "request"},
    "sharing": {"keys", "group"},
    "the log and the history": {"leaves", "checkpoint", "head-1"},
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

SUMMED = [column for column in keyring().definition.columns if column.has_digests]
RANGE = range(WINDOW - 1, WINDOW + 7)
ERA_0, SUBJECT = ErasureKey(0, b"\x0c" * 32, {}), Subject(STREAM, 0)
PEPPERED = replace(KEY, peppers=[ERA_0.peppers(THE_TABLE).tree, ERA_0.peppers(SUBJECT).tree])


def record(seq: int) -> Name:
    return Name(5, seq, WINDOW - 2 + seq, b"\6" * 12)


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
    "stream id": lambda: list(directory().streams),
    "key of new streams' tags": lambda: [entry_key(ROOT, b"\4" * 16)],
    "holder's key": lambda: [derive(ROOT, "holder key", b"\4" * 16)],
    "stream key": lambda: [KEY.key],
    "stream key of envelopes": lambda: [KEY.envelopes("1d").key],
    "integrity key": lambda: [KEY.integrity(2, 2)],
    "leaf": lambda: [KEY.leaf(2, 2, WINDOW)],
    "leaf before 1970": lambda: [KEY.leaf(2, 2, -1)],
    "key of a range": lambda: [KEY.range(2, 2, RANGE)],
    "key of a declaration": lambda: [declaration_key(ROOT, b"\4" * 16)],
    "name pepper": lambda: [ERA_0.peppers(SUBJECT).name],
    "peppered leaf": lambda: [PEPPERED.leaf(2, 2, WINDOW)],
    "peppered key of a range": lambda: [PEPPERED.range(2, 2, RANGE)],
    "check of an era": lambda: [ERA_0.check(1)],
    "hash of a cell": lambda: [hash_of("cell", good("sealed-chunk")[0])],
    "hash of a proof": lambda: [hash_of("proof", good("proof")[0])],
    "hash of children": lambda: [hash_of("children", good("children")[0])],
    "hash of a slab": lambda: [Slab.parse(good("slab")[0] + bytes(64)).tip.hash],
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
    found = decode(data, Link.read, version=1)
    inputs = bytes(found.name), bytes(found.previous), bytes([found.restarts])
    assert found.mac == derive(derive(KEY.key, "link key"), "link", *inputs, size=16)
    return found.previous, found.name


def digest(data: bytes):
    (group,) = decode(data, read_digest, version=1)
    return group.stream, group.column, [(run.first.name, run.last) for run, _ in group.runs]


def digest_text(data: bytes):
    return digest(from_text(data.decode()))


def sealed_digest(data: bytes):
    (group,) = decode(data, read_digest, version=1)
    first, second = group.decrypt(KEY)
    return totals(SUMMED[1], first + second)


def lanes(data: bytes):
    r = Reader(data)
    column = SUMMED[r.byte()]
    return totals(column, [r.fixed(16) for _ in range(r.left() // 16)])


def sealed_chunk(data: bytes):
    key = cell_key(KEY.leaf(2, CHUNKS, WINDOW), record(2), 2)
    return unseal(key, data, good("link")[0], partial(read_chunk, kind=Kind.BIGINT), size=None)


def entry(data: bytes):
    found = keyring(data)
    return found.tags, [(column.name, column.kind, column.id) for column in found.definition.columns]


def facts(data: bytes):
    found = directory()
    found.apply(Reader(data), writer=0)
    holders = [(h.key, h.table_wide, h.until, h.streams) for h in found.holders.values()]
    return found.resolutions, found.generation, holders, found.pools, found.widths, found.fence


def slab(data: bytes):
    found = Slab.parse(data + bytes(64))
    (parcel,) = found.parcels({})
    return found.track, found.before, found.known, parcel.stream, open_parcel(keyring(), found, parcel)


def signed_slab(data: bytes):
    Slab.parse(data).verify(directory())
    return slab(data[:-64])


def erasure_key(data: bytes):
    found = decode(data, ErasureKey.read, version=1)
    for subject, peppers in found.kept.items():
        whole = ERA_0.peppers(subject)
        assert (peppers.name, peppers.tree.range(RANGE)) == (whole.name, whole.tree.range(RANGE))
    return found.era, found.check(1), {subject: list(peppers.tree.nodes) for subject, peppers in found.kept.items()}


def owners(data: bytes):
    return [lineage.keys for lineage in Owners.verify(data, TABLE, OWNER.public).present]


def definition(data: bytes):
    found = decode(data, partial(Definition.read, declarations={}))
    return found.window_seconds, found.downsampled


ONE = STREAM, 2, [(record(2), record(2))]
HASHES = b"\1" * 32, b"\2" * 32, b"\3" * 32
NODE = Branch(5, 2, WINDOW, record(3), *HASHES)
TAIL = Span(2, WINDOW, replace(record(3), chain=6), 0, 1, 1, b"\4" * 32)
HEAD = Head(STREAM, 1, [Span(2, WINDOW, record(3), 0, 1, 0, NODE), TAIL], {2: 24}, 0)
TRACK, TIP = Track(0, 1), Tip(4, b"\7" * 32)
SUBSCRIBED = Head(STREAM, 0, [], {}, 0, [Subscription(0, {1: 4}, TIP.hash, {1: 4})])
ROWS = [
    {"time": 1700000000000000, "n": 7, "x": 0.5, "d": None},
    {"time": 1700000000000001, "n": None, "x": -2.0, "d": "-1.50"},
]
SLAB, FENCE = (TRACK, TIP, {1: 4}, STREAM, ROWS), Fence(2, {TRACK: TIP})
POOLS = Resolution("1d", by=[1])
HOLDERS = [(b"", False, math.inf, {STREAM}), (b"\x09" * 64, True, 2, set()), (b"", False, math.inf, set())]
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
    "link": (link, [(record(1), record(2))]),
    "digest": (digest, [ONE, (STREAM, 2, [(record(2), record(3)), (record(6), record(6))])]),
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
    "proof": (
        lambda data: decode(data, Proof.read, version=2),
        [Proof(good("link")[0][1:], {2: good("hash of a cell")[0]})],
    ),
    "children": (
        lambda data: decode(data, partial(read_children, node=NODE), version=1),
        [[Branch(0, seq, record(seq).window, record(seq), *HASHES) for seq in (2, 3)]],
    ),
    "head": (lambda data: decode(data, Head.read, version=2), [HEAD, HEAD, SUBSCRIBED]),
    "signed-head": (lambda data: verify_head(data, directory()), [HEAD]),
    "slab": (slab, [SLAB]),
    "signed-slab": (signed_slab, [SLAB]),
    "entry": (entry, [({STREAM: {"host": "a"}}, COLUMNS)]),
    "facts": (
        facts,
        [([Resolution("1d", None), POOLS], 1, HOLDERS, {b"\x08" * 16: Pool(POOLS, {STREAM})}, {2: 24}, FENCE)],
    ),
    "definition": (definition, [(3600, {range(-62135596800000000, 1697328000000000): 24})]),
    "tags": (lambda data: decode(data, keyring().definition.read_tags), [{"host": "a"}]),
    "identity": (lambda data: Identity.parse(data.decode()).lineage.keys, [good("public keys")] * 2),
    "lineage": (lambda data: decode(data, Lineage.read, version=1).keys, [[OWNER.public, SECOND.public]]),
    "owners": (owners, [[[OWNER.public], [SECOND.public]]]),
    "erasure-key": (erasure_key, [(1, ERA_0.check(1), {THE_TABLE: [(40, 0)], SUBJECT: [(39, 1)]})]),
    "receipt": (lambda data: verify_receipt(data.decode()), [(OWNER.public, ["rows 2"])]),
    "public-key": (lambda data: public_key(data.decode()), [OWNER.public]),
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
