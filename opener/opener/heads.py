"""Signed heads, which say what records a stream has."""

from dataclasses import dataclass
from itertools import pairwise

from .directory import Directory
from .keys import derive, verify
from .links import Link, Node, Run
from .wire import Reader, decode, require


@dataclass(frozen=True)
class Span:
    first_seq: int
    first_window: int
    last: Node
    generation: int
    schema: int
    form: int

    @property
    def width(self) -> int:
        """The number of windows in each record."""
        return max(self.form - 1, 1)

    def holds(self, run: Run) -> bool:
        return (
            run.last.chain == self.last.chain and self.first_seq <= run.first.node.seq <= run.last.seq <= self.last.seq
        )

    def check_tiled_by(self, links: list[Link]) -> None:
        first = links[0].node
        require((first.seq, first.window) == (self.first_seq, self.first_window), "a span starts elsewhere")
        require(all(b.previous == a.node for a, b in pairwise(links)), "a record does not follow the one before")
        require(links[-1].node == self.last, "a span ends elsewhere")


@dataclass(frozen=True)
class Head:
    stream: bytes
    spans: list[Span]

    @classmethod
    def read(cls, r: Reader) -> "Head":
        stream, _previous, _counts = r.take(16), r.take(32), r.each(lambda: (r.u(), r.u()))
        spans = r.each(lambda: Span(r.u(), r.s(), Node.read(r), r.u(), r.u(), r.u()))
        require(all(1 <= s.first_seq <= s.last.seq and s.first_window <= s.last.window for s in spans), "an empty span")
        for a, b in pairwise(spans):
            require((a.last.chain, a.last.seq + 1) < (b.last.chain, b.first_seq), "spans touch or are out of order")
        if r.left():
            _closed = r.s(), r.ranges()
        return cls(stream, spans)


def _batch_root(proof: Reader, head: bytes) -> bytes:
    node = derive(None, "head", head)
    for is_left, sibling in proof.each(lambda: (proof.flag(), proof.take(32))):
        node = derive(None, "merkle node", *((sibling, node) if is_left else (node, sibling)))
    return derive(None, "batch root", proof.take(32), node)


def verify_head(signed: bytes, directory: Directory) -> Head:
    body, proof, batch = decode(signed, lambda r: (r.blob(), r.blob(), r.blob()), versioned=True)
    head = decode(body, Head.read, versioned=True)
    entries, directory_hash, writer, _nonce, _time, root, _intent, _signature = decode(
        batch, lambda r: (r.u(), r.take(32), r.u(), r.take(12), r.s(), r.take(32), r.byte(3), r.take(64)), True
    )
    require(directory.hashes[entries : entries + 1] == [directory_hash], "a head is of another directory")
    source, _ = directory.envelopes.get(head.stream, (head.stream, ""))
    require(source in directory.streams, "a head is of no stream")
    require(directory.keyed[source] <= entries, "a head is older than its stream's keys")
    verify(directory.signer(writer, entries, source), "batch", batch)
    require(decode(proof, lambda r: _batch_root(r, body)) == root, "a head is not in its batch")
    return head
