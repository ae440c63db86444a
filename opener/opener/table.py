"""Opens a table from its stored rows."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import chain

from .cells import Extremes, cell_key, read_chunk, read_extremes, summary_key
from .definition import Column, Kind, Value
from .digests import Totals, add, read_digest, shape, totals
from .directory import Directory
from .erasure import ErasureKey
from .feeds import Feeds, Slabs, Tracks
from .heads import TAIL, Span, verify_head
from .identity import Identity
from .keyring import Keyring, roots_of
from .keys import CHUNKS, EXTREMES, rounded, table_id, unseal
from .links import Link
from .trees import NONE, Branch, Cells, Proof, hash_of, read_children
from .wire import decode, require

Place = tuple[bytes, int, int, int]
"""The stream, the chain, the level, which is 0 for a record, and the last `seq`."""


@dataclass
class Part:
    proof: bytes
    cells: Cells


@dataclass
class Stored:
    """What the store keeps of one table."""

    name: str
    owner_key: bytes
    salt: bytes
    directory: list[bytes]
    """By position. An entry that is gone is empty."""
    heads: list[bytes]
    children: dict[Place, bytes]
    chunks: dict[Place, Part]
    digests: dict[Place, Part]
    extremes: dict[Place, Part]
    tracks: Tracks = field(default_factory=dict)
    slabs: Slabs = field(default_factory=dict)


@dataclass(frozen=True)
class Statistics:
    """One column of one record or node."""

    column: Column
    span: Span
    branch: Branch
    digest: bytes
    totals: Totals
    extremes: Extremes | None


def _place(stream: bytes, branch: Branch) -> Place:
    return stream, branch.last.chain, branch.level, branch.last.seq


def _proven(parts: dict[Place, Part], place: Place, genuine: bytes) -> tuple[Proof, Cells]:
    """The proof that has this hash, and the cells that are stored with it, which are not checked yet."""
    require(place in parts, "a proof is missing")
    require(hash_of("proof", parts[place].proof) == genuine, "a proof is not genuine")
    return decode(parts[place].proof, Proof.read, version=2), parts[place].cells


class Table:
    """Verifies the directory and the heads at once, and records and feeds as they are read, or raises `Refused`."""

    def __init__(self, owner: Identity, stored: Stored, erasure_key: ErasureKey | None = None) -> None:
        table = table_id(stored.owner_key, stored.name, stored.salt)
        self.stored, self.directory = stored, Directory.verify(stored.owner_key, table, stored.directory)
        require(self.directory.format == 2, "the table is not of format 2")
        self.keyring = Keyring(self.directory, roots_of(owner, self.directory), erasure_key)
        self.definition, self.tags = self.keyring.definition, self.keyring.tags
        self.feeds = Feeds(self.keyring, stored.tracks, stored.slabs)
        heads = [verify_head(signed, self.directory) for signed in stored.heads]
        self.heads = {head.stream: head for head in heads}
        require(len(self.heads) == len(heads), "a stream has two heads")
        require(self.heads.keys() >= self.directory.streams, "a stream has no head")

    def rows(self, stream: bytes) -> Iterator[dict[str, Value]]:
        """The points of the stream's records and then of its parcels, with its tags, by the names of the columns."""
        blank = {c.name: None for c in self.definition.columns if not c.statistic and not c.is_dropped}
        for span in self.heads[stream].spans:
            if span.form > TAIL:
                for record in self.records(stream, span):
                    excused = any(self._time(record.first_window) in times for times in self.definition.downsampled)
                    require(excused, "points are missing outside the downsampled ranges")
                continue
            key = self.keyring.stream_key(stream, span.generation)
            for link, proof, cells in self._chunks(stream, span):
                columns = {}
                for c in self.definition.columns:
                    if c.has_chunks and c.since <= span.schema:
                        cell = cell_key(key.leaf(c.id, CHUNKS, link.name.window), link.name, c.id)
                        read = partial(read_chunk, kind=c.kind)
                        columns[c.name] = unseal(cell, proof.cell(cells, c.id), link.stored, read, size=None)
                require(len({len(values) for values in columns.values()}) == 1, "chunks differ in their rows")
                for values in zip(*columns.values(), strict=True):
                    yield blank | self.tags[stream] | dict(zip(columns, values, strict=True))
        for row in self.feeds.rows(self.heads[stream]):
            yield blank | self.tags[stream] | row

    def statistics(self, stream: bytes) -> Iterator[Statistics]:
        """The digests and extremes of each record and node of a stream, of its envelopes or of a pool."""
        for span in self.heads[stream].spans:
            for branch in self.branches(stream, span):
                if not span.holds(branch) or (branch.level and branch.digests == NONE):
                    continue
                proof, _ = _proven(self.stored.digests, _place(stream, branch), branch.digests)
                for c in self.definition.columns:
                    if c.has_digests and c.since <= span.schema and c.id in proof.hashes:
                        digest = self._digest(stream, span, branch, c)
                        sums = self._totals(stream, span, branch, c, digest)
                        extremes = self._extremes(stream, span, branch, c) if c.has_extremes else None
                        yield Statistics(c, span, branch, digest, sums, extremes)

    def branches(self, stream: bytes, span: Span, top: Branch | None = None) -> Iterator[Branch]:
        """The genuine branches that have a record of the span, from its root or `top` down. The tail has none."""
        branch = top or span.root
        if not isinstance(branch, Branch) or not span.meets(branch):
            return
        yield branch
        if branch.level:
            require(_place(stream, branch) in self.stored.children, "a node is missing")
            children = self.stored.children[_place(stream, branch)]
            require(hash_of("children", children) == branch.below, "children are not genuine")
            for child in decode(children, partial(read_children, node=branch), version=1):
                yield from self.branches(stream, span, child)

    def records(self, stream: bytes, span: Span, top: Branch | None = None) -> list[Branch]:
        return [branch for branch in self.branches(stream, span, top) if not branch.level]

    def _time(self, window: int) -> int:
        return window * self.definition.window_seconds * 10**6

    def _chunks(self, stream: bytes, span: Span) -> Iterator[tuple[Link, Proof, Cells]]:
        """Each record's link and proof, which are genuine, and its chunks."""
        for record in self.records(stream, span):
            proof, cells = _proven(self.stored.chunks, _place(stream, record), record.below)
            yield proof.link(record.last), proof, cells
        if isinstance(genuine := span.root, bytes):
            name, tail = span.last, []
            while name.seq >= span.first_seq:
                proof, cells = _proven(self.stored.chunks, (stream, name.chain, 0, name.seq), genuine)
                link = proof.link(name, then=32)
                tail.append((link, proof, cells))
                name, genuine = link.previous, proof.context[-32:]
            yield from reversed(tail)

    def _digest(self, stream: bytes, span: Span, branch: Branch, column: Column) -> bytes:
        proof, cells = _proven(self.stored.digests, _place(stream, branch), branch.digests)
        if branch.level and not cells:  # The store leaves out what a rollup has.
            cells = {
                column.id: add([self._digest(stream, span, r, column) for r in self.records(stream, span, branch)])
            }
        return proof.cell(cells, column.id)

    def _totals(self, stream: bytes, span: Span, branch: Branch, column: Column, digest: bytes) -> Totals:
        group, *others = decode(digest, read_digest, version=1)
        require((group.stream, group.column) == (stream, column.id), "a digest is of another stream or column")
        require(not others and (group.generation, group.schema) == (span.generation, span.schema), "another group")
        require([len(part) - 1 for part in group.parts] == shape(column), "a digest has another shape")
        ends = group.runs[0][0].first.name.seq, group.runs[-1][0].last
        require(ends == (branch.first_seq, branch.last), "a digest is of other records")
        parts = group.decrypt(self.keyring.stream_key(stream, span.generation), span.width)
        return totals(column, list(chain(*parts)))

    def _extremes(self, stream: bytes, span: Span, branch: Branch, column: Column) -> Extremes | None:
        proof, cells = _proven(self.stored.extremes, _place(stream, branch), branch.extremes)
        key, name = self.keyring.stream_key(stream, span.generation), branch.last
        if branch.level:
            windows = range(branch.first_window, name.window + span.width)
            cell, associated = summary_key(key.range(column.id, EXTREMES, windows), proof.context), b""
        else:
            cell = cell_key(key.leaf(column.id, EXTREMES, name.window, span.width), name, column.id)
            associated = proof.link(name).stored
        read = partial(read_extremes, kind=column.kind, has_course=column.has_course)
        size = None if column.kind == Kind.NUMERIC else rounded
        return unseal(cell, proof.cell(cells, column.id), associated, read, size)
