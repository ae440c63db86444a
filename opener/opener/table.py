"""Opens a table from its stored rows."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain

from .cells import Extremes, cell_key, read_chunk, read_extremes
from .definition import Column, Value
from .digests import P, Totals, read_digest, shape, totals
from .directory import Directory
from .heads import Span, verify_head
from .keys import CHUNKS, EXTREMES, Identity, unseal
from .links import Link, Run
from .wire import Refused, decode, require

Place = tuple[bytes, int, int]
"""The columns `stream`, `chain` and `seq`."""
Cells = dict[int, bytes]
"""By column id."""


@dataclass
class Stored:
    """What the store keeps of one table."""

    name: str
    salt: bytes
    directory: list[bytes]
    heads: list[bytes]
    chunks: dict[Place, tuple[bytes, Cells]]
    """Each record's link and chunks."""
    digests: dict[Place, tuple[Cells, Cells]]
    """Each record's digests and extremes."""


@dataclass(frozen=True)
class Statistics:
    """One column of one record."""

    column: Column
    windows: range
    totals: Totals
    extremes: Extremes | None


class Table:
    """Verifies the directory and the heads at once, and records as they are read. Raises `Refused` if they fail."""

    def __init__(self, owner: Identity, stored: Stored) -> None:
        self.stored, self.directory = stored, Directory(owner, owner.table_id(stored.name, stored.salt))
        for entry in stored.directory:
            self.directory.append(entry)
        require(hasattr(self.directory, "definition"), "the table has no definition")
        self.definition = self.directory.definition
        heads = [verify_head(signed, self.directory) for signed in stored.heads]
        self.spans = {head.stream: head.spans for head in heads}
        require(len(self.spans) == len(heads), "a stream has two heads")
        require(self.spans.keys() >= self.directory.streams.keys(), "a stream has no head")

    def rows(self, stream: bytes) -> Iterator[dict[str, Value]]:
        """The points that the stream has left, with its tags, by the names of the columns."""
        blank = {column.name: None for column in self.definition.columns if not column.statistic}
        for span in self.spans[stream]:
            if span.form > 1:
                for link, _ in self._records(stream, span):
                    excused = any(self._time(link.node.window) in times for times in self.definition.downsampled)
                    require(excused, "points are missing outside the downsampled ranges")
                continue
            key = self.directory.stream_key(stream, span.generation)
            for link, place in self._records(stream, span):
                cells, columns = self.stored.chunks[place][1], {}
                for c in self.definition.columns:
                    if c.has_chunks and c.since <= span.schema:
                        cell = cell_key(key.leaf(c.id, CHUNKS, link.node.window), link.node, c.id)
                        read, step = partial(read_chunk, kind=c.kind), self.definition.chunk_bytes
                        columns[c.name] = unseal(cell, cells.get(c.id, b""), link.stored, read, step)
                require(len({len(values) for values in columns.values()}) == 1, "chunks differ in their rows")
                for values in zip(*columns.values(), strict=True):
                    yield blank | self.directory.streams[stream] | dict(zip(columns, values, strict=True))

    def statistics(self, stream: bytes) -> Iterator[Statistics]:
        """The digests and extremes of each record of a stream, or of a stream of envelopes. The tail has none."""
        for span in (span for span in self.spans[stream] if span.form != 1):
            key = self.directory.stream_key(stream, span.generation)
            for link, place in self._records(stream, span):
                require(place in self.stored.digests, "a record's digests are missing")
                (digests, sealed), node = self.stored.digests[place], link.node
                for c in self.definition.columns:
                    if not c.has_digests or c.since > span.schema or any(self._time(node.window) in t for t in c.lacks):
                        continue
                    sums, runs = self.open_sum(stream, c, digests.get(c.id, b""))
                    require(runs == [Run(link, node)], "a digest is of other records")
                    extremes = None
                    if c.has_extremes:
                        cell = cell_key(key.leaf(c.id, EXTREMES, node.window, span.width), node, c.id)
                        extremes = unseal(cell, sealed.get(c.id, b""), link.stored, partial(read_extremes, kind=c.kind))
                    yield Statistics(c, range(node.window, node.window + span.width), sums, extremes)

    def open_sum(self, stream: bytes, column: Column, digest: bytes) -> tuple[Totals, list[Run]]:
        """Opens one digest, or a sum of any number. The runs say which live records it is the sum of."""
        lanes, runs = [0] * sum(shape(column)), []
        for group in decode(digest, read_digest, versioned=True):
            require((group.stream, group.column) == (stream, column.id), "a digest is of another stream or column")
            require([len(part) - 1 for part in group.parts] == shape(column), "a digest has another shape")
            for run, _ in group.runs:
                span = self._span(stream, run)
                require((span.generation, span.schema) == (group.generation, group.schema), "a run is in another group")
                runs.append(run)
            key = self.directory.stream_key(stream, group.generation)
            parts = group.decrypt(key, lambda run: self._span(stream, run).width)
            lanes = [(a + b) % P for a, b in zip(lanes, chain(*parts), strict=True)]
        return totals(column, lanes), runs

    def _time(self, window: int) -> int:
        return window * self.definition.window_seconds * 10**6

    def _span(self, stream: bytes, run: Run) -> Span:
        for span in self.spans[stream]:
            if span.holds(run):
                return span
        raise Refused("a run is not live")

    def _records(self, stream: bytes, span: Span) -> list[tuple[Link, Place]]:
        """The links of a span, verified. A record without chunks has its link in the digest of its time."""
        records = []
        has_chunks = span.form <= 1 and stream in self.directory.streams
        for seq in range(span.first_seq, span.last.seq + 1):
            place = stream, span.last.chain, seq
            require(place in (self.stored.chunks if has_chunks else self.stored.digests), "a record is missing")
            if has_chunks:
                link = decode(self.stored.chunks[place][0], Link.read, versioned=True)
            else:
                link = decode(self.stored.digests[place][0].get(0, b""), read_digest, True)[0].runs[0][0].first
            link.verify(self.directory.stream_key(stream, span.generation))
            records.append((link, place))
        span.check_tiled_by([link for link, _ in records])
        return records
